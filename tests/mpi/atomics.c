// Atomic one-sided operations and locks, with every rank contending for the last rank's memory.
#include <pthread.h>
#include <stdlib.h>

#include "tests/mpi/tests.h"
#include "tests/mpi/window_types.h"

enum { kElements = 3000, kBytes = kElements * 8 };

static int owner(void) { return job.size - 1; }
static int rounds(void) { return by_effort(10, 100, 2000); }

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
    for (WindowKind kind = kCreated; kind <= kAllocated; ++kind) {
        TestWindow window = open_test_window(kind, kBytes);
        MPI_Win_lock_all(0, window.handle);
        for (int i = 0; i < rounds(); ++i) tickets[i] = draw(window.handle, type, at);
        MPI_Win_unlock_all(window.handle);
        check_tickets(tickets);
        const int32_t* words = (const int32_t*)window.memory;
        for (int i = 0; job.rank == owner() && i < 6; ++i) {
            CHECK(words[i] == (i == at / 4 ? rounds() * job.size : 0), "word %d is %d", i,
                  words[i]);
        }
        close_test_window(&window);
    }
    free(tickets);
}

static void fetch_add_64(void) { draw_tickets(draw_by_adding, MPI_INT64_T, 8); }
static void fetch_add_32(void) { draw_tickets(draw_by_adding, MPI_INT32_T, 12); }
static void compare_swap_64(void) { draw_tickets(draw_by_swapping, MPI_INT64_T, 8); }
static void compare_swap_32(void) { draw_tickets(draw_by_swapping, MPI_INT32_T, 12); }

static void lock_excludes(void) {
    int64_t* tickets = allocate(rounds() * sizeof *tickets);
    TestWindow window = open_test_window(kAllocated, kBytes);
    for (int i = 0; i < rounds(); ++i) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner(), 0, window.handle);
        MPI_Get(&tickets[i], 1, MPI_INT64_T, owner(), 0, 1, MPI_INT64_T, window.handle);
        MPI_Win_flush(owner(), window.handle);
        const int64_t next = tickets[i] + 1;
        MPI_Put(&next, 1, MPI_INT64_T, owner(), 0, 1, MPI_INT64_T, window.handle);
        MPI_Win_unlock(owner(), window.handle);
    }
    check_tickets(tickets);
    close_test_window(&window);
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
    for (WindowKind kind = kCreated; kind <= kAllocated; ++kind) {
        TestWindow window = open_test_window(kind, kBytes);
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
        close_test_window(&window);
    }
}

static void accumulate(void) {
    static double terms[kElements];
    static double before[kElements];
    const int repeats = by_effort(2, 10, 100);
    TestWindow window = open_test_window(kAllocated, kBytes);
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
    const double* sums = (const double*)window.memory;
    for (int i = 0; job.rank == owner() && i < kElements; ++i) {
        CHECK(sums[i] == terms[i] * 2 * repeats * job.size, "element %d is %g", i, sums[i]);
    }
    close_test_window(&window);
}

// Each writer leaves two words unequal for a moment, which no reader may see.
static void readers_and_writers(void) {
    TestWindow window = open_test_window(kAllocated, 16);
    const int64_t one = 1;
    for (int i = 0; i < rounds(); ++i) {
        int64_t seen[2] = {0, 0};
        const bool writes = (i + job.rank) % 2;
        MPI_Win_lock(writes ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, owner(), 0, window.handle);
        for (MPI_Aint word = 0; word < 2; ++word) {
            MPI_Fetch_and_op(&one, &seen[word], MPI_INT64_T, owner(), 8 * word,
                             writes ? MPI_SUM : MPI_NO_OP, window.handle);
            MPI_Win_flush(owner(), window.handle);
            sched_yield();
        }
        MPI_Win_unlock(owner(), window.handle);
        CHECK(seen[0] == seen[1], "the lock let in a second rank");
    }
    close_test_window(&window);
}

// A reader keeps its lock until a second has had it too, behind a writer that waits for the first.
static void reader_overtakes(void) {
    CHECK(job.size >= 3, "this needs three ranks");
    for (int owner = 0; owner < 3; ++owner) {
        TestWindow window = open_test_window(kAllocated, 8);
        const int64_t one = 1;
        int64_t seen = -1;
        for (int role = 0; role < 3; ++role) {
            const bool writes = role == 1;
            if (role == 2) sleep_seconds(0.02);
            if (role != 2) MPI_Barrier(MPI_COMM_WORLD);
            if (job.rank != role) continue;
            MPI_Win_lock(writes ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, owner, 0, window.handle);
            MPI_Fetch_and_op(&one, &seen, MPI_INT64_T, owner, 0, MPI_SUM, window.handle);
            MPI_Win_flush(owner, window.handle);
        }
        if (job.rank == 2) MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
        if (job.rank == 0) MPI_Recv(NULL, 0, MPI_INT, 2, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (job.rank < 3) {
            MPI_Win_unlock(owner, window.handle);
            CHECK(seen == (3 - job.rank) % 3, "the lock came in turn %d", (int)seen);
        }
        // The second reader's ticket must not stay in the way.
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner, 0, window.handle);
        MPI_Win_unlock(owner, window.handle);
        close_test_window(&window);
    }
}

// One window's lock guards another window, as it does where MPI_Win_lock waits for the lock.
static void lock_guards_other_window(void) {
    int64_t* tickets = allocate(rounds() * sizeof *tickets);
    TestWindow mutex = open_test_window(kCreated, 8);
    TestWindow data = open_test_window(kCreated, 8);
    MPI_Win_lock_all(0, data.handle);
    for (int i = 0; i < rounds(); ++i) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, mutex.handle);
        MPI_Get(&tickets[i], 1, MPI_INT64_T, owner(), 0, 1, MPI_INT64_T, data.handle);
        MPI_Win_flush(owner(), data.handle);
        const int64_t next = tickets[i] + 1;
        MPI_Put(&next, 1, MPI_INT64_T, owner(), 0, 1, MPI_INT64_T, data.handle);
        MPI_Win_flush(owner(), data.handle);
        MPI_Win_unlock(0, mutex.handle);
    }
    MPI_Win_unlock_all(data.handle);
    check_tickets(tickets);
    close_test_window(&data);
    close_test_window(&mutex);
    free(tickets);
}

// For a lost acknowledgement to fall on: each must count exactly once.
static void locked_increments(void) {
    const long one = 1;
    const int count = by_effort(200, 2000, 20000);
    TestWindow window = open_test_window(kCreated, sizeof one);
    for (int i = 0; i < count; ++i) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank_after(1), 0, window.handle);
        MPI_Accumulate(&one, 1, MPI_LONG, rank_after(1), 0, 1, MPI_LONG, MPI_SUM, window.handle);
        MPI_Win_unlock(rank_after(1), window.handle);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(*(long*)window.memory == count, "the count is %ld", *(long*)window.memory);
    close_test_window(&window);
}

// The owner stays outside MPI until every ticket is drawn, some by way of MPI_Wait.
static void owner_outside_mpi(void) {
    TestWindow window = open_test_window(kAllocated, 8);
    const int64_t one = 1;
    if (job.rank == owner()) {
        for (int rank = 0; rank < owner(); ++rank) raise_flag("computing", rank);
        for (int rank = 0; rank < owner(); ++rank) await_flag("drawn", rank);
        const int64_t drawn = *(int64_t*)window.memory;
        CHECK(drawn == (int64_t)rounds() * owner(), "%d tickets were drawn", (int)drawn);
    } else {
        await_flag("computing", job.rank);
        for (int i = 0; i < rounds(); ++i) {
            int64_t ticket = -1;
            MPI_Request request;
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner(), 0, window.handle);
            MPI_Rget_accumulate(&one, 1, MPI_INT64_T, &ticket, 1, MPI_INT64_T, owner(), 0, 1,
                                MPI_INT64_T, MPI_SUM, window.handle, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            CHECK(ticket >= i, "ticket %d came after %d of our own", (int)ticket, i);
            MPI_Win_unlock(owner(), window.handle);
        }
        raise_flag("drawn", job.rank);
    }
    close_test_window(&window);
}

enum { kDrawingThreads = 3 };
static MPI_Win contended;

// Its own window, meanwhile, comes and goes.
static void* draw_on_thread(void* communicator) {
    int64_t sum = 0, *memory = NULL;
    MPI_Win own;
    MPI_Win_allocate(8, 8, MPI_INFO_NULL, *(MPI_Comm*)communicator, &memory, &own);
    for (int i = 0; i < rounds(); ++i) {
        const int64_t one = 1;
        int64_t ticket = 0;
        MPI_Request request;
        MPI_Rget_accumulate(&one, 1, MPI_INT64_T, &ticket, 1, MPI_INT64_T, owner(), 0, 1,
                            MPI_INT64_T, MPI_SUM, contended, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        sum += ticket + draw_by_adding(contended, MPI_INT64_T, 0);
    }
    MPI_Win_free(&own);
    MPI_Accumulate(&sum, 1, MPI_INT64_T, owner(), 8, 1, MPI_INT64_T, MPI_SUM, contended);
    MPI_Win_flush_all(contended);
    return NULL;
}

static void threads(void) {
    TestWindow window = open_test_window(kAllocated, 16);
    pthread_t drawers[kDrawingThreads];
    MPI_Comm communicators[kDrawingThreads];
    contended = window.handle;
    for (int i = 0; i < kDrawingThreads; ++i) MPI_Comm_dup(MPI_COMM_WORLD, &communicators[i]);
    MPI_Win_lock_all(0, contended);
    for (int i = 0; i < kDrawingThreads; ++i)
        pthread_create(&drawers[i], NULL, draw_on_thread, &communicators[i]);
    for (int i = 0; i < kDrawingThreads; ++i) pthread_join(drawers[i], NULL);
    MPI_Win_unlock_all(contended);
    for (int i = 0; i < kDrawingThreads; ++i) MPI_Comm_free(&communicators[i]);
    MPI_Barrier(MPI_COMM_WORLD);
    const int64_t count = (int64_t)2 * rounds() * kDrawingThreads * job.size;
    const int64_t* words = (const int64_t*)window.memory;
    CHECK(job.rank != owner() || (words[0] == count && words[1] == count * (count - 1) / 2),
          "a ticket was lost or repeated");
    close_test_window(&window);
}

const Test kAtomicTests[] = {
    {"atomics.fetch_add_64", fetch_add_64, 0},
    {"atomics.fetch_add_32", fetch_add_32, 0},
    {"atomics.compare_swap_64", compare_swap_64, 0},
    {"atomics.compare_swap_32", compare_swap_32, 0},
    {"atomics.lock_excludes", lock_excludes, 0},
    {"atomics.operations", operations, 0},
    {"atomics.accumulate", accumulate, 0},
    {"atomics.readers_and_writers", readers_and_writers, 0},
    {"atomics.lock_guards_other_window", lock_guards_other_window, 0},
    {"atomics.reader_overtakes", reader_overtakes, kByName},
    {"atomics.locked_increments", locked_increments, kByName},
    {"atomics.owner_outside_mpi", owner_outside_mpi, kByName},
    {"atomics.threads", threads, kThreads | kByName},
    {0},
};
