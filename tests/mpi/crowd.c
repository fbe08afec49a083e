// Jobs with many more ranks than the machine has cores, and ranks that have little to spare.
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/mpi/tests.h"

// Sleeps between polls, which leaves the cores to the ranks that have work.
static void doze_until_done(int count, MPI_Request* requests) {
    for (int done = 0;; sleep_seconds(0.002)) {
        MPI_Testall(count, requests, &done, MPI_STATUSES_IGNORE);
        if (done) return;
    }
}

static void doze_in_barrier(void) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    doze_until_done(1, &request);
}

// With every other rank, as many at once as fit in 4 MiB.
static void exchange_with_all(int bytes, int round) {
    const int fitting = 4 * kMiB / bytes;
    const int width = fitting < job.size ? fitting : job.size;
    char* out = allocate(bytes);
    char* in = allocate((size_t)width * bytes);
    MPI_Request* requests = allocate(2 * sizeof(MPI_Request) * width);
    fill_payload(out, bytes, key_of(job.rank, round, bytes));
    for (int first = 1; first < job.size; first += width) {
        const int count = job.size - first < width ? job.size - first : width;
        for (int i = 0; i < count; ++i) {
            MPI_Irecv(in + (size_t)i * bytes, bytes, MPI_BYTE, rank_after(job.size - first - i),
                      round, MPI_COMM_WORLD, &requests[i]);
            MPI_Isend(out, bytes, MPI_BYTE, rank_after(first + i), round, MPI_COMM_WORLD,
                      &requests[count + i]);
        }
        doze_until_done(2 * count, requests);
        for (int i = 0; i < count; ++i) {
            check_payload(in + (size_t)i * bytes, bytes,
                          key_of(rank_after(job.size - first - i), round, bytes));
        }
    }
    free(requests);
    free(in);
    free(out);
}

static void all_to_all_once(void) {
    exchange_with_all(256, 0);
    doze_in_barrier();
}

static void all_to_all_rounds(void) {
    for (int round = 0; round < by_effort(3, 20, 100); ++round) exchange_with_all(256, round);
    doze_in_barrier();
}

static void all_to_all_sizes(void) {
    const int sizes[] = {8, 256, 4 * kKiB, 64 * kKiB, kMiB};
    for (int i = 0; i < COUNT_OF(sizes); ++i) exchange_with_all(sizes[i], i);
    doze_in_barrier();
}

static void ring(void) {
    for (int step = 0; step < 40; ++step) {
        int sent = step;
        int received = -1;
        MPI_Request requests[2];
        MPI_Irecv(&received, 1, MPI_INT, rank_after(job.size - 1), 0, MPI_COMM_WORLD, &requests[0]);
        MPI_Isend(&sent, 1, MPI_INT, rank_after(1), 0, MPI_COMM_WORLD, &requests[1]);
        doze_until_done(2, requests);
        CHECK(received == step, "step %d brought %d", step, received);
    }
    doze_in_barrier();
}

// The launcher has one table for the look-ups and publications of all its ranks.
static void publish_name(void) {
    sleep_seconds(1.2);
    if (job.rank != 0) return;
    MPI_Publish_name("service", MPI_INFO_NULL, "port");
    MPI_Unpublish_name("service", MPI_INFO_NULL, "port");
}

// Rank 0 has more large sends waiting than its adapter has regions when it first meets rank 2.
static void meet_with_sends_pending(void) {
    enum { kCount = 600, kBytes = 70000, kPending = 0, kGo = 1 };
    CHECK(job.size == 3, "this needs three ranks");
    char* buffer = allocate((size_t)kCount * kPage + kBytes);
    if (job.rank == 0) {
        MPI_Request requests[kCount];
        fill_payload(buffer, (size_t)kCount * kPage + kBytes, 0);
        MPI_Ssend(NULL, 0, MPI_BYTE, 1, kGo, MPI_COMM_WORLD);
        for (int i = 0; i < kCount; ++i) {
            MPI_Isend(buffer + (size_t)i * kPage, kBytes, MPI_BYTE, 1, kPending, MPI_COMM_WORLD,
                      &requests[i]);
        }
        MPI_Ssend(NULL, 0, MPI_BYTE, 2, kGo, MPI_COMM_WORLD);
        MPI_Waitall(kCount, requests, MPI_STATUSES_IGNORE);
    } else {
        MPI_Recv(NULL, 0, MPI_BYTE, 0, kGo, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    if (job.rank == 2) MPI_Send(NULL, 0, MPI_BYTE, 1, kGo, MPI_COMM_WORLD);
    if (job.rank == 1) {
        MPI_Recv(NULL, 0, MPI_BYTE, 2, kGo, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < kCount; ++i) {
            MPI_Recv(buffer, kBytes, MPI_BYTE, 0, kPending, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            check_payload(buffer, kBytes, (uint64_t)i * kPage);
        }
    }
    free(buffer);
}

// Rank 1 is stopped, and so posts no receives, while rank 0 has more for it than it has posted.
static void send_to_stopped_rank(void) {
    enum { kCount = 500, kBytes = 1024 };
    int pid = getpid();
    MPI_Bcast(&pid, 1, MPI_INT, 1, MPI_COMM_WORLD);
    if (job.rank == 0) {
        char bytes[kBytes];
        MPI_Request requests[kCount];
        fill_payload(bytes, kBytes, 1);
        kill(pid, SIGSTOP);
        for (int i = 0; i < kCount; ++i)
            MPI_Isend(bytes, kBytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        sleep_seconds(job.seconds);
        kill(pid, SIGCONT);
        MPI_Waitall(kCount, requests, MPI_STATUSES_IGNORE);
    }
    for (int i = 0; job.rank == 1 && i < kCount; ++i)
        receive_payload(kBytes, 1, 0, 0, MPI_COMM_WORLD);
}

// With two links allowed, rank 0 must park one to reach rank 3, and a stopped rank cannot agree.
static void pass_stopped_rank(void) {
    CHECK(job.size == 4, "this needs four ranks");
    const int own_pid = getpid();
    for (int stopped = 1; stopped <= 2; ++stopped) {
        int pids[4];
        for (int peer = 1; peer <= 3; ++peer) {
            if (job.rank == peer) {
                MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
                MPI_Send(&own_pid, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
            }
            if (job.rank != 0) continue;
            if (peer == 3) kill(pids[stopped], SIGSTOP);
            MPI_Sendrecv(NULL, 0, MPI_BYTE, peer, 0, &pids[peer], 1, MPI_INT, peer, 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            if (peer == 3) kill(pids[stopped], SIGCONT);
        }
    }
    // The others keep still until then, so that they ask for no link.
    for (int peer = 1; job.rank == 0 && peer <= 3; ++peer)
        MPI_Send(NULL, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
    if (job.rank != 0) MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

const Test kCrowdTests[] = {
    {"crowd.once", all_to_all_once, kByName},
    {"crowd.rounds", all_to_all_rounds, kByName},
    {"crowd.sizes", all_to_all_sizes, kByName},
    {"crowd.ring", ring, kByName},
    {"crowd.publish", publish_name, kByName},
    {"crowd.pending", meet_with_sends_pending, kByName},
    {"crowd.stopped", send_to_stopped_rank, kByName},
    {"crowd.past_stopped", pass_stopped_rank, kByName},
    {0},
};
