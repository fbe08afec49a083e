// First contact, flow control, progress outside MPI, and leaving.
#include <stdlib.h>

#include "tests/mpi/tests.h"

typedef struct {
    int count;
    char* data;
    MPI_Request* requests;
} Burst;

typedef int SizeOf(int index);

static int tiny_size(int index) { return 8 + index % 56; }
static int eager_size(int index) { return index % 16 == 0 ? 4000 : 8 + index % 200; }
static int mixed_size(int index) { return index % 16 == 15 ? 100000 : 1 + index % 16 * 700; }
static int large_size(int index) { return kMiB + index; }

static Burst start_burst(int count, SizeOf* size_of, int peer) {
    size_t total = 0;
    for (int i = 0; i < count; ++i) total += size_of(i);
    const Burst burst = {count, allocate(total), allocate(count * sizeof(MPI_Request))};
    char* next = burst.data;
    for (int i = 0; i < count; next += size_of(i++)) {
        fill_payload(next, size_of(i), key_of(job.rank, peer, i));
        MPI_Isend(next, size_of(i), MPI_BYTE, peer, 1, MPI_COMM_WORLD, &burst.requests[i]);
    }
    return burst;
}

static void finish_burst(Burst burst) {
    MPI_Waitall(burst.count, burst.requests, MPI_STATUSES_IGNORE);
    free(burst.requests);
    free(burst.data);
}

static void receive_burst(int count, SizeOf* size_of, int peer) {
    for (int i = 0; i < count; ++i) {
        receive_payload(size_of(i), key_of(peer, job.rank, i), peer, 1, MPI_COMM_WORLD);
    }
}

static void burst_of_64(bool sends, bool receives) {
    const Burst burst = start_burst(sends ? 64 : 0, mixed_size, partner());
    if (receives) receive_burst(64, mixed_size, partner());
    finish_burst(burst);
}

// Even pairs go one way and odd pairs the other, so four ranks try both as first contact.
static bool starts_in_pair(void) {
    const int pair = leads_pair() ? job.rank : partner();
    return leads_pair() == (pair % 2 == 0);
}

static void burst_one_way(void) { burst_of_64(starts_in_pair(), !starts_in_pair()); }
static void burst_other_way(void) { burst_of_64(!starts_in_pair(), starts_in_pair()); }
static void burst_both_ways(void) { burst_of_64(true, true); }

static void everyone_to_rank_0(void) {
    if (job.rank != 0) {
        finish_burst(start_burst(4, eager_size, 0));
        receive_burst(1, eager_size, 0);
        return;
    }
    for (int peer = job.size - 1; peer > 0; --peer) receive_burst(4, eager_size, peer);
    for (int peer = 1; peer < job.size; ++peer) finish_burst(start_burst(1, eager_size, peer));
}

static void everyone_to_everyone(void) {
    Burst* bursts = allocate(job.size * sizeof *bursts);
    for (int step = 0; step < job.size; ++step) {
        bursts[step] = start_burst(2, eager_size, rank_after(step));
    }
    for (int step = 0; step < job.size; ++step) receive_burst(2, eager_size, rank_after(-step));
    for (int step = 0; step < job.size; ++step) finish_burst(bursts[step]);
    free(bursts);
}

static void flood_sleeping_receiver(void) {
    const int count = by_effort(400, 3000, 20000);
    if (job.rank != 0) {
        finish_burst(start_burst(count, eager_size, 0));
        return;
    }
    sleep_seconds(job.seconds > 0 ? job.seconds : 0.5);
    for (int peer = job.size - 1; peer > 0; --peer) receive_burst(count, eager_size, peer);
}

static void flood_both_ways(void) {
    const int count = by_effort(1000, 10000, 100000);
    const Burst burst = start_burst(count, eager_size, partner());
    receive_burst(count, eager_size, partner());
    finish_burst(burst);
}

// No reply carries credits back, and ob1's 16-bit sequence number wraps.
static void one_way_stream(void) {
    for (int i = 0; i < by_effort(2000, 70000, 300000); ++i) {
        if (leads_pair()) {
            send_payload(tiny_size(i), key_of(i, 0, 0), partner(), 1, MPI_COMM_WORLD);
        } else {
            receive_payload(tiny_size(i), key_of(i, 0, 0), partner(), 1, MPI_COMM_WORLD);
        }
    }
}

// The sender stays outside MPI until the receiver has everything.
static void send_then_compute(int count, SizeOf* size_of) {
    if (leads_pair()) {
        const Burst burst = start_burst(count, size_of, partner());
        raise_flag("sent", job.rank);
        await_flag("received", partner());
        finish_burst(burst);
    } else {
        await_flag("sent", partner());
        receive_burst(count, size_of, partner());
        raise_flag("received", job.rank);
    }
}

static void overlap_one(void) { send_then_compute(1, tiny_size); }
static void overlap_few(void) { send_then_compute(20, eager_size); }
static void overlap_many(void) { send_then_compute(by_effort(2000, 10000, 30000), eager_size); }
static void overlap_large(void) { send_then_compute(2, large_size); }

static void overlap_blocking(void) {
    if (leads_pair()) {
        for (int i = 0; i < 20; ++i) {
            send_payload(tiny_size(i), key_of(job.rank, partner(), i), partner(), 1,
                         MPI_COMM_WORLD);
        }
        await_flag("received", partner());
    } else {
        receive_burst(20, tiny_size, partner());
        raise_flag("received", job.rank);
    }
}

// Each rank enters MPI_Finalize while its last sends may still be queued.
static void staggered_exit(void) {
    const int count = by_effort(100, 1000, 5000);
    sleep_seconds((double)(key_of(job.rank, 0, 0) % 100) / 1000);
    const Burst burst = start_burst(job.rank + 1 < job.size ? count : 0, tiny_size, job.rank + 1);
    if (job.rank > 0) receive_burst(count, tiny_size, job.rank - 1);
    finish_burst(burst);
}

static int page_size(int index) { return kPage - index % 2; }

// The target stays outside MPI until the epoch is over, with twice what its mailbox takes on the
// way.
static void window_behind_flood(void) {
    enum { kCount = 4096 };
    static long exposed;
    const long one = 1;
    MPI_Win window;
    MPI_Win_create(&exposed, sizeof exposed, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    if (leads_pair()) {
        await_flag("computing", job.rank);
        const Burst burst = start_burst(kCount, page_size, partner());
        for (int epoch = 0; epoch < 100; ++epoch) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, partner(), 0, window);
            MPI_Accumulate(&one, 1, MPI_LONG, partner(), 0, 1, MPI_LONG, MPI_SUM, window);
            MPI_Win_unlock(partner(), window);
            sleep_seconds(0.002);
        }
        raise_flag("unlocked", partner());
        finish_burst(burst);
    } else if (partner() != MPI_PROC_NULL) {
        raise_flag("computing", partner());
        await_flag("unlocked", job.rank);
        CHECK(exposed == 100, "the window holds %ld", exposed);
        receive_burst(kCount, page_size, partner());
    }
    MPI_Win_free(&window);
}

const Test kFlowTests[] = {
    {"contact.one_way", burst_one_way, kPairs},
    {"contact.other_way", burst_other_way, kPairs},
    {"contact.both_ways", burst_both_ways, kPairs},
    {"contact.rank_0", everyone_to_rank_0, 0},
    {"contact.everyone", everyone_to_everyone, 0},
    {"flow.flood", flood_sleeping_receiver, 0},
    {"flow.flood_both_ways", flood_both_ways, kPairs},
    {"flow.one_way", one_way_stream, kPairs},
    {"overlap.one", overlap_one, kPairs},
    {"overlap.few", overlap_few, kPairs},
    {"overlap.blocking", overlap_blocking, kPairs},
    {"overlap.many", overlap_many, kPairs},
    {"overlap.large", overlap_large, kPairs},
    {"paused.window", window_behind_flood, kByName},
    {"exit.staggered", staggered_exit, kByName | kEndsJob},
    {0},
};
