// MPI's matching rules: order, wildcards, tags, communicators, probes, cancelling, truncation.
#include <stdlib.h>

#include "tests/mpi/tests.h"

enum { kMessages = 48, kTags = 3, kRoom = 70000 };

static int random_size(int sender, int index) {
    static const int kSizes[] = {0, 8, 8, 100, 100, 2000, 13000, kRoom};
    return kSizes[key_of(sender, index, 1) % COUNT_OF(kSizes)];
}

static char* start_send(int bytes, uint64_t key, int peer, int tag, MPI_Comm comm,
                        MPI_Request* request) {
    char* buffer = allocate(bytes);
    fill_payload(buffer, bytes, key);
    MPI_Isend(buffer, bytes, MPI_BYTE, peer, tag, comm, request);
    return buffer;
}

static void finish_sends(int count, MPI_Request* requests, char** buffers) {
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < count; ++i) free(buffers[i]);
}

static int random_tag(int round, int message) { return (int)(key_of(round, message, 2) % kTags); }

// Picks the next receive's tag, and returns the message that MPI's order gives it.
static int plan_receive(int round, int receive, bool taken[kMessages], int* tag) {
    int wanted = (int)(key_of(round, receive, 3) % kMessages);
    while (taken[wanted]) wanted = (wanted + 1) % kMessages;
    *tag = key_of(round, receive, 4) % 3 == 0 ? MPI_ANY_TAG : random_tag(round, wanted);
    int match = 0;
    while (taken[match] || (*tag != MPI_ANY_TAG && *tag != random_tag(round, match))) ++match;
    taken[match] = true;
    return match;
}

// Some receives are posted before the messages are sent and the rest after they have arrived.
static void receive_with_wildcards(int round, MPI_Comm comm) {
    bool taken[kMessages] = {false};
    int matches[kMessages];
    MPI_Request requests[kMessages];
    MPI_Status statuses[kMessages];
    char* buffers = allocate((size_t)kMessages * kRoom);
    const int early = (int)(key_of(round, 0, 5) % kMessages);
    for (int i = 0; i < kMessages; ++i) {
        if (i == early) {
            exchange_payloads(1, 0, partner(), MPI_COMM_WORLD);
            exchange_payloads(1, 1, partner(), MPI_COMM_WORLD);
        }
        int tag = 0;
        matches[i] = plan_receive(round, i, taken, &tag);
        const int source = key_of(round, i, 6) % 2 == 0 ? MPI_ANY_SOURCE : partner();
        MPI_Irecv(buffers + (size_t)i * kRoom, kRoom, MPI_BYTE, source, tag, comm, &requests[i]);
    }
    MPI_Waitall(kMessages, requests, statuses);
    for (int i = 0; i < kMessages; ++i) {
        const int bytes = random_size(round, matches[i]);
        check_status(&statuses[i], partner(), random_tag(round, matches[i]), bytes);
        check_payload(buffers + (size_t)i * kRoom, bytes, key_of(round, matches[i], 0));
    }
    free(buffers);
}

static void wildcards(void) {
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    for (int round = 0; partner() != MPI_PROC_NULL && round < by_effort(4, 30, 300); ++round) {
        if (leads_pair() == (round % 2 == 0)) {
            receive_with_wildcards(round, comm);
            continue;
        }
        MPI_Request requests[kMessages];
        char* buffers[kMessages];
        exchange_payloads(1, 0, partner(), MPI_COMM_WORLD);
        for (int i = 0; i < kMessages; ++i) {
            buffers[i] = start_send(random_size(round, i), key_of(round, i, 0), partner(),
                                    random_tag(round, i), comm, &requests[i]);
        }
        exchange_payloads(1, 1, partner(), MPI_COMM_WORLD);
        finish_sends(kMessages, requests, buffers);
    }
    MPI_Comm_free(&comm);
}

static void order_from_any_source(void) {
    const int each = by_effort(40, 300, 3000);
    if (job.rank != 0) {
        for (int i = 0; i < each; ++i) {
            send_payload(random_size(job.rank, i), key_of(job.rank, i, 0), 0, i, MPI_COMM_WORLD);
        }
        return;
    }
    int* next = calloc(job.size, sizeof *next);
    char* buffer = allocate(kRoom);
    for (int received = 0; received < each * (job.size - 1); ++received) {
        MPI_Status status;
        MPI_Recv(buffer, kRoom, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        const int source = status.MPI_SOURCE;
        const int i = next[source]++;
        check_status(&status, source, i, random_size(source, i));
        check_payload(buffer, random_size(source, i), key_of(source, i, 0));
    }
    free(buffer);
    free(next);
}

static void deep_queues(void) {
    const int depth = by_effort(500, 4096, 40960);
    uint64_t* words = allocate(depth * sizeof *words);
    MPI_Request* requests = allocate(depth * sizeof(MPI_Request));
    for (int posted = 0; posted < 2; ++posted) {
        for (int i = 0; i < depth; ++i) {
            const int tag = posted ? depth - i : i + 1;
            words[i] = posted ? 0 : key_of(job.rank, tag, 0);
            if (posted) {
                MPI_Irecv(&words[i], 8, MPI_BYTE, partner(), tag, MPI_COMM_WORLD, &requests[i]);
            } else {
                MPI_Isend(&words[i], 8, MPI_BYTE, partner(), tag, MPI_COMM_WORLD, &requests[i]);
            }
        }
        exchange_payloads(1, posted, partner(), MPI_COMM_WORLD);
        for (int i = 0; i < depth; ++i) {
            const int tag = posted ? i + 1 : depth - i;
            uint64_t word = key_of(job.rank, tag, 0);
            if (posted) {
                MPI_Send(&word, 8, MPI_BYTE, partner(), tag, MPI_COMM_WORLD);
            } else {
                MPI_Recv(&word, 8, MPI_BYTE, partner(), tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
                CHECK(word == key_of(partner(), tag, 0), "tag %d got another's message", tag);
            }
        }
        MPI_Waitall(depth, requests, MPI_STATUSES_IGNORE);
    }
    for (int i = 0; i < depth; ++i) {
        CHECK(words[i] == key_of(partner(), depth - i, 0), "tag %d is wrong", depth - i);
    }
    free(requests);
    free(words);
}

static void tag_range(void) {
    int* largest = NULL;
    int found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &largest, &found);
    CHECK(found && *largest >= 1 << 30, "MPI_TAG_UB is below 2^30");
    const int tags[] = {0, 1 << 8, 1 << 15, 1 << 16, 1 << 24, 1 << 29, *largest - 1, *largest};
    MPI_Request requests[COUNT_OF(tags)];
    char* buffers[COUNT_OF(tags)];
    for (int i = 0; i < COUNT_OF(tags); ++i) {
        buffers[i] = start_send(random_size(0, i), key_of(i, 0, 0), partner(), tags[i],
                                MPI_COMM_WORLD, &requests[i]);
    }
    for (int i = COUNT_OF(tags) - 1; i >= 0; --i) {
        receive_payload(random_size(0, i), key_of(i, 0, 0), partner(), tags[i], MPI_COMM_WORLD);
    }
    finish_sends(COUNT_OF(tags), requests, buffers);
}

// Ranks are reversed, so that a transport which confuses them with world ranks goes wrong.
static void communicators(void) {
    enum { kComms = 6 };
    for (int round = 0; round < by_effort(1, 3, 50); ++round) {
        MPI_Comm comms[kComms];
        MPI_Request requests[kComms];
        char* buffers[kComms];
        for (int i = 0; i < kComms; ++i) {
            MPI_Comm_split(MPI_COMM_WORLD, 0, -job.rank, &comms[i]);
            buffers[i] = start_send(random_size(round, i), key_of(job.rank, round, i),
                                    job.size - 1 - rank_after(1), 0, comms[i], &requests[i]);
        }
        for (int i = kComms - 1; i >= 0; --i) {
            receive_payload(random_size(round, i), key_of(rank_after(-1), round, i),
                            job.size - 1 - rank_after(-1), 0, comms[i]);
            MPI_Comm_free(&comms[i]);
        }
        finish_sends(kComms, requests, buffers);
    }
}

static void wildcard_ignores_collectives(void) {
    MPI_Request request;
    MPI_Status status;
    int word = -1;
    int done = 0;
    int ranks = 1;
    MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK(!done && ranks == job.size, "a wildcard took a collective's message");
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Send(&job.rank, 1, MPI_INT, rank_after(1), 7, MPI_COMM_WORLD);
    MPI_Wait(&request, &status);
    check_status(&status, rank_after(-1), 7, sizeof word);
    CHECK(word == rank_after(-1), "got %d", word);
}

// Runs `receive` against one pending message of each protocol, whose tag is its index.
static void against_pending_sends(void (*receive)(void)) {
    MPI_Request requests[kProtocolSizeCount];
    char* buffers[kProtocolSizeCount];
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        buffers[i] = start_send(kProtocolSizes[i], key_of(i, 0, 0), partner(), i, MPI_COMM_WORLD,
                                &requests[i]);
    }
    receive();
    finish_sends(kProtocolSizeCount, requests, buffers);
}

static void receive_probed(void) {
    int found = 0;
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        MPI_Status status;
        do {
            MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, &status);
        } while (!found);
        check_status(&status, partner(), i, kProtocolSizes[i]);
        MPI_Probe(partner(), i, MPI_COMM_WORLD, &status);
        check_status(&status, partner(), i, kProtocolSizes[i]);
        receive_payload(kProtocolSizes[i], key_of(i, 0, 0), partner(), i, MPI_COMM_WORLD);
    }
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    CHECK(!found, "a probe found a message that had been received");
}

static void receive_matched(void) {
    MPI_Message messages[kProtocolSizeCount];
    MPI_Status status;
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        int found = i % 2;
        if (found) MPI_Mprobe(partner(), MPI_ANY_TAG, MPI_COMM_WORLD, &messages[i], &status);
        while (!found)
            MPI_Improbe(MPI_ANY_SOURCE, i, MPI_COMM_WORLD, &found, &messages[i], &status);
        check_status(&status, partner(), i, kProtocolSizes[i]);
        MPI_Iprobe(partner(), i, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        CHECK(!found, "a matched message is still visible");
    }
    char* buffer = allocate(kLargestProtocolSize);
    for (int i = kProtocolSizeCount - 1; i >= 0; --i) {
        if (i % 4 < 2) {
            MPI_Mrecv(buffer, kLargestProtocolSize, MPI_BYTE, &messages[i], &status);
        } else {
            MPI_Request request;
            MPI_Imrecv(buffer, kLargestProtocolSize, MPI_BYTE, &messages[i], &request);
            MPI_Wait(&request, &status);
        }
        CHECK(messages[i] == MPI_MESSAGE_NULL, "a received message's handle is not null");
        check_status(&status, partner(), i, kProtocolSizes[i]);
        check_payload(buffer, kProtocolSizes[i], key_of(i, 0, 0));
    }
    free(buffer);
}

static void probe(void) { against_pending_sends(receive_probed); }
static void matched_probe(void) { against_pending_sends(receive_matched); }

static void cancel(void) {
    char* buffer = allocate(kLargestProtocolSize);
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        const int bytes = kProtocolSizes[i];
        MPI_Request request, send;
        MPI_Irecv(buffer, bytes, MPI_BYTE, i % 2 ? MPI_ANY_SOURCE : partner(), 1, MPI_COMM_WORLD,
                  &request);
        CHECK(cancel_and_wait(&request), "an unmatched receive was not cancelled");
        exchange_payloads(1, i, partner(), MPI_COMM_WORLD);

        // Whether or not cancelling wins the race with matching, the message arrives once.
        char* out = start_send(bytes, key_of(i, 0, 0), partner(), 1, MPI_COMM_WORLD, &send);
        MPI_Probe(partner(), 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(buffer, bytes, MPI_BYTE, partner(), 1, MPI_COMM_WORLD, &request);
        if (cancel_and_wait(&request)) {
            MPI_Recv(buffer, bytes, MPI_BYTE, partner(), 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        check_payload(buffer, bytes, key_of(i, 0, 0));
        finish_sends(1, &send, &out);
    }
    free(buffer);
}

static void receive_truncated(int bytes, int room, bool unexpected, MPI_Comm comm) {
    char* buffer = allocate(bytes);
    poison(buffer, bytes);
    MPI_Request request;
    if (!unexpected) MPI_Irecv(buffer, room, MPI_BYTE, partner(), 1, comm, &request);
    exchange_payloads(1, 0, partner(), comm);
    if (unexpected) {
        MPI_Probe(partner(), 1, comm, MPI_STATUS_IGNORE);
        MPI_Irecv(buffer, room, MPI_BYTE, partner(), 1, comm, &request);
    }
    int kind = MPI_SUCCESS;
    MPI_Error_class(MPI_Wait(&request, MPI_STATUS_IGNORE), &kind);
    CHECK(kind == MPI_ERR_TRUNCATE, "%d bytes into %d gave error class %d", bytes, room, kind);
    check_poison(buffer + room, bytes - room);
    free(buffer);
}

static void truncate_up_to(int largest) {
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    for (int i = 1; partner() != MPI_PROC_NULL && i < kProtocolSizeCount; ++i) {
        const int bytes = kProtocolSizes[i];
        if (bytes > largest) break;
        const int rooms[] = {0, bytes / 2, bytes - 1};
        for (int variant = 0; variant < 2 * COUNT_OF(rooms); ++variant) {
            if (leads_pair()) {
                exchange_payloads(1, 0, partner(), comm);
                send_payload(bytes, key_of(i, 0, 0), partner(), 1, comm);
            } else {
                receive_truncated(bytes, rooms[variant / 2], variant % 2, comm);
            }
        }
    }
    MPI_Comm_free(&comm);
}

static void truncation(void) { truncate_up_to(3000); }

// For the MTL. Open MPI's ob1 writes a truncated rendezvous past the buffer, over TCP too.
static void rendezvous_truncation(void) { truncate_up_to(kLargestProtocolSize); }

const Test kMatchingTests[] = {
    {"matching.wildcards", wildcards, 0},
    {"matching.any_source", order_from_any_source, 0},
    {"matching.deep_queues", deep_queues, kPairs},
    {"matching.tag_range", tag_range, kPairs},
    {"matching.communicators", communicators, 0},
    {"matching.collectives_hidden", wildcard_ignores_collectives, 0},
    {"matching.probe", probe, kPairs},
    {"matching.matched_probe", matched_probe, kPairs},
    {"matching.cancel", cancel, kPairs},
    {"matching.truncation", truncation, 0},
    {"matching.rendezvous_truncation", rendezvous_truncation, kByName},
    {0},
};
