// Starts and ends MPI several times in one process, with sessions (Open MPI 5.0).
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/mpi/harness.h"

enum { kRounds = 3 };

typedef struct {
    MPI_Session handle;
    MPI_Comm world;
} Session;

static Session open_session(const char* name) {
    Session session;
    MPI_Group group;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session.handle);
    MPI_Group_from_session_pset(session.handle, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session.world);
    MPI_Group_free(&group);
    MPI_Comm_rank(session.world, &job.rank);
    MPI_Comm_size(session.world, &job.size);
    return session;
}

static void use_and_close(Session session, int round) {
    for (int peer = 0; peer < job.size; ++peer) {
        for (int i = 0; i < kProtocolSizeCount; ++i) {
            exchange_payloads(kProtocolSizes[i], round, peer, session.world);
        }
    }
    count_in_window(session.world);
    MPI_Barrier(session.world);
    MPI_Comm_free(&session.world);
    MPI_Session_finalize(&session.handle);
}

// PMIx 5.0.7's server answers a rank's finalize before it notes it. If the socket closes in
// between, it leaves that rank out of all later fences. This takes the place of libc's, and gives
// it time.
int shutdown(int fd, int how) {
    sleep_seconds(0.1);
    return (int)syscall(SYS_shutdown, fd, how);
}

// It also leaves a rank out of a fence that is open when its socket closes. So the ranks wait for
// each other, through the current folder.
static void await_all_closed(int round) {
    char name[32];
    snprintf(name, sizeof name, "closed.%d.%d", round, job.rank);
    CHECK(mkdir(name, S_IRWXU) == 0, "cannot make %s", name);
    for (int rank = 0; rank < job.size; ++rank) {
        snprintf(name, sizeof name, "closed.%d.%d", round, rank);
        while (access(name, F_OK) != 0) sleep_seconds(0.001);
    }
}

int main(void) {
    job.test = "sessions";
    for (int round = 0; round < kRounds; ++round) {
        char names[2][32];
        snprintf(names[0], sizeof names[0], "first %d", round);
        snprintf(names[1], sizeof names[1], "second %d", round);
        const Session first = open_session(names[0]);
        const Session second = open_session(names[1]);
        use_and_close(first, 2 * round);
        use_and_close(second, 2 * round + 1);
        await_all_closed(round);
    }
    if (job.rank == 0) puts("ok sessions");
    return 0;
}
