// Threads send, receive and use a window while timers hold them wherever they happen to be.
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "tests/mpi/held.h"

enum { kStreams = 2, kRoom = 400000, kAttachedBytes = 64 * kMiB };

static _Thread_local timer_t timer;
static _Thread_local uint64_t draws;
static atomic_long holds;
static double deadline;
static MPI_Win window;

static uint64_t draw(uint64_t below) { return key_of(job.seed, job.rank, ++draws) % below; }

// Soon, so that the thread still has its core when the signal comes.
static void arm_timer(void) {
    const long nanoseconds = (long)(20000 + draw(300000)) * by_effort(20, 1, 1);
    timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = nanoseconds}, NULL);
}

static void hold_awhile(int number) {
    (void)number;
    const int error = errno;
    if (draw(200) == 0) {
        hold_for_a_lap(0.03);
    } else {
        sleep_seconds(1e-6 * (double)draw(200));
    }
    ++holds;
    arm_timer();
    errno = error;
}

static int size_of(int stream, int round) {
    static const int kSizes[] = {8, 8, 8, 8, 8, 8, 60, 200, 2000, 12000, 20000, 100000, kRoom};
    const uint64_t choice = key_of(job.seed, stream, round);
    return kSizes[choice % (choice / 64 % 4 == 0 ? COUNT_OF(kSizes) : 9)];
}

// It has the bytes of a contiguous buffer, but no shortcut takes it for one.
static MPI_Datatype with_gap_behind(int bytes) {
    MPI_Datatype plain, padded;
    MPI_Type_contiguous(bytes, MPI_BYTE, &plain);
    MPI_Type_create_resized(plain, 0, bytes + 8, &padded);
    MPI_Type_commit(&padded);
    MPI_Type_free(&plain);
    return padded;
}

static void finish(MPI_Request* request, MPI_Status* status) {
    if (draw(2) == 0) {
        MPI_Wait(request, status);
        return;
    }
    for (int done = 0; !done;) MPI_Test(request, &done, status);
}

typedef int RequestSend(const void*, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request*);

// Each message goes twice, with different data, so that persistent requests are started again.
static void send_twice(char* buffer, int stream, int round) {
    static RequestSend* const kWays[] = {MPI_Isend,     MPI_Issend,     MPI_Ibsend,
                                         MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init};
    const int bytes = size_of(stream, round), way = (int)draw(COUNT_OF(kWays) + 2);
    const bool persistent = way >= 3 && way < COUNT_OF(kWays), plain = draw(2) == 0;
    MPI_Datatype type = plain ? MPI_BYTE : with_gap_behind(bytes);
    const int count = plain ? bytes : 1;
    MPI_Request request = MPI_REQUEST_NULL;
    for (int turn = 0; turn < 2; ++turn) {
        fill_payload(buffer, bytes, key_of(2 * job.rank + turn, stream, round));
        if (way >= COUNT_OF(kWays)) {
            MPI_Send(buffer, count, type, partner(), stream, MPI_COMM_WORLD);
            continue;
        }
        if (request == MPI_REQUEST_NULL)
            kWays[way](buffer, count, type, partner(), stream, MPI_COMM_WORLD, &request);
        if (persistent) MPI_Start(&request);
        finish(&request, MPI_STATUS_IGNORE);
    }
    if (persistent) MPI_Request_free(&request);
    if (!plain) MPI_Type_free(&type);
}

// An empty message ends the stream.
static void send_until_deadline(char* buffer, int stream) {
    for (int round = 0; round < 20 || now() < deadline; ++round) send_twice(buffer, stream, round);
    MPI_Send(NULL, 0, MPI_BYTE, partner(), stream, MPI_COMM_WORLD);
}

static void receive_somehow(char* buffer, int room, int stream, MPI_Status* status) {
    const int source = draw(4) == 0 ? MPI_ANY_SOURCE : partner(), way = (int)draw(5);
    const bool plain = draw(4) != 0;
    MPI_Datatype type = plain ? MPI_BYTE : with_gap_behind(room);
    const int count = plain ? room : 1;
    MPI_Request request;
    MPI_Message message;
    if (way == 0) {
        MPI_Mprobe(source, stream, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(buffer, count, type, &message, status);
    } else if (way == 1) {
        MPI_Irecv(buffer, count, type, source, stream, MPI_COMM_WORLD, &request);
        finish(&request, status);
    } else if (way == 2) {
        MPI_Recv_init(buffer, count, type, source, stream, MPI_COMM_WORLD, &request);
        MPI_Start(&request);
        finish(&request, status);
        MPI_Request_free(&request);
    } else {
        MPI_Recv(buffer, count, type, source, stream, MPI_COMM_WORLD, status);
    }
    if (!plain) MPI_Type_free(&type);
}

static void receive_until_end(char* buffer, int stream) {
    for (int number = 0;; ++number) {
        const int round = number / 2, bytes = size_of(stream, round);
        MPI_Status status;
        int received = 0;
        receive_somehow(buffer, draw(8) == 0 ? kRoom : bytes, stream, &status);
        MPI_Get_count(&status, MPI_BYTE, &received);
        if (received == 0 && number % 2 == 0 && round >= 20) return;
        check_status(&status, partner(), stream, bytes);
        check_payload(buffer, bytes, key_of(2 * partner() + number % 2, stream, round));
    }
}

static atomic_long increments;

// The window has a counter that all threads raise, and then kRoom bytes for each.
static void use_window_until_deadline(char* buffer, int stream) {
    const MPI_Aint slot = (MPI_Aint)sizeof(long) + (MPI_Aint)stream * kRoom;
    const long one = 1;
    long last = -1;
    for (int round = 0; round < 20 || now() < deadline; ++round) {
        const int bytes = size_of(stream, round), way = (int)draw(3);
        MPI_Request request = MPI_REQUEST_NULL;
        long before = -1;
        fill_payload(buffer, bytes, key_of(job.rank, stream, round));
        if (way == 0) MPI_Put(buffer, bytes, MPI_BYTE, partner(), slot, bytes, MPI_BYTE, window);
        if (way == 1)
            MPI_Rput(buffer, bytes, MPI_BYTE, partner(), slot, bytes, MPI_BYTE, window, &request);
        if (way == 2)
            MPI_Accumulate(buffer, bytes, MPI_BYTE, partner(), slot, bytes, MPI_BYTE, MPI_REPLACE,
                           window);
        MPI_Fetch_and_op(&one, &before, MPI_LONG, partner(), 0, MPI_SUM, window);
        finish(&request, MPI_STATUS_IGNORE);
        MPI_Win_flush(partner(), window);
        CHECK(before > last, "the counter went from %ld to %ld", last, before);
        last = before;
        ++increments;
        poison(buffer, bytes);
        MPI_Rget(buffer, bytes, MPI_BYTE, partner(), slot, bytes, MPI_BYTE, window, &request);
        finish(&request, MPI_STATUS_IGNORE);
        check_payload(buffer, bytes, key_of(job.rank, stream, round));
    }
}

static void (*const kRoles[])(char* buffer, int stream) = {send_until_deadline, receive_until_end,
                                                           use_window_until_deadline};

static void* work_under_timer(void* argument) {
    const int thread = (int)(intptr_t)argument;
    char* buffer = allocate(kRoom);
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1};
    event._sigev_un._tid = gettid();
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0, "no timer");
    draws = (uint64_t)thread << 40;
    arm_timer();
    kRoles[thread / kStreams](buffer, thread % kStreams);
    timer_delete(timer);
    free(buffer);
    return NULL;
}

// It is never held, and shares the others' sequence numbers, so it can lap them.
static void* run_laps(void* unused) {
    enum { kTag = kStreams, kAhead = 4 * kLap };
    if (leads_pair()) {
        int number = 0;
        for (; now() < deadline; ++number, ++overtaken) {
            (number % kAhead == 0 ? MPI_Ssend : MPI_Send)(&number, 1, MPI_INT, partner(), kTag,
                                                          MPI_COMM_WORLD);
        }
        MPI_Send(&(int){~number}, 1, MPI_INT, partner(), kTag, MPI_COMM_WORLD);
        return unused;
    }
    for (int number = 0, got = 0; got >= 0; ++number) {
        MPI_Recv(&got, 1, MPI_INT, partner(), kTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(got == number || got == ~number, "receive %d got message %d", number, got);
    }
    return unused;
}

void hold_at_random(void) {
    const MPI_Aint window_bytes = sizeof(long) + (MPI_Aint)kStreams * kRoom;
    long* counter = map_pages(window_bytes);
    void* attached = map_pages(kAttachedBytes);
    int attached_bytes = kAttachedBytes;
    MPI_Buffer_attach(attached, attached_bytes);
    MPI_Win_create(counter, window_bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    handle_signal(SIGUSR1, hold_awhile, NULL);
    deadline = now() + (job.seconds != 0 ? job.seconds : 2);
    increments = 0;

    pthread_t threads[1 + kStreams * COUNT_OF(kRoles)] = {start_thread(run_laps, 0)};
    for (int i = 1; i < COUNT_OF(threads); ++i) threads[i] = start_thread(work_under_timer, i - 1);
    for (int i = 0; i < COUNT_OF(threads); ++i) pthread_join(threads[i], NULL);
    CHECK(holds != 0, "no thread was held");

    long total = -1;
    MPI_Fetch_and_op(NULL, &total, MPI_LONG, partner(), 0, MPI_NO_OP, window);
    MPI_Win_unlock_all(window);
    CHECK(total == increments, "%ld increments came to %ld", (long)increments, total);
    MPI_Win_free(&window);
    MPI_Buffer_detach(&attached, &attached_bytes);
    munmap(attached, kAttachedBytes);
    munmap(counter, window_bytes);
}
