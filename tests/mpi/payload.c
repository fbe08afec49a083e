#include <stdlib.h>
#include <string.h>

#include "tests/mpi/harness.h"

enum { kPoison = 0xa5, kGuardBytes = 64 };

const int kProtocolSizes[kProtocolSizeCount] = {0,     8,     200,    3000,
                                                12000, 40000, 150001, kLargestProtocolSize};

static uint64_t scramble(uint64_t value) {
    value *= 0xd6e8feb86659fd93ULL;
    return value ^ (value >> 32);
}

uint64_t key_of(uint64_t first, uint64_t second, uint64_t third) {
    uint64_t key = scramble(job.seed + 1);
    for (const char* letter = job.test; *letter != '\0'; ++letter) key = scramble(key + *letter);
    return scramble(scramble(scramble(scramble(key + first) + second) + third));
}

static uint64_t word_at(uint64_t key, size_t offset) { return scramble(key + offset); }

void fill_payload(void* buffer, size_t bytes, uint64_t key) {
    char* out = open_view(buffer, bytes);
    size_t offset = 0;
    for (; offset + sizeof key <= bytes; offset += sizeof key) {
        const uint64_t word = word_at(key, offset);
        memcpy(out + offset, &word, sizeof word);
    }
    const uint64_t last = word_at(key, offset);
    memcpy(out + offset, &last, bytes - offset);
    close_view(out, buffer, bytes);
}

static void check_word(const char* buffer, size_t offset, size_t width, size_t bytes,
                       uint64_t key) {
    const uint64_t expected = word_at(key, offset);
    uint64_t found = expected;
    memcpy(&found, buffer + offset, width);
    CHECK(found == expected, "wrong data at byte %zu of %zu: %016llx, expected %016llx", offset,
          bytes, (unsigned long long)found, (unsigned long long)expected);
}

void check_payload(const void* buffer, size_t bytes, uint64_t key) {
    char* in = open_view(buffer, bytes);
    size_t offset = 0;
    for (; offset + sizeof key <= bytes; offset += sizeof key) {
        check_word(in, offset, sizeof key, bytes, key);
    }
    check_word(in, offset, bytes - offset, bytes, key);
    close_view(in, NULL, 0);
}

void poison(void* buffer, size_t bytes) {
    close_view(memset(open_view(buffer, bytes), kPoison, bytes), buffer, bytes);
}

void check_poison(const void* buffer, size_t bytes) {
    unsigned char* in = open_view(buffer, bytes);
    for (size_t offset = 0; offset < bytes; ++offset) {
        CHECK(in[offset] == kPoison, "byte %zu of a gap of %zu was overwritten", offset, bytes);
    }
    close_view(in, NULL, 0);
}

void check_status(const MPI_Status* status, int source, int tag, int bytes) {
    int count = -1;
    MPI_Get_count(status, MPI_BYTE, &count);
    CHECK(status->MPI_SOURCE == source && status->MPI_TAG == tag && count == bytes,
          "got source %d, tag %d, %d bytes; expected source %d, tag %d, %d bytes",
          status->MPI_SOURCE, status->MPI_TAG, count, source, tag, bytes);
}

bool cancel_and_wait(MPI_Request* request) {
    MPI_Status status;
    int cancelled = 0;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

void send_payload(int bytes, uint64_t key, int peer, int tag, MPI_Comm comm) {
    char* buffer = allocate_buffer(bytes);
    fill_payload(buffer, bytes, key);
    MPI_Send(buffer, bytes, MPI_BYTE, peer, tag, comm);
    poison(buffer, bytes);  // a transport that still reads the buffer now sends wrong data
    __asm__ volatile("" : : "r"(buffer) : "memory");  // keeps that store from being optimised out
    free_buffer(buffer);
}

void receive_payload(int bytes, uint64_t key, int peer, int tag, MPI_Comm comm) {
    char* buffer = allocate_buffer((size_t)bytes + kGuardBytes);
    poison(buffer + bytes, kGuardBytes);
    MPI_Status status;
    MPI_Recv(buffer, bytes + kGuardBytes, MPI_BYTE, peer, tag, comm, &status);
    check_status(&status, peer, tag, bytes);
    check_payload(buffer, bytes, key);
    check_poison(buffer + bytes, kGuardBytes);
    free_buffer(buffer);
}

void exchange_payloads(int bytes, int round, int peer, MPI_Comm comm) {
    int rank = 0;
    MPI_Comm_rank(comm, &rank);
    char* out = allocate_buffer(bytes);
    fill_payload(out, bytes, key_of(rank, round, bytes));
    MPI_Request request;
    MPI_Isend(out, bytes, MPI_BYTE, peer, 0, comm, &request);
    receive_payload(bytes, key_of(peer, round, bytes), peer, 0, comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free_buffer(out);
}

void bounce_through(void* buffer, int bytes, int round) {
    for (int turn = 0; turn < 2; ++turn) {
        const uint64_t key = key_of(round, turn, bytes);
        if (leads_pair() == (turn == 0)) {
            fill_payload(buffer, bytes, key);
            MPI_Send(buffer, bytes, MPI_BYTE, partner(), 0, MPI_COMM_WORLD);
        } else {
            MPI_Status status;
            MPI_Recv(buffer, bytes, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, &status);
            check_status(&status, partner(), 0, bytes);
            check_payload(buffer, bytes, key);
        }
    }
}

void count_in_window(MPI_Comm comm) {
    int rank = 0, size = 0;
    long* sum = NULL;
    MPI_Win window;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Win_allocate(sizeof *sum, sizeof *sum, MPI_INFO_NULL, comm, &sum, &window);
    *sum = 0;
    MPI_Barrier(comm);
    for (int target = 0; target < size; ++target) {
        const long term = rank + 1;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window);
        MPI_Accumulate(&term, 1, MPI_LONG, target, 0, 1, MPI_LONG, MPI_SUM, window);
        MPI_Win_unlock(target, window);
    }
    MPI_Barrier(comm);
    CHECK(*sum == size * (size + 1) / 2, "the window holds %ld", *sum);
    MPI_Win_free(&window);
}
