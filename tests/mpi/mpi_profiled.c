// Carries its own PMPI profiler, which must see this program's calls once and no others.
// Each rank makes 8 calls of MPI_Isend, MPI_Recv and MPI_Wait, and one of MPI_Allreduce.
#include <stdio.h>
#include <stdlib.h>

#include "tests/mpi/harness.h"

// clang-format off
#define CALLS(X)                                                                                   \
    X(Isend, kProtocolSizeCount,                                                                   \
      (const void* b, int n, MPI_Datatype t, int p, int g, MPI_Comm c, MPI_Request* r),            \
      (b, n, t, p, g, c, r))                                                                       \
    X(Recv, kProtocolSizeCount,                                                                    \
      (void* b, int n, MPI_Datatype t, int p, int g, MPI_Comm c, MPI_Status* s),                   \
      (b, n, t, p, g, c, s))                                                                       \
    X(Wait, kProtocolSizeCount, (MPI_Request* r, MPI_Status* s), (r, s))                           \
    X(Allreduce, 1, (const void* i, void* o, int n, MPI_Datatype t, MPI_Op p, MPI_Comm c),         \
      (i, o, n, t, p, c))                                                                          \
    X(Comm_rank, 1 + kProtocolSizeCount, (MPI_Comm c, int* r), (c, r))                             \
    X(Comm_size, 1, (MPI_Comm c, int* n), (c, n))                                                  \
    X(Win_fence, 2, (int a, MPI_Win w), (a, w))                                                    \
    X(Put, 1,                                                                                      \
      (const void* b, int n, MPI_Datatype t, int p, MPI_Aint d, int m, MPI_Datatype u, MPI_Win w), \
      (b, n, t, p, d, m, u, w))                                                                    \
    X(Send, 0, (const void* b, int n, MPI_Datatype t, int p, int g, MPI_Comm c),                   \
      (b, n, t, p, g, c))                                                                          \
    X(Irecv, 0, (void* b, int n, MPI_Datatype t, int p, int g, MPI_Comm c, MPI_Request* r),        \
      (b, n, t, p, g, c, r))                                                                       \
    X(Test, 0, (MPI_Request* r, int* f, MPI_Status* s), (r, f, s))                                 \
    X(Barrier, 0, (MPI_Comm c), (c))                                                               \
    X(Bcast, 0, (void* b, int n, MPI_Datatype t, int r, MPI_Comm c), (b, n, t, r, c))              \
    X(Alloc_mem, 0, (MPI_Aint n, MPI_Info i, void* b), (n, i, b))                                  \
    X(Publish_name, 0, (const char* s, MPI_Info i, const char* p), (s, i, p))                      \
    X(Lookup_name, 0, (const char* s, MPI_Info i, char* p), (s, i, p))
// clang-format on

#define DEFINE_WRAPPER(name, expected, parameters, arguments) \
    static int calls_of_##name;                               \
    int MPI_##name parameters {                               \
        ++calls_of_##name;                                    \
        return PMPI_##name arguments;                         \
    }
CALLS(DEFINE_WRAPPER)

#define CHECK_COUNT(name, expected, parameters, arguments) \
    CHECK(calls_of_##name == (expected), "saw %d calls of MPI_" #name, calls_of_##name);

static void put_to_partner(void) {
    MPI_Win window;
    char* exposed = allocate(kMiB);
    char* local = allocate(kMiB);
    fill_payload(local, kMiB, key_of(job.rank, 0, 0));
    MPI_Win_create(exposed, kMiB, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(local, kMiB, MPI_BYTE, partner(), 0, kMiB, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    MPI_Win_free(&window);
    check_payload(exposed, kMiB, key_of(partner(), 0, 0));
    free(local);
    free(exposed);
}

int main(void) {
    job.test = "profiled";
    start_job(MPI_THREAD_SINGLE);
    CHECK(job.size % 2 == 0, "needs an even number of ranks");
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        exchange_payloads(kProtocolSizes[i], i, partner(), MPI_COMM_WORLD);
    }
    int ranks = 1;
    MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(ranks == job.size, "counted %d ranks", ranks);
    put_to_partner();
    finish_job();
    CALLS(CHECK_COUNT)
    if (job.rank == 0) puts("ok profiled");
    return 0;
}
