// Every way of giving an address new pages. A registration cache that misses one sends stale data,
// or receives into pages that the program no longer sees. Only a device that pins pages shows it.
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/mpi/tests.h"

enum { kBytes = kMiB, kPart = kBytes / 4, kReadWrite = PROT_READ | PROT_WRITE };

#define MUST(call) CHECK(call, "%s: %s", #call, strerror(errno))

// Replaces some or all of the kBytes of pages, and returns the buffer's address.
typedef char* Replace(char* buffer);

// Each round's first transfer follows the replacement; the second finds the cache warm.
static char* bounce_and_replace(char* buffer, Replace* replace) {
    for (int round = 0; round < by_effort(2, 3, 20); ++round) {
        if (round > 0) buffer = replace(buffer);
        bounce_through(buffer, kBytes, 2 * round);
        bounce_through(buffer, kBytes, 2 * round + 1);
    }
    return buffer;
}

static void with_private_pages(Replace* replace) {
    munmap(bounce_and_replace(map_pages(kBytes), replace), kBytes);
}

// Without MAP_FIXED, which Open MPI hooks, so that only the release tells the cache.
static void map_into_hole(char* hole, size_t bytes) {
    MUST(mmap(hole, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) ==
         hole);
}

static char* unmap_range(char* buffer, size_t offset, size_t bytes) {
    MUST(munmap(buffer + offset, bytes) == 0);
    map_into_hole(buffer + offset, bytes);
    return buffer;
}

static char* unmap_whole(char* buffer) { return unmap_range(buffer, 0, kBytes); }
static char* unmap_head(char* buffer) { return unmap_range(buffer, 0, kPage); }
static char* unmap_middle(char* buffer) { return unmap_range(buffer, kPart, kPart); }
static char* unmap_tail(char* buffer) { return unmap_range(buffer, kBytes - kPage, 1); }

static char* unmap_with_neighbours(char* buffer) {
    return unmap_range(buffer - kPart, 0, kBytes + 2 * kPart) + kPart;
}

static char* unmap_by_system_call(char* buffer) {
    MUST(syscall(SYS_munmap, buffer, kBytes) == 0);
    map_into_hole(buffer, kBytes);
    return buffer;
}

static void munmap_whole(void) { with_private_pages(unmap_whole); }
static void raw_munmap(void) { with_private_pages(unmap_by_system_call); }

static void munmap_part(void) {
    with_private_pages(unmap_head);
    with_private_pages(unmap_middle);
    with_private_pages(unmap_tail);
}

static void munmap_more(void) {
    char* pages = map_pages(kBytes + 2 * kPart);
    bounce_and_replace(pages + kPart, unmap_with_neighbours);
    munmap(pages, kBytes + 2 * kPart);
}

static char* advise(char* buffer, size_t offset, size_t bytes, int advice) {
    MUST(madvise(buffer + offset, bytes, advice) == 0);
    return buffer;
}

static char* discard_whole(char* buffer) { return advise(buffer, 0, kBytes, MADV_DONTNEED); }
static char* discard_page(char* buffer) { return advise(buffer, kPart, kPage, MADV_DONTNEED); }
static char* remove_part(char* buffer) { return advise(buffer, kPart, kPart, MADV_REMOVE); }

static char* free_lazily(char* buffer) {
    return advise(advise(buffer, 0, kBytes, MADV_FREE), 0, kBytes, MADV_PAGEOUT);
}

static char* discard_locked(char* buffer) {
    if (madvise(buffer, kBytes, MADV_DONTNEED_LOCKED) != 0) job.skipped = "needs Linux 5.18";
    return buffer;
}

static void madv_dontneed(void) {
    with_private_pages(discard_whole);
    with_private_pages(discard_page);
}

static void madv_dontneed_locked(void) { with_private_pages(discard_locked); }
static void madv_free(void) { with_private_pages(free_lazily); }

static int memory_file;

static void with_shared_file(Replace* replace) {
    MUST((memory_file = memfd_create("pages", 0)) >= 0 && ftruncate(memory_file, kBytes) == 0);
    char* pages = mmap(NULL, kBytes, kReadWrite, MAP_SHARED, memory_file, 0);
    MUST(pages != MAP_FAILED);
    munmap(bounce_and_replace(pages, replace), kBytes);
    close(memory_file);
}

static char* truncate_file(char* buffer) {
    MUST(ftruncate(memory_file, 0) == 0 && ftruncate(memory_file, kBytes) == 0);
    return buffer;
}

static char* punch_hole(char* buffer) {
    MUST(fallocate(memory_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, kPart, kPart) == 0);
    return buffer;
}

static void madv_remove(void) { with_shared_file(remove_part); }

static void shrink_file(void) {
    with_shared_file(truncate_file);
    with_shared_file(punch_hole);
}

static char* move_away(char* buffer) {
    char* elsewhere = map_pages(kBytes);
    MUST(mremap(buffer, kBytes, kBytes, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
    map_into_hole(buffer, kBytes);
    munmap(elsewhere, kBytes);
    return buffer;
}

static char* move_over(char* buffer) {
    MUST(mremap(map_pages(kBytes), kBytes, kBytes, MREMAP_MAYMOVE | MREMAP_FIXED, buffer) ==
         buffer);
    return buffer;
}

static char* shrink_and_grow(char* buffer) {
    MUST(mremap(buffer, kBytes, kPart, 0) == buffer && mremap(buffer, kPart, kBytes, 0) == buffer);
    return buffer;
}

static void mremap_away(void) { with_private_pages(move_away); }
static void mremap_over(void) { with_private_pages(move_over); }
static void mremap_shrink(void) { with_private_pages(shrink_and_grow); }

static char* map_over(char* buffer) {
    MUST(mmap(buffer + kPart, kPart, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
         MAP_FAILED);
    return buffer;
}

static void map_fixed(void) { with_private_pages(map_over); }

static char* attach_segment(char* address, int flags) {
    const int segment = shmget(IPC_PRIVATE, kBytes, IPC_CREAT | 0600);
    MUST(segment >= 0);
    char* pages = shmat(segment, address, flags);
    shmctl(segment, IPC_RMID, NULL);
    MUST((intptr_t)pages != -1);
    return pages;
}

static char* detach_and_attach(char* buffer) {
    MUST(shmdt(buffer) == 0);
    return attach_segment(buffer, 0);
}

static char* attach_over(char* buffer) { return attach_segment(buffer, SHM_REMAP); }
static void shm_detach(void) {
    shmdt(bounce_and_replace(attach_segment(NULL, 0), detach_and_attach));
}
static void shm_remap(void) { shmdt(bounce_and_replace(map_pages(kBytes), attach_over)); }

// If malloc has extended the heap above the buffer, this starts afresh at the new top.
static char* lower_and_raise_break(char* buffer) {
    if (sbrk(0) == buffer + kBytes) MUST(brk(buffer) == 0);
    buffer = sbrk(kBytes);
    MUST((intptr_t)buffer != -1);
    return buffer;
}

static void program_break(void) {
    for (int repeat = 0; repeat < 2; ++repeat)
        bounce_and_replace(sbrk(kBytes), lower_and_raise_break);
}

static char* free_and_allocate(char* buffer) {
    free(buffer);
    malloc_trim(0);
    return allocate(kBytes);
}

static char* shrink_and_reallocate(char* buffer) {
    MUST((buffer = realloc(buffer, kPage)) != NULL && (buffer = realloc(buffer, kBytes)) != NULL);
    return buffer;
}

// Once from a mapping of its own, once from the heap.
static void with_malloc(Replace* replace) {
    const int thresholds[] = {4 * kBytes, 128 * kKiB};
    for (int i = 0; i < COUNT_OF(thresholds); ++i) {
        mallopt(M_MMAP_THRESHOLD, thresholds[i]);
        free(bounce_and_replace(allocate(kBytes), replace));
    }
}

static void by_free(void) { with_malloc(free_and_allocate); }
static void by_realloc(void) { with_malloc(shrink_and_reallocate); }

static char* protect_and_restore(char* buffer) {
    MUST(mprotect(buffer, kBytes, PROT_NONE) == 0 && mprotect(buffer, kBytes, kReadWrite) == 0);
    return buffer;
}

// Untouched read-only pages are all the kernel's zero page, until the first write.
static void protection(void) {
    char* pages = map_pages(kBytes);
    char* in = allocate(kBytes);
    MUST(mprotect(pages, kBytes, PROT_READ) == 0);
    MPI_Sendrecv(pages, kBytes, MPI_BYTE, partner(), 0, in, kBytes, MPI_BYTE, partner(), 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(memcmp(in, pages, kBytes) == 0, "untouched pages did not arrive as zeros");
    MUST(mprotect(pages, kBytes, kReadWrite) == 0);
    munmap(bounce_and_replace(pages, protect_and_restore), kBytes);
    free(in);
}

// One registration covers both halves; one half goes while the other is being sent.
static void neighbour_in_flight(void) {
    enum { kHalf = kBytes / 2 };
    char* pages = map_pages(kBytes);
    for (int half = 0; half < 2; ++half) {
        char* kept = pages + (size_t)half * kHalf;
        MPI_Request request;
        bounce_through(pages, kBytes, half);
        fill_payload(kept, kHalf, key_of(job.rank, half, 0));
        MPI_Isend(kept, kHalf, MPI_BYTE, partner(), 1, MPI_COMM_WORLD, &request);
        unmap_range(pages, (size_t)(1 - half) * kHalf, kHalf);
        exchange_payloads(1, half, partner(), MPI_COMM_WORLD);
        receive_payload(kHalf, key_of(partner(), half, 0), partner(), 1, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    bounce_through(pages, kBytes, 2);
    munmap(pages, kBytes);
}

// More releases between two MPI calls than a fixed list of pending ones could hold.
static void many_releases(void) {
    enum { kPiece = 80 * kKiB };
    const int pieces = by_effort(40, 300, 1500);
    char* pages = map_pages((size_t)pieces * kPiece);
    for (int round = 0; round < 2; ++round) {
        for (int i = 0; i < pieces; ++i) {
            bounce_through(pages + (size_t)i * kPiece, kPiece - kPage, round * pieces + i);
        }
        for (int page = 0; page < pieces * (kPiece / kPage); page += 2) {
            advise(pages, (size_t)page * kPage, kPage, MADV_DONTNEED);
        }
    }
    munmap(pages, (size_t)pieces * kPiece);
}

static void run_on_thread(void* (*work)(void*), void* argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, argument) == 0, "no thread");
    pthread_join(thread, NULL);
}

static void* discard_as_thread(void* buffer) { return map_over(discard_whole(buffer)); }

static char* discard_on_thread(char* buffer) {
    run_on_thread(discard_as_thread, buffer);
    return buffer;
}

static atomic_bool churning;

static void* churn(void* unused) {
    while (atomic_load(&churning)) {
        char* volatile block = allocate(kPart);
        char* pages = map_pages(kPart);
        block[0] = pages[0] = 1;
        munmap(advise(pages, 0, kPage, MADV_DONTNEED), kPart);
        free(block);
        sched_yield();
    }
    return unused;
}

// The other threads make no MPI call, so this holds at every thread level.
static void other_threads(void) {
    pthread_t churner;
    atomic_store(&churning, true);
    CHECK(pthread_create(&churner, NULL, churn, NULL) == 0, "no thread");
    for (int repeat = 0; repeat < by_effort(1, 3, 10); ++repeat) {
        with_private_pages(discard_on_thread);
        by_free();
    }
    atomic_store(&churning, false);
    pthread_join(churner, NULL);
}

static void* bounce_from_stack(void* round) {
    char buffer[kBytes];
    bounce_through(buffer, kBytes, *(const int*)round);
    return NULL;
}

// The C library discards an ended thread's stack, and gives it to the next thread.
static void thread_stacks(void) {
    for (int round = 0; round < 3; ++round) run_on_thread(bounce_from_stack, &round);
}

// What follows bypasses the C library's functions, as Go's and Rust's runtimes can.

static char* map_unhooked(char* where, size_t bytes, int flags) {
    const long pages =
        syscall(SYS_mmap, where, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    return (char*)pages;  // NOLINT(performance-no-int-to-ptr)
}

static char* discard_unhooked(char* buffer) {
    MUST(syscall(SYS_madvise, buffer, kBytes, MADV_DONTNEED) == 0);
    return buffer;
}

static char* remap_unhooked(char* buffer) {
    MUST(syscall(SYS_munmap, buffer + kPart, kPart) == 0);
    MUST(map_unhooked(buffer + kPart, kPart, MAP_FIXED_NOREPLACE) == buffer + kPart);
    return buffer;
}

static void unhooked_madvise(void) { with_private_pages(discard_unhooked); }
static void unhooked_mmap(void) { with_private_pages(remap_unhooked); }

static char* discard_huge_page(char* buffer) {
    MUST(syscall(SYS_madvise, buffer, 2 * kMiB, MADV_DONTNEED) == 0);
    return buffer;
}

static void huge_pages(void) {
    char* pages = map_unhooked(NULL, 2 * (size_t)kMiB, MAP_HUGETLB);
    MUST(pages != MAP_FAILED);
    bounce_and_replace(pages, discard_huge_page);
    bounce_through(pages + kBytes, kBytes, 0);
    const unsigned long long misses = read_counter("cache_misses");
    bounce_through(pages + kBytes, kBytes, 1);
    CHECK(read_counter("cache_misses") == misses, "huge pages are registered for each use");
    munmap(pages, 2 * (size_t)kMiB);
}

static void* unmap_as_thread(void* buffer) {
    syscall(SYS_munmap, buffer, kBytes);
    return NULL;
}

static pthread_t unmapper;
static bool unmapper_runs;

static void join_unmapper(void) {
    if (unmapper_runs) pthread_join(unmapper, NULL);
    unmapper_runs = false;
}

// The address is ours again while the other thread may still be inside its munmap.
static char* take_from_unmapper(char* buffer) {
    join_unmapper();
    MUST(unmapper_runs = pthread_create(&unmapper, NULL, unmap_as_thread, buffer) == 0);
    for (const double deadline = now() + 2; now() < deadline; sched_yield()) {
        if (map_unhooked(buffer, kBytes, MAP_FIXED_NOREPLACE) == buffer) return buffer;
    }
    return map_pages(kBytes);  // a third thread has taken it
}

static void racing_munmap(void) {
    for (int repeat = 0; repeat < by_effort(2, 10, 10); ++repeat)
        with_private_pages(take_from_unmapper);
    join_unmapper();
}

// Not fork, which would empty the cache.
static char* empty_from_another_process(char* buffer) {
    char command[128];
    snprintf(command, sizeof command, "f=/proc/%d/fd/%d; : >$f && truncate -s %d $f", getpid(),
             memory_file, kBytes);
    char* const arguments[] = {"sh", "-c", command, NULL};
    pid_t child = 0;
    int status = -1;
    MUST(posix_spawnp(&child, "sh", NULL, NULL, arguments, environ) == 0);
    MUST(waitpid(child, &status, 0) == child && status == 0);
    return buffer;
}

static void other_process(void) { with_shared_file(empty_from_another_process); }

const Test kPageTests[] = {
    {"pages.munmap", munmap_whole, kPairs},
    {"pages.munmap_part", munmap_part, kPairs},
    {"pages.munmap_more", munmap_more, kPairs},
    {"pages.raw_munmap", raw_munmap, kPairs},
    {"pages.madv_dontneed", madv_dontneed, kPairs},
    {"pages.madv_dontneed_locked", madv_dontneed_locked, kPairs},
    {"pages.madv_free", madv_free, kPairs},
    {"pages.madv_remove", madv_remove, kPairs},
    {"pages.shrink_file", shrink_file, kPairs},
    {"pages.mremap_away", mremap_away, kPairs},
    {"pages.mremap_over", mremap_over, kPairs},
    {"pages.mremap_shrink", mremap_shrink, kPairs},
    {"pages.map_fixed", map_fixed, kPairs},
    {"pages.shmdt", shm_detach, kPairs},
    {"pages.shm_remap", shm_remap, kPairs},
    {"pages.brk", program_break, kPairs},
    {"pages.free", by_free, kPairs},
    {"pages.realloc", by_realloc, kPairs},
    {"pages.mprotect", protection, kPairs},
    {"pages.neighbour_in_flight", neighbour_in_flight, kPairs},
    {"pages.many_releases", many_releases, kPairs},
    {"pages.other_threads", other_threads, kPairs},
    {"pages.thread_stacks", thread_stacks, kPairs | kThreads | kByName},
    {"unhooked.madvise", unhooked_madvise, kPairs},
    {"unhooked.mmap", unhooked_mmap, kPairs},
    {"unhooked.racing_munmap", racing_munmap, kPairs},
    {"unhooked.other_process", other_process, kPairs},
    {"unhooked.huge_pages", huge_pages, kPairs | kByName},
    {0},
};
