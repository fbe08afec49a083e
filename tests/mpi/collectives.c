// Collectives with checked results, at a size for each protocol.
#include <stdlib.h>

#include "tests/mpi/tests.h"

// Calls `run` with a send and a receive buffer of one block for each rank.
static void for_each_size(void (*run)(char* out, char* in, int bytes)) {
    const int largest = by_effort(256 * kKiB, 2 * kMiB, 16 * kMiB) / job.size / 8 * 8;
    const int sizes[] = {8, 1000, 14000, largest};
    for (int i = 0; i < COUNT_OF(sizes); ++i) {
        char* out = allocate_buffer((size_t)sizes[i] * job.size);
        char* in = allocate_buffer((size_t)sizes[i] * job.size);
        run(out, in, sizes[i]);
        free_buffer(in);
        free_buffer(out);
    }
}

static char* block(char* buffer, int rank, int bytes) { return buffer + (size_t)rank * bytes; }

static void fill_for_everyone(char* out, int bytes) {
    for (int to = 0; to < job.size; ++to) {
        fill_payload(block(out, to, bytes), bytes, key_of(job.rank, to, bytes));
    }
}

static void check_from_everyone(char* in, int to, int bytes) {
    for (int from = 0; from < job.size; ++from) {
        check_payload(block(in, from, bytes), bytes, key_of(from, to, bytes));
    }
}

static void rooted_at_size(char* out, char* in, int bytes) {
    const int root = (int)(key_of(bytes, 0, 0) % job.size);
    fill_for_everyone(out, bytes);
    MPI_Scatter(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, root, MPI_COMM_WORLD);
    check_payload(in, bytes, key_of(root, job.rank, bytes));
    MPI_Gather(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, root, MPI_COMM_WORLD);
    if (job.rank == root) check_from_everyone(in, 0, bytes);
    MPI_Bcast(in, bytes * job.size, MPI_BYTE, root, MPI_COMM_WORLD);
    check_from_everyone(in, 0, bytes);
}

static void all_to_all_at_size(char* out, char* in, int bytes) {
    fill_for_everyone(out, bytes);
    MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
    check_from_everyone(in, job.rank, bytes);
    MPI_Allgather(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
    check_from_everyone(in, 0, bytes);
}

// Rank r gives (r + 1) * (i + 1) as element i.
static void check_sums(const uint64_t* sums, int count, int first, uint64_t ranks) {
    for (int i = 0; i < count; ++i) {
        const uint64_t expected = ranks * (ranks + 1) / 2 * (first + i + 1);
        CHECK(sums[i] == expected, "element %d of %d is %llu, not %llu", i, count,
              (unsigned long long)sums[i], (unsigned long long)expected);
    }
}

static void reductions_at_size(char* out, char* in, int bytes) {
    const int each = bytes / 8;
    const int count = each * job.size;
    uint64_t* terms = (uint64_t*)out;
    uint64_t* sums = (uint64_t*)in;
    for (int i = 0; i < count; ++i) terms[i] = (uint64_t)(job.rank + 1) * (i + 1);
    MPI_Allreduce(terms, sums, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    check_sums(sums, count, 0, job.size);
    MPI_Scan(terms, sums, each, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    check_sums(sums, each, 0, job.rank + 1);
    MPI_Reduce_scatter_block(terms, sums, each, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    check_sums(sums, each, each * job.rank, job.size);
}

static void nonblocking_at_size(char* out, char* in, int bytes) {
    MPI_Request requests[3];
    char* shared = allocate_buffer(bytes);
    fill_payload(shared, bytes, key_of(job.rank, 0, 1));
    fill_for_everyone(out, bytes);
    MPI_Ialltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD, &requests[0]);
    MPI_Ibcast(shared, bytes, MPI_BYTE, job.size - 1, MPI_COMM_WORLD, &requests[1]);
    MPI_Ibarrier(MPI_COMM_WORLD, &requests[2]);
    MPI_Waitall(COUNT_OF(requests), requests, MPI_STATUSES_IGNORE);
    check_from_everyone(in, job.rank, bytes);
    check_payload(shared, bytes, key_of(job.size - 1, 0, 1));
    free_buffer(shared);
}

static void rooted(void) { for_each_size(rooted_at_size); }
static void all_to_all(void) { for_each_size(all_to_all_at_size); }
static void reductions(void) { for_each_size(reductions_at_size); }
static void nonblocking(void) { for_each_size(nonblocking_at_size); }

static void between_groups(void) {
    const int side = job.rank % 2;
    MPI_Comm group, bridge;
    MPI_Comm_split(MPI_COMM_WORLD, side, job.rank, &group);
    MPI_Intercomm_create(group, 0, MPI_COMM_WORLD, 1 - side, 0, &bridge);
    int sum = 0;
    int expected = 0;
    MPI_Allreduce(&job.rank, &sum, 1, MPI_INT, MPI_SUM, bridge);
    for (int rank = 1 - side; rank < job.size; rank += 2) expected += rank;
    CHECK(sum == expected, "the other group's ranks sum to %d, not %d", sum, expected);
    if (job.rank < 2) exchange_payloads(kLargestProtocolSize, 0, 0, bridge);
    MPI_Comm_free(&bridge);
    MPI_Comm_free(&group);
}

const Test kCollectiveTests[] = {
    {"collectives.rooted", rooted, 0},
    {"collectives.all_to_all", all_to_all, 0},
    {"collectives.reductions", reductions, 0},
    {"collectives.nonblocking", nonblocking, 0},
    {"collectives.between_groups", between_groups, 0},
    {0},
};
