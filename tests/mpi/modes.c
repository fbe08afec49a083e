// The four send modes, each blocking, nonblocking and persistent.
#include <stdlib.h>

#include "tests/mpi/tests.h"

typedef int BlockingSend(const void*, int, MPI_Datatype, int, int, MPI_Comm);
typedef int RequestSend(const void*, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request*);

typedef struct {
    BlockingSend* blocking;
    RequestSend* nonblocking;
    RequestSend* persistent;
    int starts;  // of the persistent request
} Mode;

enum { kData = 1, kGo = 2, kAttachedBytes = 8 * kMiB };

static void send_go(void) { MPI_Send(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD); }

static void await_go(void) {
    MPI_Recv(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void send_rounds(Mode mode, char* buffer, int bytes) {
    MPI_Request persistent, request;
    mode.persistent(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &persistent);
    for (int round = 0; round < 2 + mode.starts; ++round) {
        fill_payload(buffer, bytes, key_of(round, bytes, 0));
        await_go();
        if (round == 0) {
            mode.blocking(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD);
        } else if (round == 1) {
            mode.nonblocking(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        } else {
            MPI_Start(&persistent);
            MPI_Wait(&persistent, MPI_STATUS_IGNORE);
        }
    }
    MPI_Request_free(&persistent);
}

static void receive_rounds(Mode mode, char* buffer, int bytes) {
    MPI_Request request;
    MPI_Recv_init(buffer, bytes, MPI_BYTE, MPI_ANY_SOURCE, kData, MPI_COMM_WORLD, &request);
    for (int round = 0; round < 2 + mode.starts; ++round) {
        MPI_Status status;
        MPI_Start(&request);
        send_go();
        MPI_Wait(&request, &status);
        check_status(&status, partner(), kData, bytes);
        check_payload(buffer, bytes, key_of(round, bytes, 0));
    }
    MPI_Request_free(&request);
}

static void exercise(Mode mode) {
    char* buffer = allocate_buffer(kLargestProtocolSize);
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        if (leads_pair()) {
            send_rounds(mode, buffer, kProtocolSizes[i]);
        } else {
            receive_rounds(mode, buffer, kProtocolSizes[i]);
        }
    }
    free_buffer(buffer);
}

static void attach_buffer(void) { MPI_Buffer_attach(allocate(kAttachedBytes), kAttachedBytes); }

static void detach_buffer(void) {
    void* attached = NULL;
    int bytes = 0;
    MPI_Buffer_detach(&attached, &bytes);
    free(attached);
}

static void standard(void) { exercise((Mode){MPI_Send, MPI_Isend, MPI_Send_init, 3}); }
static void synchronous(void) { exercise((Mode){MPI_Ssend, MPI_Issend, MPI_Ssend_init, 3}); }
static void ready(void) { exercise((Mode){MPI_Rsend, MPI_Irsend, MPI_Rsend_init, 3}); }

// Open MPI's ob1 sends wrong data, over TCP too, when a large buffered request is started again.
static void buffered(void) {
    attach_buffer();
    exercise((Mode){MPI_Bsend, MPI_Ibsend, MPI_Bsend_init, 1});
    detach_buffer();
}

static void buffered_returns_unmatched(void) {
    if (!leads_pair()) {
        await_go();
        for (int i = 0; i < kProtocolSizeCount; ++i) {
            receive_payload(kProtocolSizes[i], key_of(i, 0, 0), partner(), kData, MPI_COMM_WORLD);
        }
        return;
    }
    char* buffer = allocate_buffer(kLargestProtocolSize);
    attach_buffer();
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        fill_payload(buffer, kProtocolSizes[i], key_of(i, 0, 0));
        MPI_Bsend(buffer, kProtocolSizes[i], MPI_BYTE, partner(), kData, MPI_COMM_WORLD);
    }
    poison(buffer, kLargestProtocolSize);
    send_go();
    detach_buffer();
    free_buffer(buffer);
}

// The receiver has seen the message, and has answered, but has not matched it.
static void synchronous_waits_for_match(void) {
    char* buffer = allocate_buffer(kLargestProtocolSize);
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        const int bytes = kProtocolSizes[i];
        if (!leads_pair()) {
            MPI_Probe(partner(), kData, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            send_go();
            await_go();
            receive_payload(bytes, key_of(i, 0, 0), partner(), kData, MPI_COMM_WORLD);
            continue;
        }
        MPI_Request request;
        int done = 0;
        fill_payload(buffer, bytes, key_of(i, 0, 0));
        MPI_Issend(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &request);
        await_go();
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        CHECK(!done, "a synchronous send of %d bytes completed unmatched", bytes);
        send_go();
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    free_buffer(buffer);
}

static void replace(void) {
    char* buffer = allocate_buffer(kLargestProtocolSize);
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        fill_payload(buffer, kProtocolSizes[i], key_of(job.rank, i, 0));
        MPI_Sendrecv_replace(buffer, kProtocolSizes[i], MPI_BYTE, rank_after(1), kData,
                             rank_after(-1), kData, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check_payload(buffer, kProtocolSizes[i], key_of(rank_after(-1), i, 0));
    }
    free_buffer(buffer);
}

static void freed_request(void) {
    char* buffer = allocate_buffer(kLargestProtocolSize);
    fill_payload(buffer, kLargestProtocolSize, key_of(job.rank, 0, 0));
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        MPI_Request request;
        MPI_Isend(buffer, kProtocolSizes[i], MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &request);
        MPI_Request_free(&request);
    }
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        receive_payload(kProtocolSizes[i], key_of(partner(), 0, 0), partner(), kData,
                        MPI_COMM_WORLD);
    }
    exchange_payloads(1, 0, partner(), MPI_COMM_WORLD);
    free_buffer(buffer);
}

const Test kModeTests[] = {
    {"modes.standard", standard, kPairs},
    {"modes.synchronous", synchronous, kPairs},
    {"modes.ready", ready, kPairs},
    {"modes.buffered", buffered, kPairs},
    {"modes.buffered_returns_unmatched", buffered_returns_unmatched, kPairs},
    {"modes.synchronous_waits_for_match", synchronous_waits_for_match, kPairs},
    {"modes.replace", replace, 0},
    {"modes.freed_request", freed_request, kPairs},
    {0},
};
