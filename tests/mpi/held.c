// Holds a thread at each place where that has put messages out of order.
#include "tests/mpi/held.h"

#include <dlfcn.h>
#include <sys/mman.h>

enum { kStreamTag = 1, kOtherTag = 2 };

pthread_t start_thread(void* (*work)(void*), intptr_t argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, (void*)argument) == 0, "no thread");
    return thread;
}

void handle_signal(int number, void (*handler)(int), struct sigaction* previous) {
    const struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigaction(number, &action, previous);
}

static const double kPatience = 0.3;  // seconds
atomic_long overtaken;
static atomic_bool holding;

void hold_for_a_lap(double patience) {
    const long start = overtaken;
    holding = true;
    for (long seen = -1; seen != overtaken && overtaken - start < kLap - 1000;) {
        seen = overtaken;
        sleep_seconds(patience);
    }
}

static MPI_Comm stream_comm = MPI_COMM_WORLD;

static void send_stream(void) {
    for (int number = 0; number < kLap; ++number) {
        MPI_Send(&number, 1, MPI_INT, partner(), kStreamTag, stream_comm);
        ++overtaken;
    }
}

static void receive_stream(void) {
    for (int expected = 0; expected < kLap; ++expected) {
        int number = -1;
        MPI_Recv(&number, 1, MPI_INT, partner(), kStreamTag, stream_comm, MPI_STATUS_IGNORE);
        CHECK(number == expected, "receive %d got message %d", expected, number);
    }
}

static int* absent_page;

static void bring_page_slowly(int number) {
    (void)number;
    hold_for_a_lap(kPatience);
    mprotect(absent_page, kPage, PROT_READ);
}

// Data with gaps is packed after the message has its number, and under no lock of the engine.
static void* send_from_absent_page(void* way) {
    MPI_Datatype spaced;
    MPI_Type_vector(2, 1, 2, MPI_INT, &spaced);
    MPI_Type_commit(&spaced);
    MPI_Request request = MPI_REQUEST_NULL;
    if ((intptr_t)way == 0) {
        MPI_Send(absent_page, 1, spaced, partner(), kOtherTag, stream_comm);
    } else if ((intptr_t)way == 1) {
        MPI_Isend(absent_page, 1, spaced, partner(), kOtherTag, stream_comm, &request);
    } else {
        MPI_Send_init(absent_page, 1, spaced, partner(), kOtherTag, stream_comm, &request);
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
        MPI_Recv(numbers, 2, MPI_INT, partner(), kOtherTag, stream_comm, MPI_STATUS_IGNORE);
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

// The job has started without threads.
static void in_later_session(void) {
#ifdef MPI_SESSION_NULL
    MPI_Info info;
    MPI_Session session;
    MPI_Group group;
    MPI_Info_create(&info);
    MPI_Info_set(info, "thread_level", "MPI_THREAD_MULTIPLE");
    MPI_Session_init(info, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "held", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &stream_comm);
    exchange_payloads(8, 0, partner(), stream_comm);
    held_sender(0);
    MPI_Comm_free(&stream_comm);
    stream_comm = MPI_COMM_WORLD;
    MPI_Group_free(&group);
    MPI_Session_finalize(&session);
    MPI_Info_free(&info);
#else
    job.skipped = "this Open MPI has no sessions";
#endif
}

// An entry of the table through which BTLs deliver. No series passes more than four arguments.
typedef void Delivery(void*, void*, void*, void*);
typedef struct {
    Delivery* deliver;
    void* context;
} Trigger;

static Delivery* deliver_as_usual;

static void deliver_first_late(void* first, void* second, void* third, void* fourth) {
    if (overtaken++ == 0) hold_for_a_lap(kPatience);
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

// Those without kPairs need an even number of ranks.
const Test kHeldTests[] = {
    {"held.in_send", in_send, kPairs | kThreads | kByName},
    {"held.in_isend", in_isend, kPairs | kThreads | kByName},
    {"held.in_start", in_start, kPairs | kThreads | kByName},
    {"held.in_later_session", in_later_session, kByName},
    {"held.in_delivery", in_delivery, kThreads | kByName},
    {"held.in_completion", in_completion, kPairs | kThreads | kByName},
    {"held.at_random", hold_at_random, kThreads | kByName},
    {0},
};
