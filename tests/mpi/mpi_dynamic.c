// Dynamic processes: spawning, and separately started jobs that meet by name.
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/mpi/harness.h"

static const char kUsage[] =
    "usage: mpi_dynamic spawn|serve|connect ROUNDS stay|leave\n"
    "       mpi_dynamic publish|publish-and-withdraw PORT\n"
    "       mpi_dynamic outlive|precede END receive|probe|wait|cancel SECONDS\n"
    "Meets ROUNDS other jobs in turn. With 'stay' it waits, after each, until that job has gone\n"
    "and our transport has released its connections and descriptors.\n"
    "'publish' prints what a lookup then finds, and exits without unpublishing.\n"
    "'outlive' accepts a job that runs 'precede', whose END is dies, finalizes or\n"
    "disconnects-and-dies. That job is quiet for SECONDS before its end, and 'outlive' after it.\n";

static const char kService[] = "mpi_dynamic";

enum { kChildren = 2, kDeadlineSeconds = 60 };

static void exchange_with_all(MPI_Comm comm, int peers) {
    for (int peer = 0; peer < peers; ++peer) {
        for (int i = 0; i < kProtocolSizeCount; ++i) {
            exchange_payloads(kProtocolSizes[i], i, peer, comm);
        }
    }
}

static void talk_and_disconnect(MPI_Comm other) {
    int peers = 0;
    MPI_Comm_remote_size(other, &peers);
    exchange_with_all(other, peers);

    MPI_Comm merged;
    int ranks = 1;
    MPI_Intercomm_merge(other, 0, &merged);
    MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, merged);
    CHECK(ranks == job.size + peers, "the two jobs have %d ranks", ranks);
    count_in_window(merged);
    MPI_Comm_free(&merged);

    // MPI_Comm_disconnect makes no progress, so these must leave without help.
    for (int i = 0; job.rank == 0 && i < 500; ++i) send_payload(40, key_of(i, 0, 0), 0, 1, other);
    for (int i = 0; job.rank == 0 && i < 500; ++i)
        receive_payload(40, key_of(i, 0, 0), 0, 1, other);
    MPI_Comm_disconnect(&other);
}

static MPI_Comm spawn_children(const char* program) {
    MPI_Comm children;
    MPI_Comm_spawn(program, MPI_ARGV_NULL, kChildren, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &children,
                   MPI_ERRCODES_IGNORE);
    return children;
}

static MPI_Comm accept_client(void) {
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm client;
    if (job.rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    if (job.rank == 0) MPI_Publish_name(kService, MPI_INFO_NULL, port);
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &client);
    if (job.rank == 0) MPI_Unpublish_name(kService, MPI_INFO_NULL, port);
    if (job.rank == 0) MPI_Close_port(port);
    return client;
}

static MPI_Comm connect_to_server(void) {
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm server;
    const double deadline = now() + kDeadlineSeconds;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    while (job.rank == 0 && MPI_Lookup_name(kService, MPI_INFO_NULL, port) != MPI_SUCCESS) {
        CHECK(now() < deadline, "nobody published %s", kService);
        sleep_seconds(0.05);
    }
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &server);
    return server;
}

static int count_descriptors(void) {
    DIR* folder = opendir("/proc/self/fd");
    CHECK(folder != NULL, "cannot list /proc/self/fd");
    int count = 0;
    while (readdir(folder) != NULL) ++count;
    closedir(folder);
    return count;
}

// Waits outside MPI's communication calls, as a server that computes would.
static void await_release(unsigned long long own_connections, int most_descriptors) {
    const double deadline = now() + kDeadlineSeconds;
    while (read_counter("connections") > own_connections ||
           count_descriptors() > most_descriptors) {
        CHECK(now() < deadline, "%llu connections and %d descriptors remain, not %llu and %d",
              read_counter("connections"), count_descriptors(), own_connections, most_descriptors);
        sleep_seconds(0.02);
    }
}

// Only the MTL hears that a job has been disconnected.
static void await_forgetting(void) {
    const double deadline = now() + kDeadlineSeconds;
    const char* pml = getenv("OMPI_MCA_pml");
    if (pml && strcmp(pml, "ob1") == 0) return;
    while (read_counter("peers") >= (unsigned)job.size) {
        CHECK(now() < deadline, "%llu peers remain", read_counter("peers"));
        sleep_seconds(0.02);
    }
}

static void meet_jobs(const char* program, const char* role, int rounds, bool stays) {
    exchange_with_all(MPI_COMM_WORLD, job.size);
    const unsigned long long own_connections = stays ? read_counter("connections") : 0;
    int descriptors = 1 << 30;  // the first meeting may open some for good
    for (int round = 0; round < rounds; ++round) {
        const unsigned long long sent = stays ? read_counter("rail0_bytes") : 0;
        if (strcmp(role, "spawn") == 0) talk_and_disconnect(spawn_children(program));
        if (strcmp(role, "serve") == 0) talk_and_disconnect(accept_client());
        if (strcmp(role, "connect") == 0) talk_and_disconnect(connect_to_server());
        if (!stays) continue;
        CHECK(read_counter("rail0_bytes") > sent + kMiB, "another transport carried the traffic");
        await_release(own_connections, descriptors);
        await_forgetting();
        if (round == 0) descriptors = count_descriptors();
        exchange_with_all(MPI_COMM_WORLD, job.size);
    }
    if (job.rank == 0) printf("ok %s\n", role);
}

// Our last rank, which has exchanged nothing with the other job, waits for one of its ranks.
static void await_the_dead(MPI_Comm other, const char* call) {
    MPI_Request request;
    if (job.rank == job.size - 1 && strcmp(call, "receive") == 0) {
        MPI_Recv(NULL, 0, MPI_INT, 1, 9, other, MPI_STATUS_IGNORE);
    } else if (job.rank == job.size - 1 && strcmp(call, "probe") == 0) {
        MPI_Probe(MPI_ANY_SOURCE, 9, other, MPI_STATUS_IGNORE);
    } else if (job.rank == job.size - 1) {
        MPI_Irecv(NULL, 0, MPI_INT, 1, 9, other, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

static void stay_quiet(const char* seconds) {
    for (const double end = now() + strtod(seconds, NULL); now() < end;) {
        int found = 0;
        MPI_Iprobe(MPI_ANY_SOURCE, 9, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        sleep_seconds(0.01);
    }
}

// The first is cancelled as the other job leaves, and the second once it has had time to.
static void cancel_unreceived(MPI_Comm other, const char* seconds) {
    char* buffer = allocate(kLargestProtocolSize);
    MPI_Request requests[2];
    MPI_Issend(buffer, 8, MPI_BYTE, 0, 9, other, &requests[0]);
    MPI_Isend(buffer, kLargestProtocolSize, MPI_BYTE, 0, 9, other, &requests[1]);
    MPI_Ssend(NULL, 0, MPI_BYTE, 0, 10, other);
    for (int i = 0; i < COUNT_OF(requests); ++i) {
        MPI_Status status;
        int cancelled = 0;
        if (i == 1) stay_quiet(seconds);
        MPI_Cancel(&requests[i]);
        MPI_Wait(&requests[i], &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled, "send %d was not cancelled", i);
    }
    free(buffer);
}

static void outlive(const char* end, const char* call, const char* seconds) {
    MPI_Comm other = accept_client();
    if (strcmp(end, "dies") == 0) await_the_dead(other, call);
    if (strcmp(end, "disconnects-and-dies") == 0) MPI_Comm_disconnect(&other);
    job.rank == 0 && strcmp(call, "cancel") == 0 ? cancel_unreceived(other, seconds)
                                                 : stay_quiet(seconds);
    if (job.rank == 0) puts("ok outlive");
}

static void precede(const char* end, const char* call, const char* seconds) {
    MPI_Comm other = connect_to_server();
    if (job.rank == 0 && strcmp(call, "cancel") == 0)
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 10, other, MPI_STATUS_IGNORE);
    stay_quiet(seconds);
    if (strcmp(end, "disconnects-and-dies") == 0) MPI_Comm_disconnect(&other);
    MPI_Barrier(MPI_COMM_WORLD);
    if (job.rank == 0) puts("ok precede");
    fflush(stdout);
    if (job.rank == 0 && strcmp(end, "finalizes") != 0) raise(SIGKILL);
}

static void publish_and_look_up(const char* port) {
    char found[MPI_MAX_PORT_NAME];
    MPI_Publish_name(kService, MPI_INFO_NULL, port);
    MPI_Lookup_name(kService, MPI_INFO_NULL, found);
    printf("found %s\n", found);
}

int main(int argc, char** argv) {
    MPI_Comm parent;
    job.test = "dynamic";
    start_job(MPI_THREAD_SINGLE);
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL) {
        talk_and_disconnect(parent);
    } else if (argc == 3 && strcmp(argv[1], "publish") == 0) {
        publish_and_look_up(argv[2]);
    } else if (argc == 3 && strcmp(argv[1], "publish-and-withdraw") == 0) {
        publish_and_look_up(argv[2]);
        MPI_Unpublish_name(kService, MPI_INFO_NULL, argv[2]);
    } else if (argc == 5 && strcmp(argv[1], "outlive") == 0) {
        outlive(argv[2], argv[3], argv[4]);
    } else if (argc == 5 && strcmp(argv[1], "precede") == 0) {
        precede(argv[2], argv[3], argv[4]);
    } else {
        CHECK(argc == 4, "%s", kUsage);
        const bool known = strcmp(argv[1], "spawn") == 0 || strcmp(argv[1], "serve") == 0 ||
                           strcmp(argv[1], "connect") == 0;
        const long rounds = strtol(argv[2], NULL, 10);
        CHECK(known && rounds > 0, "%s", kUsage);
        meet_jobs(argv[0], argv[1], (int)rounds, strcmp(argv[3], "stay") == 0);
    }
    finish_job();
    return 0;
}
