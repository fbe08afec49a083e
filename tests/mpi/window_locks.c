// Orders of locking that must finish.
#include "tests/mpi/tests.h"
#include "tests/mpi/window_types.h"

static int64_t fetch_and_add(const TestWindow* window, int rank, int64_t term) {
    int64_t old = -1;
    MPI_Fetch_and_op(&term, &old, MPI_INT64_T, rank, window->starts[rank], MPI_SUM, window->handle);
    MPI_Win_flush(rank, window->handle);
    return old;
}

static void tell(int rank) { MPI_Send(NULL, 0, MPI_INT, rank, 0, MPI_COMM_WORLD); }
static void hear(int rank) {
    MPI_Recv(NULL, 0, MPI_INT, rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

// With `dawdles`, the others call MPI_Win_lock_all while it has only its first lock.
static void write_all(const TestWindow* window, bool ascends, bool dawdles) {
    for (int step = 0; step < job.size; ++step) {
        const int rank = ascends ? step : job.size - 1 - step;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window->handle);
        fetch_and_add(window, rank, 1);
        if (step != 0 || !dawdles) continue;
        for (int other = 1; other < job.size; ++other) tell(rank_after(other));
        sleep_seconds(0.01);
    }
    for (int rank = 0; rank < job.size; ++rank) MPI_Win_unlock(rank, window->handle);
}

static void read_all(const TestWindow* window, int first) {
    MPI_Win_lock_all(0, window->handle);
    const int64_t seen = fetch_and_add(window, rank_after(first), 0);
    for (int step = 1; step < job.size; ++step)
        CHECK(fetch_and_add(window, rank_after(first + step), 0) == seen, "a writer was half done");
    MPI_Win_unlock_all(window->handle);
}

static void all_against_exclusive(void) {
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) {
        TestWindow window = open_test_window(kind, sizeof(int64_t));
        for (int writer = 0; writer < 2; ++writer) {
            for (int round = 0; round < by_effort(20, 100, 2000); ++round) {
                const bool dawdles = round < 2;
                if (dawdles) MPI_Barrier(MPI_COMM_WORLD);
                if (dawdles && job.rank != writer) hear(writer);
                job.rank == writer ? write_all(&window, round % 2 == 0, dawdles)
                                   : read_all(&window, round);
            }
            MPI_Barrier(MPI_COMM_WORLD);
        }
        close_test_window(&window);
    }
}

static void begin_reading(const TestWindow* window, int owner, bool all) {
    all ? MPI_Win_lock_all(0, window->handle)
        : MPI_Win_lock(MPI_LOCK_SHARED, owner, 0, window->handle);
    CHECK(fetch_and_add(window, owner, 0) == 0, "the writer joined a reader");
}

static void end_reading(const TestWindow* window, int owner, bool all) {
    all ? MPI_Win_unlock_all(window->handle) : MPI_Win_unlock(owner, window->handle);
}

// Rank 0 reads until rank 2 has had many turns, and rank 1 waits to write all the while. A turn
// that waits for the writer takes over 0.1 s, and only the fastest is judged.
static void read_behind_writer(WindowKind kind, int owner, bool first_all, bool second_all) {
    TestWindow window = open_test_window(kind, sizeof(int64_t));
    if (job.rank == 0) {
        begin_reading(&window, owner, first_all);
        tell(1);
        hear(2);
        end_reading(&window, owner, first_all);
    } else if (job.rank == 1) {
        hear(0);
        tell(2);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner, 0, window.handle);
        CHECK(fetch_and_add(&window, owner, 1) == 0, "the word had changed");
        MPI_Win_unlock(owner, window.handle);
    } else if (job.rank == 2) {
        hear(1);
        sleep_seconds(0.03);
        double fastest = 1e9;
        for (int turn = 0; turn < 3 || (turn < 40 && fastest > 0.1); ++turn) {
            const double start = now();
            begin_reading(&window, owner, second_all);
            end_reading(&window, owner, second_all);
            if (turn != 0 && now() - start < fastest) fastest = now() - start;
        }
        CHECK(fastest <= 0.1, "every turn waited, for %.3f s or more", fastest);
        tell(0);
    }
    close_test_window(&window);
}

static void readers_wait_once(void) {
    CHECK(job.size >= 3, "this needs three ranks");
    for (int form = 0; form < 4; ++form) {
        for (int owner = 0; owner < 3; ++owner) {
            if (job.effort == kLight && owner != (int)((job.seed + form) % 3)) continue;
            read_behind_writer(kAllocated, owner, form & 1, form & 2);
        }
    }
}

// Rank 0 keeps an exclusive lock until rank 2 has had one elsewhere, behind rank 1's lock_all.
static void writer_passes_lock_all(void) {
    CHECK(job.size >= 3, "this needs three ranks");
    TestWindow window = open_test_window(kAllocated, sizeof(int64_t));
    if (job.rank == 1) {
        hear(0);
        tell(2);
        MPI_Win_lock_all(0, window.handle);
        CHECK(fetch_and_add(&window, 2, 0) == 1, "the lock came before its holder had it");
        MPI_Win_unlock_all(window.handle);
    } else if (job.rank < 3) {
        const int owner = 2 - job.rank;
        if (job.rank == 2) hear(1);
        if (job.rank == 2) sleep_seconds(0.03);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner, 0, window.handle);
        fetch_and_add(&window, owner, 1);
        tell(job.rank == 0 ? 1 : 0);
        if (job.rank == 0) hear(2);
        MPI_Win_unlock(owner, window.handle);
    }
    close_test_window(&window);
}

// Two readers poll for the writer's word. Their long turns overlap, so the lock is never free.
static void writer_outlasts_readers(void) {
    CHECK(job.size >= 3, "this needs three ranks");
    const double turn = 0.5;
    for (int all = 0; all < 2; ++all) {
        TestWindow window = open_test_window(kCreated, sizeof(int64_t));
        sleep_seconds(job.rank * turn / 2);
        if (job.rank == 2) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.handle);
            fetch_and_add(&window, 0, 1);
            MPI_Win_unlock(0, window.handle);
        }
        for (int turns = 0, written = job.rank >= 2; !written; ++turns) {
            CHECK(turns < 30, "the writer starves");
            all ? MPI_Win_lock_all(0, window.handle)
                : MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window.handle);
            written = fetch_and_add(&window, 0, 0) != 0;
            if (!written) sleep_seconds(turn);
            end_reading(&window, 0, all);
        }
        close_test_window(&window);
    }
}

const Test kWindowLockTests[] = {
    {"locks.all_against_exclusive", all_against_exclusive, 0},
    {"locks.readers_wait_once", readers_wait_once, 0},
    {"locks.writer_passes_lock_all", writer_passes_lock_all, 0},
    {"locks.writer_outlasts_readers", writer_outlasts_readers, kByName},
    {0},
};
