/* Two ranks bounce messages of 8 bytes to 4 MiB, and check the data of each size. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { kLargest = 4 << 20 };

static unsigned char pattern(int offset, int size) {
    return (unsigned char)(offset % 251 + size % 241 + 1);
}

static void bounce(int rank, unsigned char* out, unsigned char* in, int size, int rounds) {
    for (int round = 0; round < rounds; round++) {
        if (rank == 0) MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(in, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(in, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    }
}

/* Returns the one-way time in microseconds. */
static double measure(int rank, unsigned char* out, unsigned char* in, int size) {
    const int rounds = size <= 4096 ? 200 : 5;
    for (int offset = 0; offset < size; offset++) out[offset] = 0;
    bounce(rank, out, in, size, 2);

    for (int offset = 0; offset < size; offset++) out[offset] = pattern(offset, size);
    const double start = MPI_Wtime();
    bounce(rank, out, in, size, rounds);
    const double seconds = MPI_Wtime() - start;

    for (int offset = 0; offset < size; offset++) {
        if (in[offset] == pattern(offset, size)) continue;
        fprintf(stderr, "pingpong: rank %d got a wrong byte at %d of %d\n", rank, offset, size);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return seconds * 1e6 / (2 * rounds);
}

int main(int argc, char** argv) {
    static unsigned char out[kLargest], in[kLargest];
    static const int sizes[] = {8, 64, 512, 4096, 65536, 1 << 20, kLargest};
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2) {
        if (rank == 0) fprintf(stderr, "pingpong: needs 2 ranks, not %d\n", ranks);
        MPI_Finalize();
        return EXIT_FAILURE;
    }

    if (rank == 0) printf("%10s %12s %10s\n", "bytes", "latency/us", "MB/s");
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
        const int size = sizes[index];
        const double latency = measure(rank, out, in, size);
        if (rank == 0) printf("%10d %12.2f %10.1f\n", size, latency, size / latency);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("All data arrived intact.\n");
    MPI_Finalize();
    return EXIT_SUCCESS;
}
