// Publishes the service "doubler", doubles 1 MiB of integers for one client, and exits.
// Its client is name_client.f. Run it on one rank.
#include <mpi.h>
#include <stdio.h>

enum { kCount = 262144 };

int main(int argc, char** argv) {
    static int numbers[kCount];
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm client;

    MPI_Init(&argc, &argv);
    MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Publish_name("doubler", MPI_INFO_NULL, port);
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &client);
    MPI_Unpublish_name("doubler", MPI_INFO_NULL, port);

    MPI_Recv(numbers, kCount, MPI_INT, 0, 0, client, MPI_STATUS_IGNORE);
    for (int i = 0; i < kCount; ++i) numbers[i] *= 2;
    MPI_Send(numbers, kCount, MPI_INT, 0, 0, client);
    printf("server: doubled %d integers\n", kCount);

    MPI_Comm_disconnect(&client);
    MPI_Close_port(port);
    MPI_Finalize();
    return 0;
}
