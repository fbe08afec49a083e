// The last rank is killed while rank 0 has work pending with it.
//
// killed.* never passes: the job must end, and the case checks how. survive.* needs Open MPI's
// fault tolerance: the pending work ends with an error, and the other ranks carry on.
#include <signal.h>
#include <stdlib.h>

#include "tests/mpi/tests.h"
// After mpi.h.
#include <mpi-ext.h>

typedef enum { kBeforeContact, kWhileReceiving, kWhileBeingRead } Moment;

enum { kBytes = 4 * kMiB };

static int victim(void) { return job.size - 1; }

static void die_at(Moment moment, char* buffer) {
    MPI_Request request;
    if (moment != kBeforeContact) exchange_payloads(8, 0, 0, MPI_COMM_WORLD);
    for (int i = 0; moment == kWhileReceiving && i < 100; ++i) {
        MPI_Recv(buffer, kBytes, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    if (moment == kWhileBeingRead) {
        MPI_Isend(buffer, kBytes, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &request);
        exchange_payloads(8, 1, 0, MPI_COMM_WORLD);
    }
    raise_flag("dying", 0);
    raise(SIGKILL);
}

// Returns the first error.
static int talk_to_victim(Moment moment, char* buffer) {
    if (moment != kBeforeContact) exchange_payloads(8, 0, victim(), MPI_COMM_WORLD);
    if (moment == kWhileBeingRead) {
        MPI_Request request;
        char word[8];
        fill_payload(word, sizeof word, key_of(0, 1, sizeof word));
        MPI_Probe(victim(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Isend(word, sizeof word, MPI_BYTE, victim(), 0, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    if (moment != kWhileReceiving) {
        await_flag("dying", 0);
        sleep_seconds(0.05);
    }
    if (moment == kWhileBeingRead) {
        return MPI_Recv(buffer, kBytes, MPI_BYTE, victim(), 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    int error = MPI_SUCCESS;
    for (int i = 0; error == MPI_SUCCESS; ++i) {
        error = MPI_Send(buffer, i % 50 == 49 ? kMiB : 1000, MPI_BYTE, victim(), 1, MPI_COMM_WORLD);
    }
    if (moment == kWhileReceiving) await_flag("dying", 0);
    return error;
}

// Returns rank 0's error, and MPI_SUCCESS on the bystanders. The buffer may still be in use.
static int lose_last_rank(Moment moment) {
    char* buffer = buffers_are_on_gpu() ? allocate_buffer(kBytes) : map_pages(kBytes);
    if (job.rank == victim()) die_at(moment, buffer);
    return job.rank == 0 ? talk_to_victim(moment, buffer) : MPI_SUCCESS;
}

static void end_job(Moment moment) {
    const int error = lose_last_rank(moment);
    if (job.rank == 0) fail("a transfer with a dead rank returned %d", error);
}

static void killed_before_contact(void) { end_job(kBeforeContact); }
static void killed_receiving(void) { end_job(kWhileReceiving); }
static void killed_being_read(void) { end_job(kWhileBeingRead); }

#ifdef OMPI_HAVE_MPI_EXT_FTMPI
static void survive(Moment moment) {
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int kind = MPI_SUCCESS;
    MPI_Error_class(lose_last_rank(moment), &kind);
    CHECK(job.rank != 0 || kind == MPIX_ERR_PROC_FAILED, "the error class is %d", kind);

    MPI_Comm survivors;
    int count = 0;
    CHECK(MPIX_Comm_shrink(MPI_COMM_WORLD, &survivors) == MPI_SUCCESS, "shrinking failed");
    MPI_Comm_set_errhandler(survivors, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_size(survivors, &count);
    CHECK(count == job.size - 1, "%d of %d ranks survive", count, job.size);
    for (int peer = 0; peer < count; ++peer) {
        for (int i = 0; i < kProtocolSizeCount; ++i) {
            exchange_payloads(kProtocolSizes[i], i, peer, survivors);
        }
    }
    MPI_Comm_free(&survivors);
}
#else
static void survive(Moment moment) {
    (void)moment;
    job.skipped = "this Open MPI has no fault tolerance";
}
#endif

static void survive_before_contact(void) { survive(kBeforeContact); }
static void survive_receiving(void) { survive(kWhileReceiving); }
static void survive_being_read(void) { survive(kWhileBeingRead); }

const Test kFailureTests[] = {
    {"killed.before_contact", killed_before_contact, kByName | kEndsJob},
    {"killed.receiving", killed_receiving, kByName | kEndsJob},
    {"killed.being_read", killed_being_read, kByName | kEndsJob},
    {"survive.before_contact", survive_before_contact, kByName | kEndsJob},
    {"survive.receiving", survive_receiving, kByName | kEndsJob},
    {"survive.being_read", survive_being_read, kByName | kEndsJob},
    {0},
};
