// Jobs to be looked at from outside. Each rank writes its process id to the file pid.RANK once it
// is about to get stuck, or busy.
//
//     mpi_watched wrong-tag | ring | lock | wrong-tag-and-leave | wrong-collective | compute |
//         chat BYTES | stream | late | late-again | late-and-stay | setgid | windows |
//         last-message | late-sender | stragglers | ping-pong
//
// The first five never end. The others go on until the file "go" exists.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, size;

static void announce(void) {
    char name[32];
    char draft[32];
    snprintf(name, sizeof name, "pid.%d", rank);
    snprintf(draft, sizeof draft, "draft.%d", rank);
    FILE* file = fopen(draft, "w");
    if (file == NULL) MPI_Abort(MPI_COMM_WORLD, 2);
    fprintf(file, "%d\n", (int)getpid());
    fclose(file);
    rename(draft, name);
}

static int may_go(void) { return access("go", F_OK) == 0; }

// The ranks of the communicator are the reverse of the world's.
static void wrong_tag(void) {
    MPI_Comm reversed;
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Comm_set_name(reversed, "halo \"x\"\033[2J");
    int value = 0;
    announce();
    if (rank == 0) MPI_Ssend(&value, 1, MPI_INT, size - 2, 42, reversed);
    MPI_Recv(&value, 1, MPI_INT, size - 1, 24, reversed, MPI_STATUS_IGNORE);
}

static void wrong_tag_and_leave(void) {
    announce();
    if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 42, MPI_COMM_WORLD);
    if (rank != 0) MPI_Recv(NULL, 0, MPI_INT, 0, 24, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void wrong_collective(void) {
    int value = 0;
    announce();
    if (rank == 0) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank != 0) MPI_Barrier(MPI_COMM_WORLD);
}

// Rank 0 waits for rank 1, and has near misses from both others. Rank 1 has requests open to it.
static void late_sender(void) {
    MPI_Request open[2];
    if (rank == 1) {
        MPI_Irecv(NULL, 0, MPI_INT, 0, 9, MPI_COMM_WORLD, &open[0]);
        MPI_Issend(NULL, 0, MPI_INT, 0, 8, MPI_COMM_WORLD, &open[1]);
    }
    announce();
    for (int done = 0; rank == 1 && !may_go(); usleep(20000))
        MPI_Testall(2, open, &done, MPI_STATUSES_IGNORE);
    if (rank != 0) MPI_Send(NULL, 0, MPI_INT, 0, 7, MPI_COMM_WORLD);
    if (rank == 1) MPI_Waitall(2, open, MPI_STATUSES_IGNORE);
    if (rank != 0) return;
    for (int from = 1; from < size; ++from)
        MPI_Recv(NULL, 0, MPI_INT, from, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Recv(NULL, 0, MPI_INT, 1, 8, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Send(NULL, 0, MPI_INT, 1, 9, MPI_COMM_WORLD);
}

// Rank 1 enters each collective only once the file "go.NAME" exists.
static void straggle(const char* file) {
    while (rank == 1 && access(file, F_OK) != 0) usleep(20000);
}

static void stragglers(void) {
    int value = 0;
    MPI_Request request;
    announce();
    straggle("go.allreduce");
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    straggle("go.barrier");
    MPI_Barrier(MPI_COMM_WORLD);
    straggle("go");
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

// At almost any moment, both ranks are in a blocking call that names the other.
static void ping_pong(void) {
    announce();
    for (int round = 0, over = 0; !over; ++round) {
        if (rank == 0) over = round % 64 == 0 && may_go();
        if (rank == 0) MPI_Ssend(&over, 1, MPI_INT, 1, 1, MPI_COMM_WORLD);
        MPI_Recv(&over, 1, MPI_INT, 1 - rank, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Ssend(&over, 1, MPI_INT, 0, 1, MPI_COMM_WORLD);
    }
}

static void ring(void) {
    int value = 0;
    announce();
    MPI_Recv(&value, 1, MPI_INT, (rank + 1) % size, 5, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

// Rank 0 never gives up the lock that rank 1 wants.
static void lock(void) {
    static int exposed;
    int value = 0;
    MPI_Win window;
    MPI_Win_create(&exposed, sizeof exposed, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int turn = 0; turn < 2; ++turn) {
        if (turn == 1) announce();
        if (rank == turn) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, size - 1, 0, window);
            MPI_Get(&value, 1, MPI_INT, size - 1, 0, 1, MPI_INT, window);
            MPI_Win_flush(size - 1, window);
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

// With 1,000 receives posted, tagged from 1000 down.
static void compute(void) {
    enum { kPosted = 1000 };
    static MPI_Request requests[kPosted];
    for (int i = 0; i < kPosted; ++i)
        MPI_Irecv(NULL, 0, MPI_INT, (rank + 1) % size, kPosted - i, MPI_COMM_WORLD, &requests[i]);
    announce();
    while (!may_go()) usleep(20000);
    for (int tag = 1; tag <= kPosted; ++tag)
        MPI_Send(NULL, 0, MPI_INT, (rank + size - 1) % size, tag, MPI_COMM_WORLD);
    MPI_Waitall(kPosted, requests, MPI_STATUSES_IGNORE);
}

static void pass_round(int* out, int* in, int count, int round) {
    for (int i = 0; i < count; ++i) out[i] = round + i;
    MPI_Sendrecv(out, count, MPI_INT, (rank + 1) % size, 1, in, count, MPI_INT,
                 (rank + size - 1) % size, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (memcmp(in, out, count * sizeof *in) != 0) MPI_Abort(MPI_COMM_WORLD, 3);
}

static void chat(long bytes) {
    const int count = (int)(bytes / (long)sizeof(int));
    int* buffers = calloc(2 * (size_t)count, sizeof(int));
    for (int round = 0, over = 0; !over; ++round) {
        pass_round(buffers, buffers + count, count, round);
        if (round == 3) announce();
        over = round > 3 && may_go();
        MPI_Bcast(&over, 1, MPI_INT, 0, MPI_COMM_WORLD);
        usleep(2000);
    }
    free(buffers);
}

// The first contact comes after "go".
static void late(void) {
    int values[2];
    announce();
    while (!may_go()) usleep(20000);
    pass_round(values, values + 1, 1, 7);
}

// From rank 0, which never waits for an answer.
static void stream(void) {
    for (int round = 0, over = 0; !over; ++round) {
        over = round > 3 && may_go();
        if (rank == 0) MPI_Send(&over, 1, MPI_INT, 1, 1, MPI_COMM_WORLD);
        if (rank == 1) MPI_Recv(&over, 1, MPI_INT, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (round == 3) announce();
        if (rank == 0) usleep(2000);
    }
}

static void make_and_free_a_window(void) {
    static int exposed;
    MPI_Win window;
    MPI_Win_create(&exposed, sizeof exposed, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_free(&window);
}

static void windows(void) {
    make_and_free_a_window();
    late();
    make_and_free_a_window();
}

static void last_message(void) {
    if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 2, 1, MPI_COMM_WORLD);
    if (rank != 2) return;
    MPI_Recv(NULL, 0, MPI_INT, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    puts("received");
}

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    const char* mode = argc > 1 ? argv[1] : "";
    if (strcmp(mode, "wrong-tag") == 0) {
        wrong_tag();
    } else if (strcmp(mode, "wrong-tag-and-leave") == 0) {
        wrong_tag_and_leave();
    } else if (strcmp(mode, "wrong-collective") == 0) {
        wrong_collective();
    } else if (strcmp(mode, "late-sender") == 0) {
        late_sender();
    } else if (strcmp(mode, "stragglers") == 0) {
        stragglers();
    } else if (strcmp(mode, "ping-pong") == 0) {
        ping_pong();
    } else if (strcmp(mode, "ring") == 0) {
        ring();
    } else if (strcmp(mode, "lock") == 0) {
        lock();
    } else if (strcmp(mode, "compute") == 0) {
        compute();
    } else if (strcmp(mode, "chat") == 0 && argc > 2) {
        chat(strtol(argv[2], NULL, 0));
    } else if (strcmp(mode, "stream") == 0) {
        stream();
    } else if (strcmp(mode, "setgid") == 0) {
        if (rank == 1 && setgid(getgid()) != 0) MPI_Abort(MPI_COMM_WORLD, 2);
        late();
    } else if (strcmp(mode, "windows") == 0) {
        windows();
    } else if (strcmp(mode, "last-message") == 0) {
        last_message();
    } else if (strcmp(mode, "late-again") == 0) {
        MPI_Barrier(MPI_COMM_WORLD);
        late();
    } else if (strcmp(mode, "late-and-stay") == 0) {
        late();
        MPI_Barrier(MPI_COMM_WORLD);
    } else if (strcmp(mode, "late") == 0) {
        late();
    } else {
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    if (rank == 0) puts("finished");
    MPI_Finalize();
    return 0;
}
