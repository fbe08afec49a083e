// What the MTL promises and pml/ob1 does not.
#include <stdio.h>
#include <stdlib.h>

#include "tests/mpi/tests.h"

enum { kData = 1, kGo };

static long resident_kib(void) {
    FILE* status = fopen("/proc/self/status", "r");
    char line[256];
    long kib = -1;
    while (fgets(line, sizeof line, status)) sscanf(line, "RssAnon: %ld", &kib);
    fclose(status);
    return kib;
}

// Run it with an unexpected_limit of a few MiB. The receiver is in MPI, and takes in all it gets.
static void unexpected_data_is_bounded(void) {
    enum { kCount = 10000, kBytes = 8000, kMostKib = 30 * 1024 };
    if (leads_pair()) {
        char* data = allocate((size_t)kCount * kBytes);
        MPI_Request* requests = allocate(kCount * sizeof(MPI_Request));
        for (int i = 0; i < kCount; ++i) {
            fill_payload(data + (size_t)i * kBytes, kBytes, key_of(i, 0, 0));
            MPI_Isend(data + (size_t)i * kBytes, kBytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD,
                      &requests[i]);
        }
        MPI_Send(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD);
        MPI_Waitall(kCount, requests, MPI_STATUSES_IGNORE);
        free(requests);
        free(data);
        return;
    }
    const long before = resident_kib();
    MPI_Recv(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    const long growth = resident_kib() - before;
    CHECK(growth < kMostKib, "unexpected messages took %ld KiB", growth);
    for (int i = 0; i < kCount; ++i) {
        receive_payload(kBytes, key_of(i, 0, 0), partner(), kData, MPI_COMM_WORLD);
    }
}

static bool was_cancelled(MPI_Request* request) {
    MPI_Status status;
    int cancelled = 0;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

// No receive is posted for the first two sends. The third is the same request again, and its
// cancelling races with the match.
static void cancel_sends(char* buffer, int bytes, int round) {
    MPI_Request request;
    fill_payload(buffer, bytes, key_of(round, 0, 0));
    if (bytes == kLargestProtocolSize) {
        MPI_Isend(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &request);
        CHECK(was_cancelled(&request), "a standard send of %d bytes was not cancelled", bytes);
    }
    MPI_Ssend_init(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &request);
    MPI_Start(&request);
    CHECK(was_cancelled(&request), "a synchronous send of %d bytes was not cancelled", bytes);
    MPI_Send(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD);
    fill_payload(buffer, bytes, key_of(round, 1, 0));
    MPI_Start(&request);
    if (was_cancelled(&request))
        MPI_Send(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD);
    MPI_Request_free(&request);
    MPI_Recv(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void cancelled_sends(void) {
    char* buffer = allocate(kLargestProtocolSize);
    for (int round = 0; round < 4 * kProtocolSizeCount; ++round) {
        const int bytes = kProtocolSizes[round % kProtocolSizeCount];
        if (leads_pair()) {
            cancel_sends(buffer, bytes, round);
            continue;
        }
        MPI_Recv(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        receive_payload(bytes, key_of(round, 1, 0), partner(), kData, MPI_COMM_WORLD);
        MPI_Send(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD);
    }
    free(buffer);
}

// The next communicator gets the same context, and must not see what the last one left behind.
static void freed_context(void) {
    for (int round = 0; round < 2; ++round) {
        MPI_Comm comm;
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        const int next = rank_after(1), previous = rank_after(-1);
        send_payload(8, key_of(round, 0, 0), next, kData, comm);
        MPI_Probe(previous, kData, comm, MPI_STATUS_IGNORE);
        if (round == 1) receive_payload(8, key_of(round, 0, 0), previous, kData, comm);
        MPI_Comm_free(&comm);
    }
}

// Ranks 0 and 1 both send before they receive, more than a sender's credit allows.
static void send_ahead(void) {
    enum { kCount = 400, kBytes = 8000 };
    if (job.rank > 1) return;
    for (int i = 0; i < kCount; ++i) {
        send_payload(kBytes, key_of(i, job.rank, 0), 1 - job.rank, kData, MPI_COMM_WORLD);
    }
    for (int i = 0; i < kCount; ++i) {
        receive_payload(kBytes, key_of(i, 1 - job.rank, 0), 1 - job.rank, kData, MPI_COMM_WORLD);
    }
}

// MPI_Finalize finds freed requests that have not ended: a send that is never received, a receive
// that is never matched, and transfers that have only just begun.
static void freed_at_finalize(void) {
    enum { kBytes = 8 * kMiB, kTransfers = 8, kNever = 99 };
    char* buffer = map_pages((size_t)(kTransfers + 1) * kBytes);
    MPI_Request request;
    exchange_payloads(8, 0, partner(), MPI_COMM_WORLD);
    for (int i = 0; i <= kTransfers; ++i) {
        char* part = buffer + (size_t)i * kBytes;
        if (leads_pair()) {
            MPI_Isend(part, kBytes, MPI_BYTE, partner(), i, MPI_COMM_WORLD, &request);
        } else {
            MPI_Probe(partner(), i, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Irecv(part, kBytes, MPI_BYTE, partner(), i == 0 ? kNever : i, MPI_COMM_WORLD,
                      &request);
        }
        MPI_Request_free(&request);
    }
}

const Test kMtlTests[] = {
    {"mtl.budget", unexpected_data_is_bounded, kPairs | kByName},
    {"mtl.cancelled_sends", cancelled_sends, kPairs | kByName},
    {"mtl.freed_context", freed_context, kByName},
    {"mtl.send_ahead", send_ahead, kByName},
    {"mtl.freed_at_finalize", freed_at_finalize, kPairs | kByName | kEndsJob},
    {0},
};
