// Signals that the program's memory or limits raise in openib's code.
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "tests/mpi/tests.h"
#include "tests/mpi/window_types.h"

enum { kHeapBytes = kMiB, kSmall = 64 };

static char* heap;
static int heap_file = -1;
static volatile sig_atomic_t faults;

// As a collector's write barrier does, or a store that grows its file on demand.
static void on_fault(int number, siginfo_t* info, void* context) {
    (void)context;
    char* address = info->si_addr;
    const size_t page = getpagesize();
    const bool mended = address >= heap && address < heap + kHeapBytes &&
                        (number == SIGBUS ? ftruncate(heap_file, kHeapBytes)
                                          : mprotect(address - (uintptr_t)address % page, page,
                                                     PROT_READ | PROT_WRITE)) == 0;
    if (!mended) signal(number, SIG_DFL);
    faults = 1;
}

typedef enum { kAccumulate, kPut, kLargeReceive, kSmallReceive } Way;

static void write_to_heap(Way way, MPI_Win window) {
    char* source = allocate(kHeapBytes);
    fill_payload(source, kHeapBytes, way);
    await_flag("guarded", job.rank);
    if (way >= kLargeReceive) {
        if (way == kSmallReceive) MPI_Send(source, kSmall, MPI_BYTE, partner(), 1, MPI_COMM_WORLD);
        MPI_Send(source, kHeapBytes, MPI_BYTE, partner(), 0, MPI_COMM_WORLD);
    } else {
        MPI_Win_lock(MPI_LOCK_SHARED, partner(), 0, window);
        way == kPut ? MPI_Put(source, kSmall, MPI_BYTE, partner(), 0, kSmall, MPI_BYTE, window)
                    : MPI_Accumulate(source, kSmall, MPI_BYTE, partner(), 0, kSmall, MPI_BYTE,
                                     MPI_BOR, window);
        MPI_Win_unlock(partner(), window);
    }
    free(source);
}

// It stays outside MPI until the handler has run, so that one of openib's threads writes.
static void guard_heap(Way way, int number) {
    char* plain = allocate(kHeapBytes);
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    faults = 0;
    CHECK((number == SIGBUS ? ftruncate(heap_file, 0) : mprotect(heap, kHeapBytes, PROT_READ)) == 0,
          "cannot guard the heap");
    if (way == kSmallReceive)
        MPI_Irecv(heap, kSmall, MPI_BYTE, partner(), 1, MPI_COMM_WORLD, &requests[1]);
    if (way >= kLargeReceive) {
        MPI_Irecv(way == kLargeReceive ? heap : plain, kHeapBytes, MPI_BYTE, partner(), 0,
                  MPI_COMM_WORLD, &requests[0]);
    }
    raise_flag("guarded", partner());
    for (const double deadline = now() + 60; !faults; sleep_seconds(0.002))
        CHECK(now() < deadline, "nothing was written outside MPI in way %d", way);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    free(plain);
}

static void write_behind_barrier(Way way, int number) {
    struct sigaction before;
    sigaction(number, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO},
              &before);
    heap_file = memfd_create("heap", 0);
    CHECK(ftruncate(heap_file, kHeapBytes) == 0, "cannot make a file");
    heap = mmap(NULL, kHeapBytes, PROT_READ | PROT_WRITE, MAP_SHARED, heap_file, 0);
    MPI_Win window;
    MPI_Win_create(heap, way < kLargeReceive ? kHeapBytes : 0, 1, MPI_INFO_NULL, MPI_COMM_WORLD,
                   &window);
    if (partner() != MPI_PROC_NULL)
        leads_pair() ? write_to_heap(way, window) : guard_heap(way, number);
    MPI_Win_free(&window);
    if (partner() != MPI_PROC_NULL && !leads_pair())
        check_payload(heap, way == kLargeReceive ? kHeapBytes : kSmall, way);
    munmap(heap, kHeapBytes);
    close(heap_file);
    sigaction(number, &before, NULL);
}

static void windows(void) {
    for (Way way = kAccumulate; way <= kPut; ++way) {
        write_behind_barrier(way, SIGSEGV);
        write_behind_barrier(way, SIGBUS);
    }
}

// Only the MTL receives in the background.
static void receives(void) {
    for (Way way = kLargeReceive; way <= kSmallReceive; ++way) {
        write_behind_barrier(way, SIGSEGV);
        write_behind_barrier(way, SIGBUS);
    }
}

static void use_window(TestWindow* window, uint64_t key) {
    char got[kSmall];
    fill_payload(window->memory, kSmall, key + job.rank);
    MPI_Win_fence(0, window->handle);
    MPI_Get(got, kSmall, MPI_BYTE, rank_after(1), 0, kSmall, MPI_BYTE, window->handle);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window->handle);
    check_payload(got, kSmall, key + rank_after(1));
}

static void file_size_limit(void) {
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    const rlim_t limits[] = {0, kMiB, kMiB + kMiB / 2};
    for (int i = 0; i < COUNT_OF(limits); ++i) {
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){limits[i], before.rlim_max});
        TestWindow window = open_test_window(kAllocated, kMiB);
        use_window(&window, i);
        close_test_window(&window);
    }
    setrlimit(RLIMIT_FSIZE, &before);
}

// The windows want more than /dev/shm holds, in ever smaller parts. Messages then make Open MPI's
// shared-memory BTL use pages of its segments that it has not touched yet.
static void small_dev_shm(void) {
    enum { kWindows = 24, kMessages = 64, kBytes = 3000 };
    struct statvfs room = {0};
    statvfs("/dev/shm", &room);
    const size_t total = room.f_blocks * room.f_frsize;
    CHECK(total <= (size_t)64 * kMiB, "this needs a small /dev/shm");
    TestWindow windows[kWindows];
    for (int i = 0; i < kWindows; ++i)
        windows[i] = open_test_window(kAllocated, kSmall + (total / job.size >> (1 + i / 2)));
    for (int i = 0; i < kWindows; ++i) use_window(&windows[i], i);

    static char out[kBytes], in[kMessages][kBytes];
    MPI_Request requests[2][kMessages];
    fill_payload(out, kBytes, job.rank);
    for (int i = 0; i < kMessages; ++i)
        MPI_Isend(out, kBytes, MPI_BYTE, rank_after(1), 0, MPI_COMM_WORLD, &requests[0][i]);
    for (int i = 0; i < kMessages; ++i)
        MPI_Irecv(in[i], kBytes, MPI_BYTE, rank_after(-1), 0, MPI_COMM_WORLD, &requests[1][i]);
    for (int i = 0; i < 2; ++i) MPI_Waitall(kMessages, requests[i], MPI_STATUSES_IGNORE);
    for (int i = 0; i < kMessages; ++i) check_payload(in[i], kBytes, rank_after(-1));
    for (int i = 0; i < kWindows; ++i) close_test_window(&windows[i]);
}

const Test kSignalTests[] = {
    {"signals.windows", windows, kByName},
    {"signals.receives", receives, kByName},
    {"signals.file_size_limit", file_size_limit, kByName},
    {"signals.small_dev_shm", small_dev_shm, kByName},
    {0},
};
