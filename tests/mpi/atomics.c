// Atomic one-sided operations and locks, with every rank contending for the last rank's memory.
#include <stdlib.h>
#include <string.h>

#include "tests/mpi/tests.h"

enum { kElements = 3000, kBytes = kElements * 8 };

typedef struct {
    MPI_Win handle;
    void* memory;
} Window;

static int owner(void) { return job.size - 1; }
static int rounds(void) { return by_effort(10, 100, 2000); }

// `intrinsic` lets osc/rdma use the transport's atomics in place of lock, get and put.
static Window open_zeroed(bool intrinsic) {
    Window window;
    MPI_Info info;
    MPI_Info_create(&info);
    if (intrinsic) MPI_Info_set(info, "acc_single_intrinsic", "true");
    MPI_Win_allocate(kBytes, 1, info, MPI_COMM_WORLD, &window.memory, &window.handle);
    MPI_Info_free(&info);
    memset(window.memory, 0, kBytes);
    MPI_Barrier(MPI_COMM_WORLD);
    return window;
}

// All ranks' tickets together must be 0, 1, 2, ... with none lost or repeated.
static void check_tickets(const int64_t* tickets) {
    const int total = rounds() * job.size;
    int* drawn = calloc(total, sizeof *drawn);
    for (int i = 0; i < rounds(); ++i) {
        CHECK(tickets[i] >= 0 && tickets[i] < total, "drew ticket %lld", (long long)tickets[i]);
        ++drawn[tickets[i]];
    }
    MPI_Allreduce(MPI_IN_PLACE, drawn, total, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < total; ++i) CHECK(drawn[i] == 1, "ticket %d drawn %d times", i, drawn[i]);
    free(drawn);
}

// Values are little-endian, so an int64_t also serves as a smaller non-negative integer.
typedef int64_t Draw(MPI_Win window, MPI_Datatype type, MPI_Aint at);

static int64_t draw_by_adding(MPI_Win window, MPI_Datatype type, MPI_Aint at) {
    const int64_t one = 1;
    int64_t ticket = 0;
    MPI_Fetch_and_op(&one, &ticket, type, owner(), at, MPI_SUM, window);
    MPI_Win_flush(owner(), window);
    return ticket;
}

static int64_t draw_by_swapping(MPI_Win window, MPI_Datatype type, MPI_Aint at) {
    for (int64_t guess = 0;;) {
        const int64_t next = guess + 1;
        int64_t found = 0;
        MPI_Compare_and_swap(&next, &guess, &found, type, owner(), at, window);
        MPI_Win_flush(owner(), window);
        if (found == guess) return guess;
        guess = found;
    }
}

static void draw_tickets(Draw* draw, MPI_Datatype type, MPI_Aint at) {
    int64_t* tickets = allocate(rounds() * sizeof *tickets);
    for (int intrinsic = 0; intrinsic < 2; ++intrinsic) {
        Window window = open_zeroed(intrinsic);
        MPI_Win_lock_all(0, window.handle);
        for (int i = 0; i < rounds(); ++i) tickets[i] = draw(window.handle, type, at);
        MPI_Win_unlock_all(window.handle);
        check_tickets(tickets);
        const int32_t* words = window.memory;
        for (int i = 0; job.rank == owner() && i < 6; ++i) {
            CHECK(words[i] == (i == at / 4 ? rounds() * job.size : 0), "word %d is %d", i,
                  words[i]);
        }
        MPI_Win_free(&window.handle);
    }
    free(tickets);
}

static void fetch_add_64(void) { draw_tickets(draw_by_adding, MPI_INT64_T, 8); }
static void fetch_add_32(void) { draw_tickets(draw_by_adding, MPI_INT32_T, 12); }
static void compare_swap_64(void) { draw_tickets(draw_by_swapping, MPI_INT64_T, 8); }
static void compare_swap_32(void) { draw_tickets(draw_by_swapping, MPI_INT32_T, 12); }

static void lock_excludes(void) {
    int64_t* tickets = allocate(rounds() * sizeof *tickets);
    Window window = open_zeroed(false);
    for (int i = 0; i < rounds(); ++i) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner(), 0, window.handle);
        MPI_Get(&tickets[i], 1, MPI_INT64_T, owner(), 0, 1, MPI_INT64_T, window.handle);
        MPI_Win_flush(owner(), window.handle);
        const int64_t next = tickets[i] + 1;
        MPI_Put(&next, 1, MPI_INT64_T, owner(), 0, 1, MPI_INT64_T, window.handle);
        MPI_Win_unlock(owner(), window.handle);
    }
    check_tickets(tickets);
    MPI_Win_free(&window.handle);
    free(tickets);
}

// All 64 bits and every operation's result, in the next rank's memory.
static void operations(void) {
    const uint64_t a = key_of(job.rank, 0, 0) >> 1;
    const uint64_t b = key_of(job.rank, 1, 0) >> 1;
    const struct {
        MPI_Op operation;
        uint64_t result;
    } cases[] = {
        {MPI_SUM, a + b},         {MPI_BAND, a & b},        {MPI_BOR, a | b}, {MPI_BXOR, a ^ b},
        {MPI_MAX, a > b ? a : b}, {MPI_MIN, a < b ? a : b}, {MPI_REPLACE, b}, {MPI_NO_OP, a}};
    const int target = rank_after(1);
    for (int intrinsic = 0; intrinsic < 2; ++intrinsic) {
        Window window = open_zeroed(intrinsic);
        uint64_t expected = 0;
        MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window.handle);
        for (int i = 0; i < COUNT_OF(cases); ++i) {
            uint64_t before = 0;
            MPI_Fetch_and_op(&a, &before, MPI_UINT64_T, target, 0, MPI_REPLACE, window.handle);
            MPI_Win_flush(target, window.handle);
            CHECK(before == expected, "operation %d left a wrong value", i - 1);
            MPI_Fetch_and_op(&b, &before, MPI_UINT64_T, target, 0, cases[i].operation,
                             window.handle);
            MPI_Win_flush(target, window.handle);
            CHECK(before == a, "operation %d fetched a wrong value", i);
            expected = cases[i].result;
        }
        MPI_Win_unlock(target, window.handle);
        MPI_Win_free(&window.handle);
    }
}

static void accumulate(void) {
    static double terms[kElements];
    static double before[kElements];
    const int repeats = by_effort(2, 10, 100);
    Window window = open_zeroed(false);
    for (int i = 0; i < kElements; ++i) terms[i] = i + 1;
    MPI_Win_lock_all(0, window.handle);
    for (int repeat = 0; repeat < repeats; ++repeat) {
        MPI_Accumulate(terms, kElements, MPI_DOUBLE, owner(), 0, kElements, MPI_DOUBLE, MPI_SUM,
                       window.handle);
        MPI_Get_accumulate(terms, kElements, MPI_DOUBLE, before, kElements, MPI_DOUBLE, owner(), 0,
                           kElements, MPI_DOUBLE, MPI_SUM, window.handle);
        MPI_Win_flush(owner(), window.handle);
        for (int i = 0; i < kElements; ++i) {
            CHECK(before[i] >= terms[i] * (2 * repeat + 1), "element %d lacks our own terms", i);
        }
    }
    MPI_Win_unlock_all(window.handle);
    MPI_Barrier(MPI_COMM_WORLD);
    const double* sums = window.memory;
    for (int i = 0; job.rank == owner() && i < kElements; ++i) {
        CHECK(sums[i] == terms[i] * 2 * repeats * job.size, "element %d is %g", i, sums[i]);
    }
    MPI_Win_free(&window.handle);
}

const Test kAtomicTests[] = {
    {"atomics.fetch_add_64", fetch_add_64, 0},
    {"atomics.fetch_add_32", fetch_add_32, 0},
    {"atomics.compare_swap_64", compare_swap_64, 0},
    {"atomics.compare_swap_32", compare_swap_32, 0},
    {"atomics.lock_excludes", lock_excludes, 0},
    {"atomics.operations", operations, 0},
    {"atomics.accumulate", accumulate, 0},
    {0},
};
