// Checked random traffic for as long as asked, to run while links fail.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/mpi/tests.h"

enum { kBatch = 24, kCounterBytes = 8 };

static int largest(void) { return by_effort(150000, 600000, 2 * kMiB); }

static int random_size(int sender, int round, int index) {
    const uint64_t random = key_of(sender, round, kBatch + index);
    const int limits[] = {64, 64, 64, 600, 600, 4000, 20000, largest()};
    return (int)((random >> 8) % limits[random % COUNT_OF(limits)]);
}

// The tag is the position, and receives take any tag: a loss, repeat or swap shows as a wrong one.
static void exchange_batch(int round, int step, char* out, char* in) {
    const int source = rank_after(-step);
    MPI_Request requests[2 * kBatch];
    MPI_Status statuses[2 * kBatch];
    for (int i = 0; i < kBatch; ++i) {
        const size_t slot = (size_t)i * largest();
        const int bytes = random_size(job.rank, round, i);
        fill_payload(out + slot, bytes, key_of(job.rank, round, i));
        MPI_Isend(out + slot, bytes, MPI_BYTE, rank_after(step), i, MPI_COMM_WORLD,
                  &requests[kBatch + i]);
        MPI_Irecv(in + slot, largest(), MPI_BYTE, source, MPI_ANY_TAG, MPI_COMM_WORLD,
                  &requests[i]);
    }
    MPI_Waitall(2 * kBatch, requests, statuses);
    for (int i = 0; i < kBatch; ++i) {
        const int bytes = random_size(source, round, i);
        check_status(&statuses[i], source, i, bytes);
        check_payload(in + (size_t)i * largest(), bytes, key_of(source, round, i));
    }
}

static int put_size(int origin, int round) {
    return 1 + (int)(key_of(origin, round, 99) % largest());
}

// Each round one rank adds 1 to each counter, so an atomic lost or repeated shows at once.
static void access_window(MPI_Win window, int round, int target, char* local) {
    const int bytes = put_size(job.rank, round);
    const int64_t one = 1;
    int64_t count = -1;
    fill_payload(local, bytes, key_of(job.rank, round, 100));
    MPI_Win_lock(round % 2 ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, target, 0, window);
    MPI_Put(local, bytes, MPI_BYTE, target, kCounterBytes, bytes, MPI_BYTE, window);
    MPI_Fetch_and_op(&one, &count, MPI_INT64_T, target, 0, MPI_SUM, window);
    MPI_Win_flush(target, window);
    poison(local, bytes);
    MPI_Get(local, bytes, MPI_BYTE, target, kCounterBytes, bytes, MPI_BYTE, window);
    MPI_Win_unlock(target, window);
    CHECK(count == round, "rank %d's counter is %lld in round %d", target, (long long)count, round);
    check_payload(local, bytes, key_of(job.rank, round, 100));
}

static MPI_Win open_window(char** memory) {
    MPI_Win window;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "acc_single_intrinsic", "true");
    MPI_Win_allocate(kCounterBytes + largest(), 1, info, MPI_COMM_WORLD, memory, &window);
    MPI_Info_free(&info);
    *(int64_t*)*memory = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    return window;
}

static bool time_to_stop(int rounds, double elapsed) {
    if (job.stop_file != NULL && access(job.stop_file, F_OK) == 0) return true;
    if (job.seconds > 0) return elapsed >= job.seconds;
    return job.stop_file == NULL && rounds >= by_effort(10, 50, 500);
}

// For whoever will create the stop file, and meanwhile breaks links.
static void show_progress(int round, double round_seconds) {
    static double shown;
    unsigned long long resent =
        read_counter("replayed_messages") + read_counter("reissued_transfers");
    MPI_Allreduce(MPI_IN_PLACE, &resent, 1, MPI_UNSIGNED_LONG_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (job.rank != 0 || now() - shown < 0.1) return;
    shown = now();
    printf("round %d took %.3f s; rail bytes %llu %llu resent %llu\n", round, round_seconds,
           read_counter("rail0_bytes"), read_counter("rail1_bytes"), resent);
    fflush(stdout);
}

static void run_traffic(bool one_sided) {
    char* out = allocate_buffer((size_t)kBatch * largest());
    char* in = allocate_buffer((size_t)kBatch * largest());
    char* memory = NULL;
    MPI_Win window = one_sided ? open_window(&memory) : MPI_WIN_NULL;
    const double start = now();
    double longest = 0;
    int round = 0;
    for (int stop = 0; !stop; ++round) {
        const double round_start = now();
        const int step = 1 + round % (job.size - 1);
        exchange_batch(round, step, out, in);
        if (one_sided) access_window(window, round, rank_after(step), out);
        const bool connected = round + 2 >= job.size;
        stop = job.rank == 0 && connected && time_to_stop(round + 1, now() - start);
        MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
        if (one_sided) {
            const int origin = rank_after(-step);
            check_payload(memory + kCounterBytes, put_size(origin, round),
                          key_of(origin, round, 100));
            MPI_Barrier(MPI_COMM_WORLD);
        }
        if (job.stop_file != NULL && connected) show_progress(round, now() - round_start);
        if (round + 2 > job.size && now() - round_start > longest) longest = now() - round_start;
    }
    if (job.rank == 0) printf("traffic: %d rounds, the longest %.3f s\n", round, longest);
    if (one_sided) MPI_Win_free(&window);
    free_buffer(in);
    free_buffer(out);
}

static void messages(void) { run_traffic(false); }
static void mixed(void) { run_traffic(true); }

const Test kTrafficTests[] = {
    {"traffic.messages", messages, 0},
    {"traffic.mixed", mixed, 0},
    {0},
};
