// The MTL's rendezvous while the receiver, or both ranks, are outside MPI.
#include <stdlib.h>
#include <string.h>

#include "tests/mpi/tests.h"

enum { kLarge = 5 * kMiB + 3, kRoomy = 400 * kKiB };

static void outside_until_flag(const char* name) {
    leads_pair() ? raise_flag(name, partner()) : await_flag(name, job.rank);
}

// The send cannot end unless the receiver's rendezvous does, and the receiver stays away until
// then.
static void send_to_absent(bool posted_first, int round) {
    char* buffer = allocate_buffer(kLarge);
    const uint64_t key = key_of(posted_first, round, 0);
    MPI_Request request;
    if (leads_pair()) {
        fill_payload(buffer, kLarge, key);
        if (posted_first) await_flag("posted", job.rank);
        if (posted_first && round % 4 >= 2) {
            MPI_Send(buffer, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD);
        } else {
            MPI_Isend(buffer, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, &request);
            if (!posted_first) outside_until_flag("announced");
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        outside_until_flag("sent");
    } else {
        if (!posted_first) outside_until_flag("announced");
        MPI_Irecv(buffer, kLarge, MPI_BYTE, round % 2 ? MPI_ANY_SOURCE : partner(), 0,
                  MPI_COMM_WORLD, &request);
        if (posted_first) raise_flag("posted", partner());
        outside_until_flag("sent");
        check_payload(buffer, kLarge, key);  // earlier than MPI allows
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    free_buffer(buffer);
}

static void receiver_absent(void) {
    for (int round = 0; round < by_effort(4, 20, 100); ++round) {
        send_to_absent(true, round);
        send_to_absent(false, round);
        exchange_payloads(8, round, partner(), MPI_COMM_WORLD);
    }
}

static void both_absent(void) {
    char* buffer = allocate(kLarge);
    MPI_Request request;
    memset(buffer, leads_pair(), kLarge);
    if (leads_pair()) {
        await_flag("posted", job.rank);
        MPI_Isend(buffer, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, &request);
        await_flag("arrived", job.rank);
    } else {
        MPI_Irecv(buffer, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, &request);
        raise_flag("posted", partner());
        for (const double deadline = now() + 30; memchr(buffer, 0, kLarge); sleep_seconds(0.002))
            CHECK(now() < deadline, "the message did not arrive outside MPI");
        raise_flag("arrived", partner());
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free(buffer);
}

typedef struct {
    int bytes, tag;
    bool strided, synchronous, any_tag, any_source;
    double pause;
} Planned;

static Planned plan(int round, int index) {
    const int sizes[] = {0, 8, 300, 9000, 60000, 300000, kRoomy};
    const uint64_t bits = key_of(round, index, 1);
    return (Planned){sizes[bits % COUNT_OF(sizes)],
                     bits >> 8 & 1,
                     (bits >> 10 & 7) == 0,
                     (bits >> 14 & 3) == 0,
                     bits >> 18 & 1,
                     bits >> 19 & 1,
                     (bits >> 20 & 7) == 0 ? 0.001 : 0};
}

// Every buffer could take any of the messages, and the application comes and goes while the
// background thread matches them. Each must still land where MPI's order puts it.
static void order(void) {
    enum { kCount = 12 };
    MPI_Datatype halves;
    MPI_Type_vector(2, kRoomy / 2, kRoomy / 2 + 8, MPI_BYTE, &halves);
    MPI_Type_commit(&halves);
    char* buffers[kCount];
    for (int i = 0; i < kCount; ++i) buffers[i] = allocate(kRoomy + 8);
    for (int round = 0; round < by_effort(30, 150, 2000); ++round) {
        MPI_Request requests[kCount];
        MPI_Status statuses[kCount];
        for (int i = 0; i < kCount; ++i) {
            const Planned it = plan(round, i);
            if (leads_pair()) {
                fill_payload(buffers[i], it.bytes, key_of(round, i, 0));
                (it.synchronous ? MPI_Issend : MPI_Isend)(buffers[i], it.bytes, MPI_BYTE, partner(),
                                                          it.tag, MPI_COMM_WORLD, &requests[i]);
            } else {
                MPI_Irecv(buffers[i], it.strided ? 1 : kRoomy, it.strided ? halves : MPI_BYTE,
                          it.any_source ? MPI_ANY_SOURCE : partner(),
                          it.any_tag ? MPI_ANY_TAG : it.tag, MPI_COMM_WORLD, &requests[i]);
            }
            const Planned own = plan(round, i + kCount * (1 + job.rank));
            int found = 0;
            if (own.pause != 0) sleep_seconds(own.pause);
            if (own.synchronous)
                MPI_Iprobe(partner(), 2, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        }
        if (round % 2 && !leads_pair()) sleep_seconds(0.002);
        MPI_Waitall(kCount, requests, statuses);
        for (int i = 0; i < kCount && !leads_pair(); ++i) {
            const Planned it = plan(round, i);
            if (it.strided)
                memmove(buffers[i] + kRoomy / 2, buffers[i] + kRoomy / 2 + 8, kRoomy / 2);
            check_status(&statuses[i], partner(), it.tag, it.bytes);
            check_payload(buffers[i], it.bytes, key_of(round, i, 0));
        }
    }
    for (int i = 0; i < kCount; ++i) free(buffers[i]);
    MPI_Type_free(&halves);
}

// Small messages, taken or not, lie ahead of the announcement.
static void behind_others(void) {
    enum { kSmall = 600 };
    char* buffer = allocate(kLarge);
    MPI_Request requests[2];
    int first = -1;
    if (leads_pair()) {
        await_flag("posted", job.rank);
        for (int i = 0; i < kSmall; ++i) MPI_Send(&i, 1, MPI_INT, partner(), 1, MPI_COMM_WORLD);
        send_payload(kLarge, key_of(0, 0, 0), partner(), 2, MPI_COMM_WORLD);
        outside_until_flag("sent");
    } else {
        MPI_Irecv(&first, 1, MPI_INT, partner(), 1, MPI_COMM_WORLD, &requests[0]);
        MPI_Irecv(buffer, kLarge, MPI_BYTE, partner(), 2, MPI_COMM_WORLD, &requests[1]);
        raise_flag("posted", partner());
        outside_until_flag("sent");
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        check_payload(buffer, kLarge, key_of(0, 0, 0));
        for (int i = 0; i < kSmall; ++i) {
            if (i != 0)
                MPI_Recv(&first, 1, MPI_INT, partner(), 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            CHECK(first == i, "got message %d for %d", first, i);
        }
    }
    free(buffer);
}

const Test kBackgroundTests[] = {
    {"background.receiver_absent", receiver_absent, kPairs | kByName},
    {"background.both_absent", both_absent, kPairs | kByName},
    {"background.behind_others", behind_others, kPairs | kByName},
    {"background.order", order, kPairs},
    {0},
};
