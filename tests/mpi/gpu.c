// What is particular to buffers on a GPU. The other tests use such buffers too, with --gpu.
#include <stdlib.h>

#include "tests/mpi/tests.h"
#include "tests/mpi/window_types.h"

enum { kLarge = 9 * kMiB + 5 };

// The GPU gives the same address each time, with other pages behind it.
static void reused_address(void) {
    const void* first = NULL;
    for (int round = 0; round < by_effort(6, 24, 100); ++round) {
        const int bytes = round % 3 == 2 ? 70000 : kLargestProtocolSize;
        char* buffer = allocate_buffer(bytes);
        if (round == 0) first = buffer;
        CHECK(!buffers_are_on_gpu() || buffer == first, "the GPU gave a new address");
        bounce_through(buffer, bytes, round);
        bounce_through(buffer + 1, bytes - 2, round);
        free_buffer(buffer);
    }
}

// More than the staging buffers hold, in several messages at once and both ways.
static void many_large(void) {
    enum { kMessages = 5 };
    char* out[kMessages];
    char* in[kMessages];
    MPI_Request requests[2 * kMessages];
    for (int i = 0; i < kMessages; ++i) {
        out[i] = allocate_buffer(kLarge);
        in[i] = allocate_buffer(kLarge);
        fill_payload(out[i], kLarge, key_of(job.rank, i, 0));
        MPI_Isend(out[i], kLarge, MPI_BYTE, rank_after(1), i, MPI_COMM_WORLD, &requests[i]);
    }
    for (int i = kMessages - 1; i >= 0; --i) {
        MPI_Irecv(in[i], kLarge, MPI_BYTE, rank_after(-1), i, MPI_COMM_WORLD,
                  &requests[kMessages + i]);
    }
    MPI_Waitall(COUNT_OF(requests), requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < kMessages; ++i) {
        check_payload(in[i], kLarge, key_of(rank_after(-1), i, 0));
        free_buffer(in[i]);
        free_buffer(out[i]);
    }
}

// Rank 1 asks for all of rank 0's staging buffers, and then leaves MPI until rank 2 has its
// message.
static void absent_reader(void) {
    CHECK(job.size == 3, "this test needs three ranks");
    char* buffer = allocate_buffer(kLarge);
    fill_payload(buffer, kLarge, key_of(job.rank, 0, 0));
    for (int other = 0; other < job.size; ++other) {
        if (other != job.rank) exchange_payloads(100000, 0, other, MPI_COMM_WORLD);
    }
    MPI_Request request;
    if (job.rank == 0) {
        MPI_Isend(buffer, kLarge, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &request);
        await_flag("asked", 0);
        MPI_Send(buffer, kLarge, MPI_BYTE, 2, 1, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else if (job.rank == 1) {
        MPI_Probe(0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(buffer, kLarge, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &request);
        sleep_seconds(0.2);
        raise_flag("asked", 0);
        await_flag("served", 0);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(buffer, kLarge, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        raise_flag("served", 0);
    }
    check_payload(buffer, kLarge, key_of(0, 0, 0));
    free_buffer(buffer);
}

// Gives how many bytes the GPU copied here for one large message each way.
static unsigned long long copies_for_large_messages(void) {
    char* buffer = allocate_buffer(kLarge);
    const unsigned long long before = bytes_copied_by_gpu();
    bounce_through(buffer, kLarge, 0);
    free_buffer(buffer);
    return bytes_copied_by_gpu() - before;
}

static void copies_once(void) {
    const unsigned long long copied = copies_for_large_messages();
    CHECK(copied == (buffers_are_on_gpu() ? 2ULL * kLarge : 0), "the GPU copied %llu bytes",
          copied);
}

static void copies_nothing(void) {
    const unsigned long long copied = copies_for_large_messages();
    CHECK(copied == 0, "the GPU copied %llu bytes", copied);
}

// Each rank puts into the next one's window and gets it back, at the same address in each round.
// Gives how many bytes the GPU copied here.
static unsigned long long copies_for_windows(void) {
    const int sizes[] = {1, 100, 5000, 40000, kLarge};
    const int target = rank_after(1);
    unsigned long long copied = 0;
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) {
        TestWindow window = open_test_window(kind, kLarge);
        char* buffer = allocate_buffer(kLarge);
        for (int i = 0; i < COUNT_OF(sizes); ++i) {
            const int bytes = sizes[i];
            const unsigned long long before = bytes_copied_by_gpu();
            fill_payload(buffer, bytes, key_of(job.rank, kind, i));
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.handle);
            MPI_Put(buffer, bytes, MPI_BYTE, target, window.starts[target], bytes, MPI_BYTE,
                    window.handle);
            MPI_Win_flush(target, window.handle);
            poison(buffer, bytes);
            MPI_Get(buffer, bytes, MPI_BYTE, target, window.starts[target], bytes, MPI_BYTE,
                    window.handle);
            MPI_Win_unlock(target, window.handle);
            MPI_Barrier(MPI_COMM_WORLD);
            check_payload(buffer, bytes, key_of(job.rank, kind, i));
            check_payload(window.memory, bytes, key_of(rank_after(-1), kind, i));
            if (bytes == kLarge && kind != kAllocated) copied += bytes_copied_by_gpu() - before;
            MPI_Barrier(MPI_COMM_WORLD);
        }
        free_buffer(buffer);
        close_test_window(&window);
    }
    return copied;
}

static void windows(void) { copies_for_windows(); }

static void windows_copy_nothing(void) {
    const unsigned long long copied = copies_for_windows();
    CHECK(copied == 0, "the GPU copied %llu bytes", copied);
}

// The job must end with a message.
static void overrun(void) {
    char* buffer = allocate_buffer(leads_pair() ? kMiB : kLarge);
    if (leads_pair()) {
        MPI_Send(buffer, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(buffer, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    free_buffer(buffer);
}

// The control for all the others: the process must die.
static void touch(void) {
    volatile char* buffer = allocate_buffer(1);
    *buffer = 1;
    free_buffer((char*)buffer);
}

const Test kGpuTests[] = {
    {"gpu.reused_address", reused_address, kPairs},
    {"gpu.many_large", many_large, 0},
    {"gpu.windows", windows, 0},
    {"gpu.windows_copy_nothing", windows_copy_nothing, kByName},
    {"gpu.absent_reader", absent_reader, kByName},
    {"gpu.copies_once", copies_once, kPairs | kByName},
    {"gpu.copies_nothing", copies_nothing, kPairs | kByName},
    {"gpu.overrun", overrun, kPairs | kByName},
    {"gpu.touch", touch, kByName},
    {0},
};
