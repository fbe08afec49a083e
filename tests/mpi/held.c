// Threads that are held in the middle of a call, as by a page fault or a busy core.
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "tests/mpi/tests.h"

// Sequence numbers of 16 bits come round within this many messages.
enum { kLap = 70000, kStreamTag = 1, kOtherTag = 2 };

static pthread_t start_thread(void* (*work)(void*), intptr_t argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, (void*)argument) == 0, "no thread");
    return thread;
}

static void handle_signal(int number, void (*handler)(int), struct sigaction* previous) {
    const struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigaction(number, &action, previous);
}

static atomic_long overtaken;
static atomic_bool holding;

// Returns once the other threads are a lap ahead, or have stopped to wait for this one.
static void hold_for_a_lap(void) {
    const long start = overtaken;
    holding = true;
    for (long seen = -1; seen != overtaken && overtaken - start < kLap - 1000;) {
        seen = overtaken;
        sleep_seconds(0.3);
    }
}

static void send_stream(void) {
    for (int number = 0; number < kLap; ++number) {
        MPI_Send(&number, 1, MPI_INT, partner(), kStreamTag, MPI_COMM_WORLD);
        ++overtaken;
    }
}

static void receive_stream(void) {
    for (int expected = 0; expected < kLap; ++expected) {
        int number = -1;
        MPI_Recv(&number, 1, MPI_INT, partner(), kStreamTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(number == expected, "receive %d got message %d", expected, number);
    }
}

static int* absent_page;

static void bring_page_slowly(int number) {
    (void)number;
    hold_for_a_lap();
    mprotect(absent_page, kPage, PROT_READ);
}

// Data with gaps is packed after the message has its number, and under no lock of the engine.
static void* send_from_absent_page(void* way) {
    MPI_Datatype spaced;
    MPI_Type_vector(2, 1, 2, MPI_INT, &spaced);
    MPI_Type_commit(&spaced);
    MPI_Request request = MPI_REQUEST_NULL;
    if ((intptr_t)way == 0) {
        MPI_Send(absent_page, 1, spaced, partner(), kOtherTag, MPI_COMM_WORLD);
    } else if ((intptr_t)way == 1) {
        MPI_Isend(absent_page, 1, spaced, partner(), kOtherTag, MPI_COMM_WORLD, &request);
    } else {
        MPI_Send_init(absent_page, 1, spaced, partner(), kOtherTag, MPI_COMM_WORLD, &request);
        MPI_Start(&request);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
    MPI_Type_free(&spaced);
    return NULL;
}

static void held_sender(int way) {
    if (!leads_pair()) {
        int numbers[2];
        receive_stream();
        MPI_Recv(numbers, 2, MPI_INT, partner(), kOtherTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        return;
    }
    struct sigaction previous;
    absent_page = map_pages(kPage);
    mprotect(absent_page, kPage, PROT_NONE);
    handle_signal(SIGSEGV, bring_page_slowly, &previous);
    holding = false;
    const pthread_t thread = start_thread(send_from_absent_page, way);
    while (!holding) sleep_seconds(0.001);
    send_stream();
    pthread_join(thread, NULL);
    sigaction(SIGSEGV, &previous, NULL);
    munmap(absent_page, kPage);
}

static void in_send(void) { held_sender(0); }
static void in_isend(void) { held_sender(1); }
static void in_start(void) { held_sender(2); }

// An entry of the table through which BTLs deliver. No series passes more than four arguments.
typedef void Delivery(void*, void*, void*, void*);
typedef struct {
    Delivery* deliver;
    void* context;
} Trigger;

static Delivery* deliver_as_usual;

static void deliver_first_late(void* first, void* second, void* third, void* fourth) {
    if (overtaken++ == 0) hold_for_a_lap();
    deliver_as_usual(first, second, third, fourth);
}

static atomic_bool stream_is_over;
static MPI_Win window;

static void* poll_by_probing(void* unused) {
    for (int found = 0; !stream_is_over;) {
        MPI_Iprobe(partner(), kOtherTag, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    }
    return unused;
}

static void* poll_by_window(void* unused) {
    for (const long one = 1; !stream_is_over;) {
        long before = 0;
        MPI_Fetch_and_op(&one, &before, MPI_LONG, partner(), 0, MPI_SUM, window);
        MPI_Win_flush(partner(), window);
    }
    return unused;
}

// For pml/ob1, and for the MTL in shared memory.
static void in_delivery(void) {
    enum { kOb1Match = 0x41, kMtlEager = 0xf0 };
    Trigger* triggers = dlsym(RTLD_DEFAULT, "mca_btl_base_active_message_trigger");
    CHECK(triggers != NULL, "Open MPI has no table of BTL callbacks");
    Trigger* trigger = &triggers[triggers[kOb1Match].deliver != NULL ? kOb1Match : kMtlEager];
    long counter = 0;
    MPI_Win_create(&counter, sizeof counter, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    MPI_Barrier(MPI_COMM_WORLD);
    if (leads_pair()) {
        MPI_Recv(NULL, 0, MPI_BYTE, partner(), kOtherTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        send_stream();
    } else {
        overtaken = 0;
        holding = stream_is_over = false;
        deliver_as_usual = trigger->deliver;
        trigger->deliver = deliver_first_late;
        MPI_Send(NULL, 0, MPI_BYTE, partner(), kOtherTag, MPI_COMM_WORLD);
        const pthread_t pollers[] = {start_thread(poll_by_probing, 0),
                                     start_thread(poll_by_window, 0)};
        receive_stream();
        stream_is_over = true;
        for (int i = 0; i < COUNT_OF(pollers); ++i) pthread_join(pollers[i], NULL);
        trigger->deliver = deliver_as_usual;
        CHECK(holding, "no delivery was held");
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

#ifdef __x86_64__

enum { kTrapFlag = 0x100 };

static void* cm_library;
static atomic_bool restarted;

// Runs after each instruction, and lingers after those of pml/cm.
static void linger_in_cm(int number, siginfo_t* details, void* context) {
    (void)number;
    Dl_info place;
    if (restarted) {
        ((ucontext_t*)context)->uc_mcontext.gregs[REG_EFL] &= ~kTrapFlag;
    } else if (dladdr(details->si_addr, &place) != 0 && place.dli_fbase == cm_library) {
        holding = true;
        sleep_seconds(0.005);
    }
}

static void start_stepping(int number, siginfo_t* details, void* context) {
    (void)number, (void)details;
    ((ucontext_t*)context)->uc_mcontext.gregs[REG_EFL] |= kTrapFlag;
}

static void* poll_by_steps(void* request) {
    raise(SIGUSR2);
    for (int done = 0; !done;) MPI_Test(request, &done, MPI_STATUS_IGNORE);
    return NULL;
}

// One thread completes a persistent send of pml/cm's, and the other restarts it as soon as it may.
static void in_completion(void) {
    int numbers[64] = {0};
    Dl_info place;
    void* library = dlopen("mca_pml_cm.so", RTLD_NOLOAD | RTLD_LAZY);
    if (library == NULL || dladdr(dlsym(library, "mca_pml_cm_component"), &place) == 0) {
        job.skipped = "pml/cm is not a library of its own";
        return;
    }
    cm_library = place.dli_fbase;
    exchange_payloads(8, 0, partner(), MPI_COMM_WORLD);
    if (!leads_pair()) {
        for (int start = 0; start < 2; ++start) {
            MPI_Status status;
            MPI_Recv(numbers, 64, MPI_INT, partner(), kStreamTag, MPI_COMM_WORLD, &status);
            check_status(&status, partner(), kStreamTag, 2 * sizeof(int));
        }
        MPI_Send(NULL, 0, MPI_BYTE, partner(), kOtherTag, MPI_COMM_WORLD);
        return;
    }
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = linger_in_cm, .sa_flags = SA_SIGINFO},
              NULL);
    sigaction(SIGUSR2, &(struct sigaction){.sa_sigaction = start_stepping, .sa_flags = SA_SIGINFO},
              NULL);
    MPI_Request send, last;
    holding = restarted = false;
    MPI_Irecv(NULL, 0, MPI_BYTE, partner(), kOtherTag, MPI_COMM_WORLD, &last);
    MPI_Ssend_init(numbers, 2, MPI_INT, partner(), kStreamTag, MPI_COMM_WORLD, &send);
    MPI_Start(&send);
    const pthread_t poller = start_thread(poll_by_steps, (intptr_t)&last);
    while (!holding) sleep_seconds(0.001);
    for (int done = 0; !done;) MPI_Test(&send, &done, MPI_STATUS_IGNORE);
    MPI_Start(&send);
    restarted = true;
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    MPI_Request_free(&send);
    pthread_join(poller, NULL);
}

#else

static void in_completion(void) { job.skipped = "it steps through instructions only on x86-64"; }

#endif

// From here on, a timer holds each thread wherever it happens to be.

enum { kStreams = 2, kRoom = 400000, kAttachedBytes = 64 * kMiB };

static _Thread_local timer_t timer;
static _Thread_local uint64_t draws;
static atomic_long holds;
static double deadline;

static uint64_t draw(uint64_t below) { return key_of(job.seed, job.rank, ++draws) % below; }

// Soon, so that the thread still has its core when the signal comes.
static void arm_timer(void) {
    const long nanoseconds = (long)(20000 + draw(300000)) * by_effort(20, 1, 1);
    timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = nanoseconds}, NULL);
}

static void hold_briefly(int number) {
    (void)number;
    const int error = errno;
    sleep_seconds(1e-6 * (double)draw(draw(300) == 0 ? 50000 : 200));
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

static void at_random(void) {
    const MPI_Aint window_bytes = sizeof(long) + (MPI_Aint)kStreams * kRoom;
    long* counter = map_pages(window_bytes);
    void* attached = map_pages(kAttachedBytes);
    int attached_bytes = kAttachedBytes;
    MPI_Buffer_attach(attached, attached_bytes);
    MPI_Win_create(counter, window_bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    handle_signal(SIGUSR1, hold_briefly, NULL);
    deadline = now() + (job.seconds != 0 ? job.seconds : 2);
    increments = 0;

    pthread_t threads[kStreams * COUNT_OF(kRoles)];
    for (int i = 0; i < COUNT_OF(threads); ++i) threads[i] = start_thread(work_under_timer, i);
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

// Those with a window need an even number of ranks.
const Test kHeldTests[] = {
    {"held.in_send", in_send, kPairs | kThreads | kByName},
    {"held.in_isend", in_isend, kPairs | kThreads | kByName},
    {"held.in_start", in_start, kPairs | kThreads | kByName},
    {"held.in_delivery", in_delivery, kThreads | kByName},
    {"held.in_completion", in_completion, kPairs | kThreads | kByName},
    {"held.at_random", at_random, kThreads | kByName},
    {0},
};
