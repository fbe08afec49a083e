// Every message size around every protocol threshold.
#include <stdlib.h>
#include <sys/mman.h>

#include "tests/mpi/tests.h"

enum { kSmallSweep = 600, kReach = 80, kGuardBytes = 16, kWindow = 32, kMostSizes = 4096 };

typedef struct {
    int sizes[kMostSizes];
    int count;
} Sweep;

static void add_around(Sweep* sweep, int threshold) {
    const bool every_byte = threshold <= by_effort(2 * kKiB, 128 * kKiB, 8 * kMiB);
    const int step = threshold <= 64 * kKiB ? 8 : kReach;
    for (int offset = -kReach; offset <= kReach; ++offset) {
        if (every_byte || offset % step == 0 || abs(offset) == 1) {
            sweep->sizes[sweep->count++] = threshold + offset;
        }
    }
}

static Sweep sweep_up_to(int largest) {
    Sweep sweep = {.count = 0};
    for (int bytes = 0; bytes <= kSmallSweep; ++bytes) sweep.sizes[sweep.count++] = bytes;
    for (int power = kKiB; power <= largest; power *= 2) {
        add_around(&sweep, power);
        if (power == 8 * kKiB) add_around(&sweep, 12 * kKiB);
    }
    return sweep;
}

static void ping_pong(void) {
    const int largest = by_effort(kMiB, 4 * kMiB, 8 * kMiB);
    const Sweep sweep = sweep_up_to(largest);
    char* buffer = allocate_buffer((size_t)largest + kReach + kGuardBytes);
    for (int i = 0; i < sweep.count; ++i) {
        const int bytes = sweep.sizes[i];
        poison(buffer + bytes, kGuardBytes);
        bounce_through(buffer, bytes, i);
        check_poison(buffer + bytes, kGuardBytes);
    }
    free_buffer(buffer);
}

// Both ranks send a window at once. They share one tag, so a message out of order is wrong data.
static void stream_window(const int* sizes, int count, bool receives_first) {
    char* out[kWindow];
    char* in[kWindow];
    MPI_Request sends[kWindow];
    MPI_Request receives[kWindow];
    MPI_Status statuses[kWindow];
    for (int phase = 0; phase < 2; ++phase) {
        for (int i = 0; i < count; ++i) {
            if (receives_first == (phase == 0)) {
                in[i] = allocate_buffer(sizes[i]);
                MPI_Irecv(in[i], sizes[i], MPI_BYTE, partner(), 1, MPI_COMM_WORLD, &receives[i]);
            } else {
                out[i] = allocate_buffer(sizes[i]);
                fill_payload(out[i], sizes[i], key_of(job.rank, sizes[i], 0));
                MPI_Isend(out[i], sizes[i], MPI_BYTE, partner(), 1, MPI_COMM_WORLD, &sends[i]);
            }
        }
        if (phase == 0) exchange_payloads(1, 0, partner(), MPI_COMM_WORLD);
    }
    MPI_Waitall(count, receives, statuses);
    MPI_Waitall(count, sends, MPI_STATUSES_IGNORE);
    for (int i = 0; i < count; ++i) {
        check_status(&statuses[i], partner(), 1, sizes[i]);
        check_payload(in[i], sizes[i], key_of(partner(), sizes[i], 0));
        free_buffer(in[i]);
        free_buffer(out[i]);
    }
}

static void stream(bool receives_first) {
    Sweep sweep = sweep_up_to(by_effort(64 * kKiB, 128 * kKiB, kMiB));
    for (int i = sweep.count - 1; i > 0; --i) {  // shuffled, so that protocols alternate
        const int other = (int)(key_of(i, 0, 0) % (i + 1));
        const int bytes = sweep.sizes[i];
        sweep.sizes[i] = sweep.sizes[other];
        sweep.sizes[other] = bytes;
    }
    for (int first = 0; first < sweep.count; first += kWindow) {
        const int left = sweep.count - first;
        stream_window(sweep.sizes + first, left < kWindow ? left : kWindow, receives_first);
    }
}

static void expected(void) { stream(true); }
static void unexpected(void) { stream(false); }

static void to_self(void) {
    const Sweep sweep = sweep_up_to(by_effort(64 * kKiB, kMiB, 4 * kMiB));
    for (int i = 0; i < sweep.count; i += by_effort(7, 3, 1)) {
        exchange_payloads(sweep.sizes[i], i, job.rank, MPI_COMM_WORLD);
    }
    exchange_payloads(kLargestProtocolSize, 0, 0, MPI_COMM_SELF);
}

static void above_4_gib(void) {
    const int words = (1 << 29) + 12345;
    const size_t bytes = (size_t)words * sizeof(uint64_t);
    char* buffer = map_pages(bytes);
    if (leads_pair()) {
        fill_payload(buffer, bytes, key_of(0, 0, 0));
        MPI_Send(buffer, words, MPI_UINT64_T, partner(), 0, MPI_COMM_WORLD);
    } else {
        MPI_Status status;
        MPI_Count received = 0;
        MPI_Recv(buffer, words, MPI_UINT64_T, partner(), 0, MPI_COMM_WORLD, &status);
#if MPI_VERSION >= 4
        MPI_Get_elements_c(&status, MPI_BYTE, &received);
#else
        MPI_Get_elements_x(&status, MPI_BYTE, &received);
#endif
        CHECK((size_t)received == bytes, "got %lld of %zu bytes", (long long)received, bytes);
        check_payload(buffer, bytes, key_of(0, 0, 0));
    }
    munmap(buffer, bytes);
}

const Test kSizeTests[] = {
    {"sizes.ping_pong", ping_pong, kPairs},
    {"sizes.expected", expected, kPairs},
    {"sizes.unexpected", unexpected, kPairs},
    {"sizes.self", to_self, 0},
    {"sizes.above_4_gib", above_4_gib, kPairs | kByName},
    {0},
};
