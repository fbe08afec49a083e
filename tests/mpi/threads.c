// MPI_THREAD_MULTIPLE. All threads start at the same moment.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "tests/mpi/tests.h"

enum { kThreadCount = 8, kRoom = 100000 };

typedef struct {
    void (*work)(int thread);
    int thread;
    pthread_barrier_t* start;
} Worker;

static void* run_worker(void* argument) {
    const Worker* worker = argument;
    pthread_barrier_wait(worker->start);
    worker->work(worker->thread);
    return NULL;
}

static void run_threads(void (*work)(int thread)) {
    pthread_t threads[kThreadCount];
    Worker workers[kThreadCount];
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, kThreadCount);
    for (int i = 0; i < kThreadCount; ++i) {
        workers[i] = (Worker){work, i, &start};
        CHECK(pthread_create(&threads[i], NULL, run_worker, &workers[i]) == 0, "no thread");
    }
    for (int i = 0; i < kThreadCount; ++i) pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&start);
}

static int rounds(void) { return by_effort(8, 40, 400); }

static int random_size(int thread, int round) {
    static const int kSizes[] = {8, 8, 60, 200, 3000, 12000, 20000, kRoom};
    return kSizes[key_of(thread, round, 1) % COUNT_OF(kSizes)];
}

static void exchange_on_own_tag(int thread) {
    char* out = allocate(kRoom);
    for (int round = 0; round < rounds(); ++round) {
        const int bytes = random_size(thread, round);
        MPI_Request request;
        fill_payload(out, bytes, key_of(job.rank, thread, round));
        MPI_Isend(out, bytes, MPI_BYTE, partner(), thread, MPI_COMM_WORLD, &request);
        receive_payload(bytes, key_of(partner(), thread, round), partner(), thread, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    free(out);
}

static void exchange(void) { run_threads(exchange_on_own_tag); }

static atomic_int* arrivals;  // by tag

// Any thread may take any message; the tag says which one it is.
static void share_one_queue(int thread) {
    char* buffer = allocate(kRoom);
    for (int round = 0; round < rounds(); ++round) {
        if (leads_pair()) {
            const int tag = thread * rounds() + round;
            send_payload(random_size(0, tag), key_of(tag, 0, 0), partner(), tag, MPI_COMM_WORLD);
            continue;
        }
        MPI_Message message;
        MPI_Status status;
        if (thread % 2 == 0) {
            MPI_Mprobe(partner(), MPI_ANY_TAG, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Mrecv(buffer, kRoom, MPI_BYTE, &message, &status);
        } else {
            MPI_Recv(buffer, kRoom, MPI_BYTE, partner(), MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        }
        const int tag = status.MPI_TAG;
        check_status(&status, partner(), tag, random_size(0, tag));
        check_payload(buffer, random_size(0, tag), key_of(tag, 0, 0));
        CHECK(atomic_fetch_add(&arrivals[tag], 1) == 0, "message %d arrived twice", tag);
    }
    free(buffer);
}

static void shared_queue(void) {
    arrivals = calloc((size_t)kThreadCount * rounds(), sizeof *arrivals);
    run_threads(share_one_queue);
    free(arrivals);
}

static atomic_long total;

// One thread sends a count, and each of the threads that share the receiving must see it rise.
static void share_one_stream(int thread) {
    const int each = 100 * rounds();
    if (leads_pair()) {
        for (int number = 0; thread == 0 && number < each * kThreadCount; ++number) {
            MPI_Send(&number, 1, MPI_INT, partner(), 0, MPI_COMM_WORLD);
        }
        return;
    }
    for (int count = 0, last = -1; count < each; ++count) {
        int number = -1;
        if (thread % 4 == 0) {
            MPI_Request request;
            MPI_Irecv(&number, 1, MPI_INT, partner(), 0, MPI_COMM_WORLD, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        } else {
            const int source = thread % 4 == 1 ? MPI_ANY_SOURCE : partner();
            MPI_Recv(&number, 1, MPI_INT, source, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        CHECK(number > last, "message %d came after %d", number, last);
        atomic_fetch_add(&total, last = number);
    }
}

static void in_order(void) {
    const long count = 100L * rounds() * kThreadCount;
    run_threads(share_one_stream);
    CHECK(leads_pair() || total == count * (count - 1) / 2, "messages were lost or repeated");
}

static MPI_Comm comms[kThreadCount];

static void reduce_on_own_comm(int thread) {
    for (int round = 0; round < rounds() / 4; ++round) {
        int sum = thread + round;
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comms[thread]);
        CHECK(sum == (thread + round) * job.size, "thread %d summed to %d", thread, sum);
    }
}

static void collectives(void) {
    for (int i = 0; i < kThreadCount; ++i) MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    run_threads(reduce_on_own_comm);
    for (int i = 0; i < kThreadCount; ++i) MPI_Comm_free(&comms[i]);
}

static MPI_Win window;  // a slot of kRoom bytes for each thread

static void put_and_get_back(int thread) {
    char* buffer = allocate(kRoom);
    const MPI_Aint slot = (MPI_Aint)thread * kRoom;
    for (int round = 0; round < rounds() / 4; ++round) {
        const int bytes = random_size(thread, round);
        fill_payload(buffer, bytes, key_of(job.rank, thread, round));
        MPI_Put(buffer, bytes, MPI_BYTE, rank_after(1), slot, bytes, MPI_BYTE, window);
        MPI_Win_flush(rank_after(1), window);
        poison(buffer, bytes);
        MPI_Get(buffer, bytes, MPI_BYTE, rank_after(1), slot, bytes, MPI_BYTE, window);
        MPI_Win_flush(rank_after(1), window);
        check_payload(buffer, bytes, key_of(job.rank, thread, round));
    }
    free(buffer);
}

static void one_sided(void) {
    char* base = NULL;
    MPI_Win_allocate((MPI_Aint)kThreadCount * kRoom, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base,
                     &window);
    MPI_Win_lock_all(0, window);
    run_threads(put_and_get_back);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

const Test kThreadTests[] = {
    {"threads.exchange", exchange, kPairs | kThreads},
    {"threads.shared_queue", shared_queue, kPairs | kThreads},
    {"threads.in_order", in_order, kPairs | kThreads},
    {"threads.collectives", collectives, kThreads},
    {"threads.one_sided", one_sided, kThreads | kByName},
    {0},
};
