// What the registration cache keeps, and what it leaves alone.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "tests/mpi/tests.h"

enum { kBytes = kMiB };

static void expect_reuse(void* buffer) {
    // Another thread's munmap can make any one look-up miss.
    for (int round = 0;; ++round) {
        const unsigned long long misses = read_counter("cache_misses");
        const unsigned long long hits = read_counter("cache_hits");
        bounce_through(buffer, kBytes, round);
        int reused = read_counter("cache_misses") == misses && read_counter("cache_hits") > hits;
        MPI_Allreduce(MPI_IN_PLACE, &reused, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
        if (reused) return;
        CHECK(round < 5, "the buffer is registered for each use");
    }
}

typedef struct {
    sem_t holding;
    sem_t done;
    bool timed_out;
} LoaderLock;

static int wait_in_loader(struct dl_phdr_info* object, size_t size, void* argument) {
    (void)object, (void)size;
    LoaderLock* lock = argument;
    const struct timespec deadline = {time(NULL) + 30, 0};
    sem_post(&lock->holding);
    lock->timed_out = sem_timedwait(&lock->done, &deadline) != 0;
    return 1;
}

static void* hold_loader_lock(void* lock) {
    dl_iterate_phdr(wait_in_loader, lock);
    return NULL;
}

// A child that another thread forks would inherit the loader's lock from a look-up that held it.
static void reuse(void) {
    char* buffer = allocate(kBytes);
    expect_reuse(buffer);
    LoaderLock lock = {.timed_out = false};
    pthread_t holder;
    sem_init(&lock.holding, 0, 0);
    sem_init(&lock.done, 0, 0);
    CHECK(pthread_create(&holder, NULL, hold_loader_lock, &lock) == 0, "no thread");
    sem_wait(&lock.holding);
    bounce_through(buffer, kBytes, 0);
    sem_post(&lock.done);
    pthread_join(holder, NULL);
    CHECK(!lock.timed_out, "a transfer waited for the loader's lock");
    free(buffer);
}

static void watched(void) {
    const int file = (int)syscall(SYS_userfaultfd, O_CLOEXEC | 1 /* UFFD_USER_MODE_ONLY */);
    struct uffdio_api offered = {.api = UFFD_API};
    if (ioctl(file, UFFDIO_API, &offered) != 0 || !(offered.features & 1 /* write protection */))
        job.skipped = "needs userfaultfd";
    close(file);
    if (!job.skipped) reuse();
}

// Later rounds get the same addresses with new pages.
static void own_memory(void) {
    for (int round = 0; round < 3; ++round) {
        void* memory = NULL;
        MPI_Win window;
        MPI_Alloc_mem((MPI_Aint)40 * kBytes, MPI_INFO_NULL, &memory);
        expect_reuse(memory);
        MPI_Free_mem(memory);
        MPI_Win_allocate(kBytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
        expect_reuse(memory);
        MPI_Win_free(&window);
    }
}

// The code of a function that has been patched differs from the library's file. Open MPI 5.0's own
// components patch the other mapping functions.
static void c_library_is_whole(void) {
    const char* code = dlsym(dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD), "sbrk");
    char stored[16];
    Dl_info info;
    CHECK(dladdr(code, &info) != 0, "no sbrk");
    const int file = open(info.dli_fname, O_RDONLY);
    CHECK(pread(file, stored, sizeof stored, code - (char*)info.dli_fbase) == sizeof stored &&
              memcmp(stored, code, sizeof stored) == 0,
          "sbrk has been patched");
    close(file);
}

const Test kCacheTests[] = {
    {"cache.reuse", reuse, kPairs | kByName},
    {"cache.watched", watched, kPairs | kByName},
    {"cache.own_memory", own_memory, kByName},
    {"cache.c_library_is_whole", c_library_is_whole, kByName},
    {0},
};
