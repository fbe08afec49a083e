// The four send modes, each blocking, nonblocking and persistent.
#include <stdlib.h>
#include <string.h>

#include "tests/mpi/tests.h"

typedef int BlockingSend(const void*, int, MPI_Datatype, int, int, MPI_Comm);
typedef int RequestSend(const void*, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request*);

typedef struct {
    BlockingSend* blocking;
    RequestSend* nonblocking;
    RequestSend* persistent;
} Mode;

enum { kData = 1, kGo = 2, kRounds = 5, kAttachedBytes = 8 * kMiB };

static void send_go(void) { MPI_Send(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD); }

static void await_go(void) {
    MPI_Recv(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void send_rounds(Mode mode, char* buffer, int bytes) {
    MPI_Request persistent, request;
    mode.persistent(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &persistent);
    for (int round = 0; round < kRounds; ++round) {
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

static void receive_rounds(char* buffer, int bytes) {
    MPI_Request request;
    MPI_Recv_init(buffer, bytes, MPI_BYTE, MPI_ANY_SOURCE, kData, MPI_COMM_WORLD, &request);
    for (int round = 0; round < kRounds; ++round) {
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
            receive_rounds(buffer, kProtocolSizes[i]);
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

static void standard(void) { exercise((Mode){MPI_Send, MPI_Isend, MPI_Send_init}); }
static void synchronous(void) { exercise((Mode){MPI_Ssend, MPI_Issend, MPI_Ssend_init}); }
static void ready(void) { exercise((Mode){MPI_Rsend, MPI_Irsend, MPI_Rsend_init}); }

static void buffered(void) {
    attach_buffer();
    exercise((Mode){MPI_Bsend, MPI_Ibsend, MPI_Bsend_init});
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

// MPI calls it an error, but pml/ob1 needs no buffer for messages of an eager size. They go first
// with none attached, and then with one that is too small. Odd ones have gaps.
static void buffered_without_room(void) {
    enum { kCount = 3000, kNumbers = 24 };
    static char too_small[MPI_BSEND_OVERHEAD / 2];
    int numbers[2 * kNumbers];
    MPI_Datatype spaced;
    MPI_Type_vector(kNumbers, 1, 2, MPI_INT, &spaced);
    MPI_Type_commit(&spaced);
    // It does need the buffer once a shared-memory BTL has run out of fragments.
    const char* pml = getenv("OMPI_MCA_pml");
    const bool paced = pml != NULL && strcmp(pml, "ob1") == 0;
    for (int i = 0; i < kCount; ++i) {
        if (paced && i % 50 == 0) leads_pair() ? await_go() : send_go();
        const int stride = 1 + i % 2, count = i % 2 ? 1 : kNumbers;
        const MPI_Datatype type = i % 2 ? spaced : MPI_INT;
        MPI_Request request = MPI_REQUEST_NULL;
        if (!leads_pair()) {
            MPI_Recv(numbers, kNumbers, MPI_INT, partner(), kData, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
            for (int at = 0; at < kNumbers; ++at)
                CHECK(numbers[at] == i + at * stride, "message %d has %d", i, numbers[at]);
            continue;
        }
        if (i == kCount / 2) MPI_Buffer_attach(too_small, sizeof too_small);
        for (int at = 0; at < 2 * kNumbers; ++at) numbers[at] = i + at;
        if (i % 3 == 0) {
            MPI_Bsend(numbers, count, type, partner(), kData, MPI_COMM_WORLD);
        } else if (i % 3 == 1) {
            MPI_Ibsend(numbers, count, type, partner(), kData, MPI_COMM_WORLD, &request);
        } else {
            MPI_Bsend_init(numbers, count, type, partner(), kData, MPI_COMM_WORLD, &request);
            MPI_Start(&request);
        }
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
    }
    void* attached = NULL;
    int bytes = 0;
    if (leads_pair()) MPI_Buffer_detach(&attached, &bytes);
    MPI_Type_free(&spaced);
}

// For the MTL. After this error, pml/ob1 delivers nothing more to that peer.
static void buffered_too_large(void) {
    char* buffer = allocate(kLargestProtocolSize);
    MPI_Request request;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    const int blocking =
        MPI_Bsend(buffer, kLargestProtocolSize, MPI_BYTE, partner(), 0, MPI_COMM_WORLD);
    const int nonblocking =
        MPI_Ibsend(buffer, kLargestProtocolSize, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, &request);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    CHECK(blocking == MPI_ERR_BUFFER && nonblocking == MPI_ERR_BUFFER, "the results were %d and %d",
          blocking, nonblocking);
    exchange_payloads(8, 0, partner(), MPI_COMM_WORLD);
    free(buffer);
}

enum { kStarts = 3 };

// The datatype and the communicator are freed first: the request keeps them.
static void start_buffered(int* numbers, int count, int stride, MPI_Comm comm) {
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, stride * (MPI_Aint)sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    MPI_Request request;
    attach_buffer();
    MPI_Bsend_init(numbers, count, spaced, partner(), kData, comm, &request);
    MPI_Type_free(&spaced);
    MPI_Comm_free(&comm);
    const MPI_Fint fortran_handle = MPI_Request_c2f(request);
    for (int start = 0; start < kStarts; ++start) {
        for (int i = 0; i < count * stride; ++i) numbers[i] = i + start;
        start == 1 ? MPI_Startall(1, &request) : MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    CHECK(MPI_Request_f2c(fortran_handle) == request, "the request has lost its Fortran handle");
    send_go();
    detach_buffer();
    MPI_Request_free(&request);
}

static void receive_starts(int* numbers, int count, int stride, MPI_Comm comm) {
    await_go();
    for (int start = 0; start < kStarts; ++start) {
        MPI_Status status;
        MPI_Recv(numbers, count, MPI_INT, partner(), kData, comm, &status);
        check_status(&status, partner(), kData, count * (int)sizeof(int));
        for (int i = 0; i < count; ++i) {
            CHECK(numbers[i] == i * stride + start, "start %d of %d numbers: element %d is %d",
                  start, count, i, numbers[i]);
        }
    }
    MPI_Comm_free(&comm);
}

// Each start sends the buffer as it is then, while the earlier messages are still unmatched.
static void buffered_restart(void) {
    static const int kCounts[] = {0, 2, 500, 5000, 100000};
    for (int i = 0; i < 2 * COUNT_OF(kCounts); ++i) {
        const int count = kCounts[i / 2], stride = 1 + i % 2;
        int* numbers = allocate(sizeof(int) * count * stride);
        MPI_Comm comm;
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        if (partner() == MPI_PROC_NULL) {
            MPI_Comm_free(&comm);
        } else {
            (leads_pair() ? start_buffered : receive_starts)(numbers, count, stride, comm);
        }
        free(numbers);
    }
}

// A receiver that is outside MPI fills every queue on the way to it, and then the PML may not have
// copied the data when MPI_Start returns.
static void buffered_restart_when_full(void) {
    enum { kCount = 1500, kBytes = 8000, kRoom = 16 * kMiB };
    if (!leads_pair()) {
        await_flag("stalled", job.rank);
        for (int i = 0; i < kCount; ++i) {
            receive_payload(kBytes, key_of(i, 0, 0), partner(), kData, MPI_COMM_WORLD);
        }
        return;
    }
    char* buffer = allocate(kBytes);
    MPI_Request request;
    MPI_Buffer_attach(allocate(kRoom), kRoom);
    MPI_Bsend_init(buffer, kBytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &request);
    bool stalled = false;
    for (int i = 0; i < kCount; ++i) {
        fill_payload(buffer, kBytes, key_of(i, 0, 0));
        MPI_Start(&request);
        const double patience = now() + 0.1;
        for (int done = 0; !done; MPI_Test(&request, &done, MPI_STATUS_IGNORE)) {
            if (stalled || (now() < patience && i != kCount - 1)) continue;
            raise_flag("stalled", partner());
            stalled = true;
        }
    }
    MPI_Request_free(&request);
    detach_buffer();
    free(buffer);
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

// Requests of every kind in one MPI_Startall, after a cancelled start of each receive.
static void persistent_together(void) {
    enum { kPairsOfRequests = 3 };
    MPI_Datatype spaced;
    MPI_Type_vector(2, 1, 2, MPI_INT, &spaced);
    MPI_Type_commit(&spaced);
    int out[3], in[kPairsOfRequests][3];
    MPI_Request requests[2 * kPairsOfRequests];
    MPI_Recv_init(in[0], 2, MPI_INT, partner(), kData, MPI_COMM_WORLD, &requests[0]);
    MPI_Recv_init(in[1], 1, spaced, partner(), kData, MPI_COMM_WORLD, &requests[1]);
    MPI_Recv_init(in[2], 2, MPI_INT, partner(), MPI_ANY_TAG, MPI_COMM_WORLD, &requests[2]);
    MPI_Send_init(out, 1, spaced, partner(), kData, MPI_COMM_WORLD, &requests[3]);
    MPI_Send_init(out, 2, MPI_INT, partner(), kData, MPI_COMM_WORLD, &requests[4]);
    MPI_Ssend_init(out + 1, 2, MPI_INT, partner(), kData, MPI_COMM_WORLD, &requests[5]);
    MPI_Status statuses[2 * kPairsOfRequests];
    int cancelled = 0;
    for (int i = 0; i < 2; ++i) {
        MPI_Start(&requests[i]);
        MPI_Cancel(&requests[i]);
        MPI_Wait(&requests[i], &statuses[i]);
        MPI_Test_cancelled(&statuses[i], &cancelled);
        CHECK(cancelled, "persistent receive %d was not cancelled", i);
    }
    send_go();
    await_go();
    for (int round = 0; round < 50; ++round) {
        for (int i = 0; i < 3; ++i) out[i] = 3 * round + i;
        MPI_Startall(2 * kPairsOfRequests, requests);
        MPI_Waitall(2 * kPairsOfRequests, requests, statuses);
        check_status(&statuses[0], partner(), kData, 2 * sizeof(int));
        MPI_Test_cancelled(&statuses[0], &cancelled);
        CHECK(!cancelled && in[0][0] == out[0] && in[0][1] == out[2] && in[1][0] == out[0] &&
                  in[1][2] == out[1] && in[2][0] == out[1] && in[2][1] == out[2],
              "wrong data in round %d", round);
    }
    for (int i = 0; i < 2 * kPairsOfRequests; ++i) MPI_Request_free(&requests[i]);
    MPI_Type_free(&spaced);
    // What was a persistent request may serve as an ordinary one next.
    MPI_Irecv(in[0], 2, MPI_INT, partner(), kData, MPI_COMM_WORLD, &requests[0]);
    MPI_Send(out, 2, MPI_INT, partner(), kData, MPI_COMM_WORLD);
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    CHECK(requests[0] == MPI_REQUEST_NULL, "an ordinary request outlived its wait");
}

// Blocking receives of small messages that are already there, some of them out of turn.
static void already_arrived(void) {
    static const int kSizes[] = {0, 3, 4, 7, 8, 12, 13, 64, 356, 357, 1024, 2276, 2277};
    char* buffer = allocate(kPage);
    MPI_Request passed_over = MPI_REQUEST_NULL;
    for (int round = 0; round < 8; ++round) {
        if (leads_pair()) await_go();
        if (!leads_pair()) {
            send_go();
            sleep_seconds(0.01);
        }
        for (int i = 0; i < 2 * COUNT_OF(kSizes); ++i) {
            const int tag = !leads_pair() && round % 4 == 3 ? i ^ 1 : i;
            const int bytes = kSizes[tag / 2];
            const uint64_t key = key_of(round, tag, 0);
            if (leads_pair() && round % 4 == 3 && i % 2 == 0) {
                // Its receive comes after the next one's, so it may not block.
                fill_payload(buffer, bytes, key);
                MPI_Isend(buffer, bytes, MPI_BYTE, partner(), tag, MPI_COMM_WORLD, &passed_over);
                continue;
            }
            if (leads_pair()) {
                send_payload(bytes, key, partner(), tag, MPI_COMM_WORLD);
                MPI_Wait(&passed_over, MPI_STATUS_IGNORE);
                continue;
            }
            MPI_Status status;
            poison(buffer, kPage);
            MPI_Recv(buffer, round % 4 == 2 ? bytes + 1 : bytes, MPI_BYTE, partner(), tag,
                     MPI_COMM_WORLD, &status);
            check_status(&status, partner(), tag, bytes);
            check_payload(buffer, bytes, key);
            check_poison(buffer + bytes, kPage - bytes);
        }
    }
    free(buffer);
}

const Test kModeTests[] = {
    {"modes.standard", standard, kPairs},
    {"modes.synchronous", synchronous, kPairs},
    {"modes.ready", ready, kPairs},
    {"modes.buffered", buffered, kPairs},
    {"modes.buffered_returns_unmatched", buffered_returns_unmatched, kPairs},
    {"modes.buffered_without_room", buffered_without_room, kPairs},
    {"modes.buffered_too_large", buffered_too_large, kPairs | kByName},
    {"modes.buffered_restart", buffered_restart, 0},
    {"modes.buffered_restart_when_full", buffered_restart_when_full, kPairs},
    {"modes.synchronous_waits_for_match", synchronous_waits_for_match, kPairs},
    {"modes.replace", replace, 0},
    {"modes.freed_request", freed_request, kPairs},
    {"modes.persistent_together", persistent_together, kPairs},
    {"modes.already_arrived", already_arrived, kPairs},
    {0},
};
