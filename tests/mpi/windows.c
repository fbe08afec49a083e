// Put and get: every kind of window in every synchronisation mode, between every pair of ranks.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/mpi/tests.h"
#include "tests/mpi/window_types.h"

typedef enum { kFence, kPostStart, kExclusive, kShared, kLockAll, kRequests } Mode;

// One epoch moves all of these pieces, which lie back to back and so are mostly unaligned.
static const int kPieces[] = {1, 7, 8, 61, 257, 4099, 13001, 70001, 300007};

static int piece_count(void) { return COUNT_OF(kPieces) - (job.effort == kLight); }

static int window_bytes(void) {
    int bytes = 0;
    for (int i = 0; i < piece_count(); ++i) bytes += kPieces[i];
    return bytes;
}

// No two ranks' windows are alike.
static TestWindow open_window(WindowKind kind) {
    return open_test_window(kind, window_bytes() + 8 * job.rank);
}

static MPI_Group group_of(int rank) {
    MPI_Group world, group;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, &rank, &group);
    MPI_Group_free(&world);
    return group;
}

static void begin_epoch(MPI_Win window, Mode mode, int step) {
    if (mode == kFence) MPI_Win_fence(0, window);
    if (mode == kExclusive) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank_after(step), 0, window);
    if (mode == kShared) MPI_Win_lock(MPI_LOCK_SHARED, rank_after(step), 0, window);
    if (mode == kLockAll || mode == kRequests) MPI_Win_lock_all(0, window);
    if (mode != kPostStart) return;
    MPI_Group origin = group_of(rank_after(-step));
    MPI_Group target = group_of(rank_after(step));
    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    MPI_Group_free(&target);
    MPI_Group_free(&origin);
}

// When this returns, the operations aimed at this rank are complete too.
static void end_epoch(MPI_Win window, Mode mode, int step) {
    if (mode == kFence) {
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        return;
    }
    if (mode == kPostStart) {
        MPI_Win_complete(window);
        MPI_Win_wait(window);
        return;
    }
    if (mode == kExclusive || mode == kShared) MPI_Win_unlock(rank_after(step), window);
    if (mode == kLockAll || mode == kRequests) MPI_Win_unlock_all(window);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void move_pieces(const TestWindow* window, char* local, int target, bool puts,
                        bool requests) {
    MPI_Aint at = window->starts[target];
    for (int i = 0; i < piece_count(); ++i) {
        const int n = kPieces[i];
        MPI_Win win = window->handle;
        MPI_Request request = MPI_REQUEST_NULL;
        if (puts && requests) MPI_Rput(local, n, MPI_BYTE, target, at, n, MPI_BYTE, win, &request);
        if (puts && !requests) MPI_Put(local, n, MPI_BYTE, target, at, n, MPI_BYTE, win);
        if (!puts && requests) MPI_Rget(local, n, MPI_BYTE, target, at, n, MPI_BYTE, win, &request);
        if (!puts && !requests) MPI_Get(local, n, MPI_BYTE, target, at, n, MPI_BYTE, win);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        local += n;
        at += n;
    }
}

static void put_and_get_in(WindowKind kind, Mode mode) {
    const int bytes = window_bytes();
    char* local = allocate(bytes);
    TestWindow window = open_window(kind);
    for (int step = 0; step < job.size; ++step) {
        fill_payload(local, bytes, key_of(job.rank, step, kind));
        begin_epoch(window.handle, mode, step);
        move_pieces(&window, local, rank_after(step), true, mode == kRequests);
        end_epoch(window.handle, mode, step);
        check_payload(window.memory, bytes, key_of(rank_after(-step), step, kind));

        poison(local, bytes);
        begin_epoch(window.handle, mode, step);
        move_pieces(&window, local, rank_after(step), false, mode == kRequests);
        end_epoch(window.handle, mode, step);
        check_payload(local, bytes, key_of(job.rank, step, kind));
    }
    close_test_window(&window);
    free(local);
}

static void put_and_get(Mode mode) {
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) put_and_get_in(kind, mode);
}

// Only these windows spare the ranks of a host the adapter.
static void allocated(void) {
    for (Mode mode = kFence; mode <= kRequests; ++mode) put_and_get_in(kAllocated, mode);
}

static void fence(void) { put_and_get(kFence); }
static void post_start(void) { put_and_get(kPostStart); }
static void exclusive_lock(void) { put_and_get(kExclusive); }
static void shared_lock(void) { put_and_get(kShared); }
static void lock_all(void) { put_and_get(kLockAll); }
static void requests(void) { put_and_get(kRequests); }

// After a flush the data is in the target's memory, whatever route the news of it takes.
static void flush_is_visible(void) {
    TestWindow window = open_window(kCreated);
    const int bytes = window_bytes();
    char* local = allocate(bytes);
    MPI_Win_lock_all(0, window.handle);
    for (int round = 0; round < by_effort(4, 30, 300); ++round) {
        fill_payload(local, bytes, key_of(job.rank, round, 0));
        move_pieces(&window, local, rank_after(1), true, false);
        MPI_Win_flush_local(rank_after(1), window.handle);
        poison(local, bytes);
        MPI_Win_flush(rank_after(1), window.handle);
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Win_sync(window.handle);
        check_payload(window.memory, bytes, key_of(rank_after(-1), round, 0));
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Win_unlock_all(window.handle);
    free(local);
    close_test_window(&window);
}

// More operations in one epoch than any send queue holds.
static void many_small(void) {
    TestWindow window = open_window(kAllocated);
    const int bytes = 8 * by_effort(600, 10000, 40000);
    char* local = allocate(bytes);
    fill_payload(local, bytes, key_of(job.rank, 0, 0));
    MPI_Win_fence(0, window.handle);
    for (int at = 0; at < bytes; at += 8) {
        MPI_Put(local + at, 8, MPI_BYTE, rank_after(1), at, 8, MPI_BYTE, window.handle);
    }
    MPI_Win_fence(0, window.handle);
    check_payload(window.memory, bytes, key_of(rank_after(-1), 0, 0));
    poison(local, bytes);
    for (int at = 0; at < bytes; at += 8) {
        MPI_Get(local + at, 8, MPI_BYTE, rank_after(1), at, 8, MPI_BYTE, window.handle);
    }
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window.handle);
    check_payload(local, bytes, key_of(job.rank, 0, 0));
    free(local);
    close_test_window(&window);
}

static void strided(void) {
    enum { kBlocks = 200, kBlock = 100, kStride = 300, kBytes = kBlocks * kBlock };
    TestWindow window = open_window(kCreated);
    char local[kBytes];
    MPI_Datatype type;
    MPI_Type_vector(kBlocks, kBlock, kStride, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    poison(window.memory, window_bytes());
    fill_payload(local, kBytes, key_of(job.rank, 0, 0));
    MPI_Win_fence(0, window.handle);
    MPI_Put(local, kBytes, MPI_BYTE, rank_after(1), 0, 1, type, window.handle);
    MPI_Win_fence(0, window.handle);
    for (size_t i = 0; i < kBlocks; ++i) {
        memcpy(local + i * kBlock, window.memory + i * kStride, kBlock);
        check_poison(window.memory + i * kStride + kBlock, kStride - kBlock);
    }
    check_payload(local, kBytes, key_of(rank_after(-1), 0, 0));
    MPI_Get(local, kBytes, MPI_BYTE, rank_after(1), 0, 1, type, window.handle);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window.handle);
    check_payload(local, kBytes, key_of(job.rank, 0, 0));
    MPI_Type_free(&type);
    close_test_window(&window);
}

// Each host's shared window, exposed to the other hosts through a second window.
static void shared_memory(void) {
    MPI_Comm host;
    MPI_Win shared, exposed;
    char* memory = NULL;
    const int bytes = window_bytes();
    char* local = allocate(bytes);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, host, &memory, &shared);
    MPI_Win_create(memory, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed);
    fill_payload(memory, bytes, key_of(job.rank, 0, 0));
    for (int step = 0; step < job.size; ++step) {
        MPI_Win_fence(0, exposed);
        MPI_Get(local, bytes, MPI_BYTE, rank_after(step), 0, bytes, MPI_BYTE, exposed);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, exposed);
        check_payload(local, bytes, key_of(rank_after(step), 0, 0));
    }
    MPI_Win_free(&exposed);
    MPI_Win_free(&shared);
    MPI_Comm_free(&host);
    free(local);
}

// Only the last rank has memory, and each round's window has new pages at the old address.
static void recreated(void) {
    const int owner = job.size - 1;
    const int bytes = window_bytes();
    char* pages = map_pages(bytes);
    for (int round = 0; round < by_effort(2, 4, 50); ++round) {
        MPI_Win window;
        madvise(pages, bytes, MADV_DONTNEED);
        if (job.rank == 0) fill_payload(pages, bytes, key_of(round, 0, 0));
        MPI_Win_create(job.rank == owner ? pages : NULL, job.rank == owner ? bytes : 0, 1,
                       MPI_INFO_NULL, MPI_COMM_WORLD, &window);
        MPI_Win_fence(0, window);
        if (job.rank == 0) MPI_Put(pages, bytes, MPI_BYTE, owner, 0, bytes, MPI_BYTE, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        if (job.rank == owner) check_payload(pages, bytes, key_of(round, 0, 0));
        MPI_Win_free(&window);
    }
    munmap(pages, bytes);
}

// As a job's first test on six ranks or more, this reaches ranks that creating the window did not.
static void target_outside_mpi(void) {
    const int origin = job.size - 1;
    const int bytes = window_bytes();
    TestWindow window = open_window(kCreated);
    char* local = allocate(bytes);
    fill_payload(window.memory, bytes, key_of(job.rank, 0, 0));
    if (job.rank != origin) {
        raise_flag("outside", job.rank);
        await_flag("written", job.rank);
        check_payload(window.memory, bytes, key_of(job.rank, 1, 0));
    }
    for (int target = 0; job.rank == origin && target < origin; ++target) {
        await_flag("outside", target);
    }
    for (int target = origin - 1; job.rank == origin && target >= 0; --target) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.handle);
        move_pieces(&window, local, target, false, false);
        MPI_Win_flush(target, window.handle);
        check_payload(local, bytes, key_of(target, 0, 0));
        fill_payload(local, bytes, key_of(target, 1, 0));
        move_pieces(&window, local, target, true, false);
        MPI_Win_unlock(target, window.handle);
        raise_flag("written", target);
    }
    free(local);
    close_test_window(&window);
}

const Test kWindowTests[] = {
    {"rma.outside_mpi", target_outside_mpi, kByName},
    {"rma.allocated", allocated, kByName},
    {"rma.fence", fence, 0},
    {"rma.post_start", post_start, 0},
    {"rma.exclusive_lock", exclusive_lock, 0},
    {"rma.shared_lock", shared_lock, 0},
    {"rma.lock_all", lock_all, 0},
    {"rma.requests", requests, 0},
    {"rma.flush", flush_is_visible, 0},
    {"rma.many_small", many_small, 0},
    {"rma.strided", strided, 0},
    {"rma.shared_memory", shared_memory, 0},
    {"rma.recreated", recreated, 0},
    {0},
};
