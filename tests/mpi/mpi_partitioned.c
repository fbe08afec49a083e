// The point-to-point calls of MPI-4 that Open MPI 5.0 builds on its PML's requests.
#include <stdio.h>
#include <stdlib.h>

#include "tests/mpi/harness.h"

enum { kPartitions = 4, kStarts = 3 };

// Each rank sends to the next, and readies the partitions in reverse order.
static void partitioned(int bytes, MPI_Comm comm) {
    char* out = allocate((size_t)kPartitions * bytes);
    char* in = allocate((size_t)kPartitions * bytes);
    MPI_Request requests[2];
    MPI_Psend_init(out, kPartitions, bytes, MPI_BYTE, rank_after(1), 0, comm, MPI_INFO_NULL,
                   &requests[0]);
    MPI_Precv_init(in, kPartitions, bytes, MPI_BYTE, rank_after(-1), 0, comm, MPI_INFO_NULL,
                   &requests[1]);
    for (int start = 0; start < kStarts; ++start) {
        MPI_Startall(2, requests);
        for (int part = kPartitions - 1; part >= 0; --part) {
            fill_payload(out + (size_t)part * bytes, bytes, key_of(job.rank, start, part));
            MPI_Pready(part, requests[0]);
        }
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        for (int part = 0; part < kPartitions; ++part)
            check_payload(in + (size_t)part * bytes, bytes, key_of(rank_after(-1), start, part));
    }
    for (int i = 0; i < 2; ++i) MPI_Request_free(&requests[i]);
    free(in);
    free(out);
}

static void both_ways_at_once(int bytes, MPI_Comm comm) {
    char* out = allocate(bytes);
    char* in = allocate(bytes);
    MPI_Request request;
    fill_payload(out, bytes, key_of(job.rank, bytes, 0));
    MPI_Isendrecv(out, bytes, MPI_BYTE, rank_after(1), 0, in, bytes, MPI_BYTE, rank_after(-1), 0,
                  comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    check_payload(in, bytes, key_of(rank_after(-1), bytes, 0));
    MPI_Isendrecv_replace(in, bytes, MPI_BYTE, rank_after(-1), 0, rank_after(1), 0, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    check_payload(in, bytes, key_of(job.rank, bytes, 0));
    free(in);
    free(out);
}

int main(void) {
    job.test = "partitioned";
    start_job(MPI_THREAD_SINGLE);
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        if (kProtocolSizes[i] != 0) partitioned(kProtocolSizes[i], MPI_COMM_WORLD);
        both_ways_at_once(kProtocolSizes[i], MPI_COMM_WORLD);
    }
    if (job.rank == 0) puts("ok partitioned");
    finish_job();
    return 0;
}
