// The MPI_T variables must follow traffic of a known size. Run these with all traffic on openib.
#include <sys/mman.h>

#include "tests/mpi/tests.h"

typedef unsigned long long Count;

static Count eager_messages(void) {
    return read_counter("ring_messages") + read_counter("send_messages");
}

static Count eager_bytes(void) { return read_counter("ring_bytes") + read_counter("send_bytes"); }
static Count rdma_bytes(void) { return read_counter("get_bytes") + read_counter("put_bytes"); }

// The upper bounds leave room for headers and acknowledgements.
static void check_growth(const char* what, Count growth, Count least, Count most) {
    CHECK(growth >= least && growth <= most, "%s grew by %llu, not by %llu to %llu", what, growth,
          least, most);
}

static void small_messages(void) {
    const Count messages = 200;
    char buffer[100];
    const Count messages_before = eager_messages();
    const Count bytes_before = eager_bytes();
    for (Count i = 0; i < messages; ++i) bounce_through(buffer, sizeof buffer, (int)i);
    check_growth("messages", eager_messages() - messages_before, messages, messages * 3 / 2);
    check_growth("bytes", eager_bytes() - bytes_before, messages * sizeof buffer,
                 2 * messages * sizeof buffer);
    CHECK(read_counter("connections") >= 1, "no connection is counted");
}

static void large_messages(void) {
    const Count messages = 10;
    char* pages = map_pages(kMiB);
    const Count bytes_before = rdma_bytes();
    const Count misses_before = read_counter("cache_misses");
    bounce_through(pages, kMiB, 0);
    const Count misses = read_counter("cache_misses");
    const Count hits = read_counter("cache_hits");
    CHECK(misses > misses_before, "new pages did not miss the cache");
    CHECK(read_counter("pinned_bytes") >= kMiB, "cached pages are not counted as pinned");
    for (Count i = 1; i < messages; ++i) bounce_through(pages, kMiB, (int)i);
    check_growth("RDMA bytes", rdma_bytes() - bytes_before, messages * kMiB,
                 messages * kMiB + kKiB);
    check_growth("misses", read_counter("cache_misses") - misses, 0, 2);
    CHECK(read_counter("cache_hits") >= hits + messages, "a reused buffer did not hit the cache");
    munmap(pages, kMiB);
}

const Test kAccountingTests[] = {
    {"counters.small_messages", small_messages, kPairs},
    {"counters.large_messages", large_messages, kPairs},
    {0},
};
