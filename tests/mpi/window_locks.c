// Orders of locking that must finish.
#include <pthread.h>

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
    const double turn = 1;
    for (int all = 0; all < 2; ++all) {
        TestWindow window = open_test_window(kCreated, sizeof(int64_t));
        const double start = now() + job.rank * turn / 3;
        sleep_seconds(job.rank * turn / 3);
        if (job.rank == 2) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.handle);
            fetch_and_add(&window, 0, 1);
            MPI_Win_unlock(0, window.handle);
        }
        for (int turns = 0, written = job.rank >= 2; !written; ++turns) {
            CHECK(turns < 20, "the writer starves");
            all ? MPI_Win_lock_all(0, window.handle)
                : MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window.handle);
            written = fetch_and_add(&window, 0, 0) != 0;
            // By the clock, so that waits do not bring the two into step.
            while (!written && now() < start + (turns + 1) * turn) sleep_seconds(0.005);
            end_reading(&window, 0, all);
        }
        close_test_window(&window);
    }
}

// Every rank takes every kind of epoch. The words of all ranks rise together.
static void mixed(void) {
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) {
        TestWindow window = open_test_window(kind, sizeof(int64_t));
        const int64_t zero = 0;
        int writes = 0;
        for (int round = 0; round < by_effort(40, 300, 3000); ++round) {
            const uint64_t choice = key_of(job.seed, job.rank, round) >> 8;
            const int rank = (int)(choice / 5 % job.size), form = (int)(choice % 5);
            if (form == 0) write_all(&window, kind % 2 == 0, false), ++writes;
            if (form == 1) read_all(&window, rank);
            if (form < 2) continue;
            MPI_Win_lock(form == 2 ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, rank, 0, window.handle);
            MPI_Accumulate(&zero, 1, MPI_INT64_T, rank, window.starts[rank], 1, MPI_INT64_T,
                           MPI_SUM, window.handle);
            if (form != 4) {
                const int64_t seen = fetch_and_add(&window, rank, 0);
                CHECK(fetch_and_add(&window, rank, 0) == seen, "a writer came in between");
            }
            MPI_Win_unlock(rank, window.handle);
        }
        MPI_Allreduce(MPI_IN_PLACE, &writes, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        CHECK(writes != 0 && *(int64_t*)window.memory == writes, "a write was lost");
        close_test_window(&window);
    }
}

typedef struct {
    const TestWindow* window;
    int owner;
} Poll;

static void* poll_exclusively(void* argument) {
    const Poll* poll = argument;
    const double turn = 0.1;
    sleep_seconds(poll->owner * turn / 2);
    for (int turns = 0, written = 0; !written; ++turns) {
        CHECK(turns < 100, "MPI_Win_lock_all starves");
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, poll->owner, 0, poll->window->handle);
        written = fetch_and_add(poll->window, poll->owner, 0) != 0;
        sleep_seconds(turn);
        MPI_Win_unlock(poll->owner, poll->window->handle);
    }
    return NULL;
}

// Rank 1's threads poll for rank 0's words, and between them always hold an exclusive lock.
static void lock_all_outlasts_threads(void) {
    TestWindow window = open_test_window(kCreated, sizeof(int64_t));
    if (job.rank == 0) {
        sleep_seconds(0.15);
        MPI_Win_lock_all(0, window.handle);
        for (int owner = 0; owner < 2; ++owner) fetch_and_add(&window, owner, 1);
        MPI_Win_unlock_all(window.handle);
    } else if (job.rank == 1) {
        pthread_t other;
        Poll polls[] = {{&window, 0}, {&window, 1}};
        pthread_create(&other, NULL, poll_exclusively, &polls[0]);
        poll_exclusively(&polls[1]);
        pthread_join(other, NULL);
    }
    close_test_window(&window);
}

// Writers poll for rank 0's words, each with two locks that it takes from the top down.
static void lock_all_outlasts_descending_writers(void) {
    const int writers = job.size / 2;
    const double turn = 0.02;
    TestWindow window = open_test_window(kAllocated, sizeof(int64_t));
    if (job.rank == 0) {
        sleep_seconds(5 * turn);
        MPI_Win_lock_all(0, window.handle);
        for (int owner = 0; owner < writers; ++owner) fetch_and_add(&window, owner, 1);
        MPI_Win_unlock_all(window.handle);
    } else if (job.rank <= writers) {
        const int owner = job.rank - 1;
        sleep_seconds(owner * turn / writers);
        for (int turns = 0, written = 0; !written; ++turns) {
            CHECK(turns < 100, "MPI_Win_lock_all starves");
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner + writers, 0, window.handle);
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner, 0, window.handle);
            written = fetch_and_add(&window, owner, 0) != 0;
            sleep_seconds(turn);
            MPI_Win_unlock(owner + writers, window.handle);
            MPI_Win_unlock(owner, window.handle);
        }
    }
    close_test_window(&window);
}

// Between the writers' turns, the readers go back to locking each rank at its first use.
static void rare_writer(void) {
    for (int ascends = 0; ascends < 2; ++ascends) {
        TestWindow window = open_test_window(kAllocated, sizeof(int64_t));
        for (int round = 0; round < by_effort(1500, 10000, 100000); ++round) {
            const bool writes = round % 150 == 50 * (job.rank % 3);
            writes ? write_all(&window, ascends, false) : read_all(&window, round);
        }
        close_test_window(&window);
    }
}

static void* take_short_turns(void* window) {
    for (int turn = 0; turn < 100; ++turn) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, turn % 2, 0, ((TestWindow*)window)->handle);
        MPI_Win_unlock(turn % 2, ((TestWindow*)window)->handle);
    }
    return NULL;
}

// Rank 1 keeps an exclusive lock until another of its threads has had others.
static void thread_passes_lock_all(void) {
    CHECK(job.size >= 3, "this needs three ranks");
    TestWindow window = open_test_window(kCreated, sizeof(int64_t));
    if (job.rank == 0) {
        hear(1);
        MPI_Win_lock_all(0, window.handle);
        CHECK(fetch_and_add(&window, 2, 0) == 1, "the lock came before its holder had left it");
        MPI_Win_unlock_all(window.handle);
    } else if (job.rank == 1) {
        pthread_t other;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 2, 0, window.handle);
        tell(0);
        sleep_seconds(0.03);
        pthread_create(&other, NULL, take_short_turns, &window);
        pthread_join(other, NULL);
        fetch_and_add(&window, 2, 1);
        MPI_Win_unlock(2, window.handle);
    }
    close_test_window(&window);
}

static void threads(void) {
    lock_all_outlasts_threads();
    thread_passes_lock_all();
}

const Test kWindowLockTests[] = {
    {"locks.all_against_exclusive", all_against_exclusive, 0},
    {"locks.readers_wait_once", readers_wait_once, 0},
    {"locks.writer_passes_lock_all", writer_passes_lock_all, 0},
    {"locks.writer_outlasts_readers", writer_outlasts_readers, kByName},
    {"locks.descending_writers", lock_all_outlasts_descending_writers, kByName},
    {"locks.rare_writer", rare_writer, kByName},
    {"locks.mixed", mixed, 0},
    {"locks.threads", threads, kThreads | kByName},
    {0},
};
