// User buffers of every kind of memory.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/mpi/tests.h"

enum { kRegionBytes = 2 * kMiB, kHugePage = 2 * kMiB };

static void bounce_every_protocol(char* buffer) {
    for (int i = 0; i < kProtocolSizeCount; ++i) bounce_through(buffer, kProtocolSizes[i], i);
}

static void unaligned(void) {
    static const int kOffsets[] = {1, 3, 7, 63, kPage - 1};
    char* pages = map_pages(kRegionBytes);
    for (int i = 0; i < COUNT_OF(kOffsets); ++i) {
        const int offset = kOffsets[(i + job.rank) % COUNT_OF(kOffsets)];
        poison(pages, offset);
        bounce_every_protocol(pages + offset);
        check_poison(pages, offset);
    }
    munmap(pages, kRegionBytes);
}

// A transport that touches one byte too many, at either end, crashes here.
static void between_guard_pages(void) {
    char* pages = map_pages(kRegionBytes);
    char* last_page = pages + kRegionBytes - kPage;
    mprotect(pages, kPage, PROT_NONE);
    mprotect(last_page, kPage, PROT_NONE);
    for (int bytes = 0; bytes < 70; ++bytes) bounce_through(last_page - bytes, bytes, 0);
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        bounce_through(last_page - kProtocolSizes[i], kProtocolSizes[i], i);
    }
    bounce_every_protocol(pages + kPage);
    munmap(pages, kRegionBytes);
}

// The leader's buffer holds the payload of key 0.
static void send_prefixes(const char* buffer) {
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        if (leads_pair()) {
            MPI_Send(buffer, kProtocolSizes[i], MPI_BYTE, partner(), i, MPI_COMM_WORLD);
        } else {
            receive_payload(kProtocolSizes[i], key_of(0, 0, 0), partner(), i, MPI_COMM_WORLD);
        }
    }
}

static void read_only(void) {
    char* pages = map_pages(kRegionBytes);
    fill_payload(pages, kRegionBytes, key_of(0, 0, 0));
    mprotect(pages, kRegionBytes, PROT_READ);
    send_prefixes(pages);
    munmap(pages, kRegionBytes);
}

static void stack_and_static(void) {
    static char in_data[kLargestProtocolSize];
    char on_stack[kLargestProtocolSize];
    bounce_every_protocol(in_data);
    bounce_every_protocol(on_stack);
}

static void from_mpi_alloc_mem(void) {
    char* buffer = NULL;
    MPI_Alloc_mem(kLargestProtocolSize, MPI_INFO_NULL, &buffer);
    bounce_every_protocol(buffer);
    MPI_Free_mem(buffer);
}

// Registrations that contain, extend and straddle earlier ones.
static void overlapping(void) {
    char* pages = map_pages(kRegionBytes);
    for (int round = 0; round < by_effort(20, 100, 1000); ++round) {
        const int bytes = 70000 + (int)(key_of(round, 0, 0) % 400000);
        bounce_through(pages + key_of(round, job.rank, 1) % (kRegionBytes - bytes), bytes, round);
    }
    munmap(pages, kRegionBytes);
}

static char* map_file(FILE* file, int protection, int sharing) {
    char* pages = mmap(NULL, kRegionBytes, protection, sharing, fileno(file), 0);
    CHECK(pages != MAP_FAILED, "cannot map a file: %s", strerror(errno));
    return pages;
}

static void mapped_file(void) {
    FILE* file = tmpfile();
    CHECK(file != NULL && ftruncate(fileno(file), kRegionBytes) == 0, "cannot make a file: %s",
          strerror(errno));
    char* shared = map_file(file, PROT_READ | PROT_WRITE, MAP_SHARED);
    bounce_every_protocol(shared);
    char* contents = allocate(kRegionBytes);
    CHECK(pread(fileno(file), contents, kRegionBytes, 0) == kRegionBytes &&
              memcmp(contents, shared, kRegionBytes) == 0,
          "the file differs from its mapping");
    free(contents);

    fill_payload(shared, kRegionBytes, key_of(0, 0, 0));
    char* readable = map_file(file, PROT_READ, MAP_SHARED);
    send_prefixes(readable);
    char* copy = map_file(file, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    send_prefixes(copy);
    bounce_every_protocol(copy);
    check_payload(shared, kRegionBytes, key_of(0, 0, 0));

    munmap(copy, kRegionBytes);
    munmap(readable, kRegionBytes);
    munmap(shared, kRegionBytes);
    fclose(file);
}

static void bounce_within_huge_pages(char* pages) {
    bounce_every_protocol(pages + kPage + 5);
    bounce_every_protocol(pages + kHugePage - 100001);
}

static void transparent_huge_pages(void) {
    const size_t bytes = 2 * (size_t)kHugePage;
    char* pages = aligned_alloc(kHugePage, bytes);
    CHECK(pages != NULL, "cannot allocate %zu aligned bytes", bytes);
    if (madvise(pages, bytes, MADV_HUGEPAGE) != 0) job.skipped = "the kernel has none";
    bounce_within_huge_pages(pages);
    free(pages);
}

static void huge_pages(void) {
    const size_t bytes = 2 * (size_t)kHugePage;
    char* pages =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
    int mapped = pages != MAP_FAILED;
    MPI_Allreduce(MPI_IN_PLACE, &mapped, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    if (!mapped) job.skipped = "vm.nr_hugepages must be two for each rank";
    if (mapped && partner() != MPI_PROC_NULL) bounce_within_huge_pages(pages);
    if (pages != MAP_FAILED) munmap(pages, bytes);
}

const Test kBufferTests[] = {
    {"buffers.unaligned", unaligned, kPairs},
    {"buffers.guard_pages", between_guard_pages, kPairs},
    {"buffers.read_only", read_only, kPairs},
    {"buffers.stack_and_static", stack_and_static, kPairs},
    {"buffers.alloc_mem", from_mpi_alloc_mem, kPairs},
    {"buffers.overlapping", overlapping, kPairs},
    {"buffers.mapped_file", mapped_file, kPairs},
    {"buffers.transparent_huge_pages", transparent_huge_pages, kPairs},
    {"buffers.huge_pages", huge_pages, 0},
    {0},
};
