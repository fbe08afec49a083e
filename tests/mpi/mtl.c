// What the MTL promises and pml/ob1 does not.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/mpi/tests.h"

enum { kData = 1, kGo, kOther };

static long resident_kib(void) {
    FILE* status = fopen("/proc/self/status", "r");
    char line[256];
    long kib = -1;
    while (fgets(line, sizeof line, status)) sscanf(line, "RssAnon: %ld", &kib);
    fclose(status);
    return kib;
}

// AddressSanitizer keeps what has been freed.
static void check_growth(long before, long most_kib) {
#ifdef __SANITIZE_ADDRESS__
    most_kib += 512 * 1024;
#endif
    const long growth = resident_kib() - before;
    CHECK(growth < most_kib, "unexpected messages take %ld KiB", growth);
}

static void poll_a_little(int times) {
    for (int i = 0, found = 0; i < times; ++i)
        MPI_Iprobe(MPI_ANY_SOURCE, kOther, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

// Eager on every path.
enum { kAheadBytes = 4000 };

static void send_many(int count, int peer, MPI_Comm comm) {
    for (int i = 0; i < count; ++i) send_payload(kAheadBytes, key_of(i, 0, 0), peer, kData, comm);
}

static void receive_many(int count, int peer, MPI_Comm comm) {
    for (int i = 0; i < count; ++i)
        receive_payload(kAheadBytes, key_of(i, 0, 0), peer, kData, comm);
}

static void send_go(int peer) { MPI_Send(NULL, 0, MPI_BYTE, peer, kGo, MPI_COMM_WORLD); }

static void receive_go(int peer) {
    MPI_Recv(NULL, 0, MPI_BYTE, peer, kGo, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

// Run it with an unexpected_limit of a few MiB. The receiver polls between its receives, and so
// takes in all that it is sent. The second half of the sends do not wait.
static void slow_receiver(void) {
    enum { kCount = 8000, kPolls = 8, kMostKib = 20 * 1024 };
    if (leads_pair()) {
        char* data = allocate((size_t)kCount * kAheadBytes);
        MPI_Request* requests = allocate(kCount * sizeof(MPI_Request));
        for (int i = 0; i < kCount; ++i)
            fill_payload(data + (size_t)i * kAheadBytes, kAheadBytes, key_of(i, 0, 0));
        receive_go(partner());
        for (int i = 0; i < 2 * kCount; ++i) {
            MPI_Request* request = &requests[i % kCount];
            MPI_Isend(data + (size_t)(i % kCount) * kAheadBytes, kAheadBytes, MPI_BYTE, partner(),
                      kData, MPI_COMM_WORLD, request);
            if (i < kCount) MPI_Wait(request, MPI_STATUS_IGNORE);
        }
        MPI_Waitall(kCount, requests, MPI_STATUSES_IGNORE);
        free(requests);
        free(data);
        return;
    }
    const unsigned long long overdrafts = read_counter("budget_overdrafts");
    const long before = resident_kib();
    send_go(partner());
    for (int i = 0; i < 2 * kCount; ++i) {
        receive_payload(kAheadBytes, key_of(i % kCount, 0, 0), partner(), kData, MPI_COMM_WORLD);
        poll_a_little(kPolls);
        if (i % 8 == 0) sleep_seconds(1e-4);
        if (i % 500 == 0) check_growth(before, kMostKib);
    }
    CHECK(read_counter("budget_overdrafts") == overdrafts, "the budget gave way");
}

static void memory_returns(void) {
    enum { kCount = 12000, kMostKib = 16 * 1024 };
    if (leads_pair()) {
        send_many(kCount, partner(), MPI_COMM_WORLD);
        return send_go(partner());
    }
    const long before = resident_kib();
    receive_go(partner());
    receive_many(kCount, partner(), MPI_COMM_WORLD);
    poll_a_little(100);
    check_growth(before, kMostKib);
}

// Ways for rank 1 to wait for rank 0. Every rank calls each.

static MPI_Win fenced;

static void wait_in_receive(void) {
    if (job.rank == 0) send_go(1);
    if (job.rank == 1) receive_go(0);
}

static void wait_in_probe(void) {
    if (job.rank == 1) MPI_Probe(MPI_ANY_SOURCE, kGo, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    wait_in_receive();
}

static void wait_by_probing(void) {
    for (int found = job.rank != 1; !found;)
        MPI_Iprobe(0, kGo, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    wait_in_receive();
}

static void wait_for_third_rank(void) {
    if (job.rank == 1) receive_go(2);
    if (job.rank == 2) receive_go(0);
    if (job.rank == 0 || job.rank == 2) send_go(job.rank == 0 ? 2 : 1);
}

static void wait_in_barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void wait_by_testing_a_barrier(void) {
    MPI_Request request;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    for (int done = 0; !done;) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

static void wait_in_fence(void) { MPI_Win_fence(0, fenced); }

static void wait_in_synchronous_send(void) {
    if (job.rank == 0) receive_go(1);
    if (job.rank == 1) MPI_Ssend(NULL, 0, MPI_BYTE, 0, kGo, MPI_COMM_WORLD);
}

static void wait_among_other_traffic(void) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (job.rank == 0) send_go(1);
    if (job.rank == 1) MPI_Irecv(NULL, 0, MPI_BYTE, 0, kGo, MPI_COMM_WORLD, &request);
    for (int done = job.rank != 1 && job.rank != 2; !done;) {
        if (job.rank == 1) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        int other_is_done = 0;
        MPI_Sendrecv(&done, 1, MPI_INT, 3 - job.rank, kOther, &other_is_done, 1, MPI_INT,
                     MPI_ANY_SOURCE, kOther, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        done |= other_is_done;
    }
}

// The tests from here on need an unexpected_limit well below this many messages.
enum { kAheadCount = 300 };

static void ahead_of_every_wait(void) {
    static void (*const kWaits[])(void) = {wait_in_receive,         wait_in_probe,
                                           wait_by_probing,         wait_for_third_rank,
                                           wait_in_barrier,         wait_by_testing_a_barrier,
                                           wait_in_fence,           wait_in_synchronous_send,
                                           wait_among_other_traffic};
    CHECK(job.size >= 3, "it needs three ranks");
    void* base = NULL;
    MPI_Win_allocate(8, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &fenced);
    for (int way = 0; way < COUNT_OF(kWaits); ++way) {
        if (job.rank == 0) send_many(kAheadCount, 1, MPI_COMM_WORLD);
        kWaits[way]();
        if (job.rank == 1) receive_many(kAheadCount, 0, MPI_COMM_WORLD);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Win_free(&fenced);
}

// Each rank waits in a send of its own: to the next rank, and then to itself.
static void send_ahead(void) {
    for (int distance = 1; distance >= 0; --distance) {
        send_many(kAheadCount, rank_after(distance), MPI_COMM_WORLD);
        receive_many(kAheadCount, rank_after(-distance), MPI_COMM_WORLD);
    }
}

static size_t read_size_parameter(const char* name) {
    int index = 0, count = 0;
    MPI_T_cvar_handle handle;
    size_t size = 0;
    CHECK(MPI_T_cvar_get_index(name, &index) == MPI_SUCCESS, "there is no %s", name);
    MPI_T_cvar_handle_alloc(index, NULL, &handle, &count);
    MPI_T_cvar_read(handle, &size);
    MPI_T_cvar_handle_free(&handle);
    return size;
}

// The largest sends that end without their receives under pml/ob1, which keeps part of a BTL's
// eager limit for the largest of its headers.
static void eager_as_ob1(void) {
    enum { kOb1Headers = OMPI_MAJOR_VERSION < 5 ? 56 : 88 };
    for (int to_self = 0; to_self < 2; ++to_self) {
        const char* limit = to_self ? "btl_self_eager_limit" : "btl_openib_eager_limit";
        const int bytes = (int)read_size_parameter(limit) - kOb1Headers;
        const int peer = to_self ? job.rank : partner();
        send_payload(bytes, key_of(to_self, 0, 0), peer, kData, MPI_COMM_WORLD);
        receive_payload(bytes, key_of(to_self, 0, 0), peer, kData, MPI_COMM_WORLD);
    }
}

static atomic_int all_sent;

static void* chatter(void* unused) {
    for (int done = 0; !done;) {
        int said = all_sent;
        MPI_Sendrecv(&said, 1, MPI_INT, partner(), kOther, &done, 1, MPI_INT, partner(), kOther,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        done = done && said;
    }
    return unused;
}

// The receiver keeps receiving from the blocked sender, in another thread.
static void ahead_among_threads(void) {
    pthread_t thread;
    all_sent = false;
    CHECK(pthread_create(&thread, NULL, chatter, NULL) == 0, "no thread");
    send_many(kAheadCount, partner(), MPI_COMM_WORLD);
    all_sent = true;
    pthread_join(thread, NULL);
    receive_many(kAheadCount, partner(), MPI_COMM_WORLD);
}

// Nothing is received: rank 1 waits in MPI_Comm_disconnect, and then in MPI_Finalize.
static void ahead_of_the_end(void) {
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    if (job.rank == 0) send_many(kAheadCount, 1, comm);
    MPI_Comm_disconnect(&comm);
    if (job.rank == 0) send_many(kAheadCount, 1, MPI_COMM_WORLD);
}

// No receive is posted for the first two sends. The third is the same request again, and its
// cancelling races with the match.
static void cancel_sends(char* buffer, int bytes, int round) {
    MPI_Request request;
    fill_payload(buffer, bytes, key_of(round, 0, 0));
    if (bytes == kLargestProtocolSize) {
        MPI_Isend(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &request);
        CHECK(cancel_and_wait(&request), "a standard send of %d bytes was not cancelled", bytes);
    }
    MPI_Ssend_init(buffer, bytes, MPI_BYTE, partner(), kData, MPI_COMM_WORLD, &request);
    MPI_Start(&request);
    CHECK(cancel_and_wait(&request), "a synchronous send of %d bytes was not cancelled", bytes);
    MPI_Send(NULL, 0, MPI_BYTE, partner(), kGo, MPI_COMM_WORLD);
    fill_payload(buffer, bytes, key_of(round, 1, 0));
    MPI_Start(&request);
    if (cancel_and_wait(&request))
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

static void await_outside_mpi(const atomic_int* stage, int wanted) {
    for (int waits = 0; *stage != wanted; ++waits) {
        CHECK(waits < 20000, "stage %d never came", wanted);
        sleep_seconds(1e-3);
    }
}

// Rank 1 asks for more fragments than rank 0's shared memory has, and leaves MPI. It comes back
// only once rank 0 has sent to rank 2.
static void neighbour_holds_fragments(void) {
    enum { kCount = 200, kBlocks = 30, kBlock = 1000, kBytes = kBlocks * kBlock };
    CHECK(job.size >= 3, "it needs three ranks");
    MPI_Win window;
    atomic_int* stage = NULL;
    MPI_Aint size = 0;
    int unit = 0;
    MPI_Win_allocate_shared(sizeof *stage, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &stage, &window);
    *stage = 0;
    MPI_Win_shared_query(window, 0, &size, &unit, &stage);
    MPI_Datatype strided;
    MPI_Type_vector(kBlocks, kBlock, 2 * kBlock, MPI_BYTE, &strided);
    MPI_Type_commit(&strided);
    char* data = allocate((size_t)kCount * kBytes);
    MPI_Request requests[kCount];
    if (job.rank == 0) {
        char* packed = data + 2 * kBytes;
        fill_payload(packed, kBytes, key_of(0, 0, 0));
        MPI_Unpack(packed, kBytes, &(int){0}, data, 1, strided, MPI_COMM_WORLD);
        for (int i = 0; i < kCount; ++i)
            MPI_Isend(data, 1, strided, 1, kData, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (job.rank == 0) {
        await_outside_mpi(stage, 1);
        receive_go(1);
        MPI_Send(data, 1, strided, 2, kData, MPI_COMM_WORLD);
        *stage = 2;
    } else if (job.rank == 1) {
        for (int i = 0; i < kCount; ++i) {
            MPI_Irecv(data + (size_t)i * kBytes, kBytes, MPI_BYTE, 0, kData, MPI_COMM_WORLD,
                      &requests[i]);
        }
        send_go(0);
        *stage = 1;
        await_outside_mpi(stage, 2);
    } else if (job.rank == 2) {
        receive_payload(kBytes, key_of(0, 0, 0), 0, kData, MPI_COMM_WORLD);
    }
    if (job.rank < 2) MPI_Waitall(kCount, requests, MPI_STATUSES_IGNORE);
    free(data);
    MPI_Type_free(&strided);
    MPI_Win_free(&window);
}

const Test kMtlTests[] = {
    {"mtl.neighbour_holds_fragments", neighbour_holds_fragments, kByName},
    {"mtl.slow_receiver", slow_receiver, kPairs | kByName},
    {"mtl.memory_returns", memory_returns, kPairs | kByName},
    {"mtl.ahead_of_every_wait", ahead_of_every_wait, kByName},
    {"mtl.eager_as_ob1", eager_as_ob1, kPairs | kByName},
    {"mtl.ahead_among_threads", ahead_among_threads, kPairs | kThreads | kByName},
    {"mtl.ahead_of_the_end", ahead_of_the_end, kByName | kEndsJob},
    {"mtl.cancelled_sends", cancelled_sends, kPairs | kByName},
    {"mtl.freed_context", freed_context, kByName},
    {"mtl.send_ahead", send_ahead, kByName},
    {"mtl.freed_at_finalize", freed_at_finalize, kPairs | kByName | kEndsJob},
    {0},
};
