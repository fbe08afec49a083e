// A child process must see its own copy of registered memory, and must not disturb the parent's.
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/mpi/tests.h"

enum { kBytes = kMiB };

static void await_child(pid_t child) {
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child && status == 0, "the child ended with status %#x",
          status);
}

// The child holds its copy until the returned descriptor is closed; then it overwrites the buffer.
static int fork_holder(char* buffer, uint64_t key, pid_t* child) {
    int ends[2];
    CHECK(pipe(ends) == 0 && (*child = fork()) >= 0, "cannot fork: %s", strerror(errno));
    if (*child != 0) {
        close(ends[0]);
        return ends[1];
    }
    char byte = 0;
    close(ends[1]);
    CHECK(read(ends[0], &byte, 1) == 0, "the child's pipe failed");
    check_payload(buffer, kBytes, key);
    poison(buffer, kBytes);
    madvise(buffer, kBytes, MADV_DONTNEED);
    munmap(buffer, kBytes);
    _exit(0);
}

static void both_write(bool registered_before) {
    char* pages = map_pages(kBytes);
    for (int round = 0; round < 2; ++round) {
        pid_t child = 0;
        if (registered_before) bounce_through(pages, kBytes, 3 * round);
        fill_payload(pages, kBytes, key_of(round, 9, 0));
        const int hold = fork_holder(pages, key_of(round, 9, 0), &child);
        bounce_through(pages, kBytes, 3 * round + 1);
        for (int i = 0; i < 100; ++i) exchange_payloads(40 * i, i, partner(), MPI_COMM_WORLD);
        close(hold);
        await_child(child);
        bounce_through(pages, kBytes, 3 * round + 2);
    }
    munmap(pages, kBytes);
}

static void after_registration(void) { both_write(true); }
static void before_registration(void) { both_write(false); }

// The pages are still shared with the child when they are registered for reading alone.
static void send_shared_pages(void) {
    char* pages = map_pages(kBytes);
    pid_t child = 0;
    fill_payload(pages, kBytes, key_of(job.rank, 0, 0));
    const int hold = fork_holder(pages, key_of(job.rank, 0, 0), &child);
    for (int round = 0; round < 2; ++round) {
        MPI_Request request;
        if (round > 0) fill_payload(pages, kBytes, key_of(job.rank, round, 0));
        MPI_Isend(pages, kBytes, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, &request);
        receive_payload(kBytes, key_of(partner(), round, 0), partner(), 0, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    close(hold);
    await_child(child);
    munmap(pages, kBytes);
}

static void during_transfer(void) {
    char* out = map_pages(kBytes);
    char* in = map_pages(kBytes);
    MPI_Request requests[2];
    pid_t child = 0;
    fill_payload(out, kBytes, key_of(job.rank, 0, 0));
    MPI_Irecv(in, kBytes, MPI_BYTE, partner(), 1, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(out, kBytes, MPI_BYTE, partner(), 1, MPI_COMM_WORLD, &requests[1]);
    close(fork_holder(out, key_of(job.rank, 0, 0), &child));
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    await_child(child);
    check_payload(in, kBytes, key_of(partner(), 0, 0));
    munmap(in, kBytes);
    munmap(out, kBytes);
}

static void run_program(void) {
    char* pages = map_pages(kBytes);
    char* const arguments[] = {"true", NULL};
    for (int round = 0; round < 3; ++round) {
        pid_t child = 0;
        CHECK(posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == 0, "no child");
        bounce_through(pages, kBytes, round);
        await_child(child);
    }
    munmap(pages, kBytes);
}

static atomic_bool forking;

// Each child does what would wait for a lock that it had inherited from a transfer.
static void* fork_workers(void* unused) {
    for (int count = 0; count < by_effort(5, 200, 3000); ++count) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(60);
            munmap(map_pages(kBytes), kBytes);
            if (fork() == 0) _exit(0);
            _exit(wait(NULL) < 0 || dlopen("libanl.so.1", RTLD_NOW) == NULL);
        }
        await_child(child);
    }
    atomic_store(&forking, false);
    return unused;
}

static void from_thread(void) {
    enum { kSmallRendezvous = 20 * kKiB };
    char* pages = map_pages(kSmallRendezvous);
    pthread_t forker;
    atomic_store(&forking, true);
    CHECK(pthread_create(&forker, NULL, fork_workers, NULL) == 0, "no thread");
    for (int round = 0, any = true; any; ++round) {
        bounce_through(pages, kSmallRendezvous, round);
        const int own = atomic_load(&forking);
        MPI_Sendrecv(&own, 1, MPI_INT, partner(), 1, &any, 1, MPI_INT, partner(), 1, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        any = any || own;
    }
    pthread_join(forker, NULL);
    munmap(pages, kSmallRendezvous);
}

const Test kForkTests[] = {
    {"fork.after_registration", after_registration, kPairs},
    {"fork.before_registration", before_registration, kPairs},
    {"fork.shared_pages", send_shared_pages, kPairs},
    {"fork.during_transfer", during_transfer, kPairs},
    {"fork.run_program", run_program, kPairs},
    {"fork.from_thread", from_thread, kPairs},
    {0},
};
