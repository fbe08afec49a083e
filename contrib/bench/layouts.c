// Times messages of several layouts between two ranks, or from each rank to itself. The benchmark
// starts it under the BTL and under the MTL, and has the two jobs run their batches in turn.
//
//     layouts SOCKET SECONDS other|self SIZE...
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { kBatches = 5, kWindow = 64, kBytesInFlight = 8 << 20, kTag = 1, kControlTag = 0 };

// The length of a block at each end. A gap as long follows each; 0 is contiguous.
static const struct {
    const char* name;
    int sent, received;
} kLayouts[] = {
    {"contiguous", 0, 0},  {"small-blocks", 8, 8}, {"large-blocks", 1024, 1024},
    {"gathered", 1024, 0}, {"scattered", 0, 1024},
};

typedef struct {
    char* bytes;
    size_t spacing;  // of the messages in a window
    MPI_Datatype type;
    int count;
} End;

static int rank, peer, turns, window;
static End out, in;

static void fail(const char* cause) {
    fprintf(stderr, "layouts: rank %d: %s\n", rank, cause);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    abort();
}

static void await_turn(void) {
    char token = 0;
    if (write(turns, &token, 1) != 1 || read(turns, &token, 1) != 1) fail("the benchmark has gone");
}

static double first_ranks(double value) {
    double theirs = 0;
    MPI_Sendrecv(&value, 1, MPI_DOUBLE, !rank, kControlTag, &theirs, 1, MPI_DOUBLE, !rank,
                 kControlTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return rank == 0 ? value : theirs;
}

static void lay_out(End* end, int size, int block) {
    end->spacing = ((size_t)size * (block ? 2 : 1) + 63) & ~(size_t)63;
    end->type = MPI_BYTE;
    end->count = size;
    if (block == 0) return;
    if (block > size / 2) block = size / 2;
    MPI_Datatype parts[] = {MPI_DATATYPE_NULL, MPI_BYTE};
    MPI_Type_vector(size / block, block, 2 * block, MPI_BYTE, &parts[0]);
    MPI_Type_create_struct(2, (int[]){1, size % block},
                           (MPI_Aint[]){0, 2 * (MPI_Aint)(size - size % block)}, parts, &end->type);
    MPI_Type_commit(&end->type);
    MPI_Type_free(&parts[0]);
    end->count = 1;
}

static char* message(const End* end, int index) { return end->bytes + index * end->spacing; }

static void post_receive(int index, MPI_Request* request) {
    MPI_Irecv(message(&in, index), in.count, in.type, peer, kTag, MPI_COMM_WORLD, request);
}

static void post_send(int index, MPI_Request* request) {
    MPI_Isend(message(&out, index), out.count, out.type, peer, kTag, MPI_COMM_WORLD, request);
}

// Each pattern gives the number of messages that its time is divided by.
static int ping_pong(void) {
    if (rank == 0) MPI_Send(out.bytes, out.count, out.type, peer, kTag, MPI_COMM_WORLD);
    MPI_Recv(in.bytes, in.count, in.type, peer, kTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank != 0) MPI_Send(out.bytes, out.count, out.type, peer, kTag, MPI_COMM_WORLD);
    return 2;
}

static int exchange(void) {
    MPI_Request requests[2];
    post_receive(0, &requests[0]);
    post_send(0, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    return 1;
}

static int stream(void) {
    MPI_Request requests[kWindow];
    for (int i = 0; i < window; ++i) (rank == 0 ? post_send : post_receive)(i, &requests[i]);
    MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_BYTE, peer, kTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        MPI_Send(NULL, 0, MPI_BYTE, peer, kTag, MPI_COMM_WORLD);
    }
    return window;
}

// Seconds for each message, at rank 0.
static double batch(int (*pattern)(void), long repetitions, double* elapsed) {
    long messages = 0;
    first_ranks(0);
    const double start = MPI_Wtime();
    for (long i = 0; i < repetitions; ++i) messages += pattern();
    *elapsed = first_ranks(MPI_Wtime() - start);
    return *elapsed / (double)messages;
}

// Both ranks send the same bytes, so each can tell what it should have got.
static void check(int index, int size) {
    char* packed = malloc(2 * (size_t)size);
    int position = 0;
    MPI_Pack(message(&out, index), out.count, out.type, packed, 2 * size, &position, MPI_COMM_SELF);
    MPI_Pack(message(&in, index), in.count, in.type, packed, 2 * size, &position, MPI_COMM_SELF);
    if (memcmp(packed, packed + size, size) != 0) fail("wrong data");
    free(packed);
}

static void measure(const char* name, int (*pattern)(void), const char* layout, int size,
                    double seconds) {
    const int last = pattern == stream ? window - 1 : 0;
    double elapsed = 0;
    long repetitions = 1;
    memset(message(&in, last), 0, in.spacing);
    // The first repetition registers. Finding the batch's length is the rest of the warm-up.
    batch(pattern, 1, &elapsed);
    while (elapsed < seconds && (batch(pattern, repetitions, &elapsed), elapsed < seconds / 4))
        repetitions *= 4;
    repetitions = 1 + (long)((double)repetitions * seconds / elapsed);

    double times[kBatches];
    for (int i = 0; i < kBatches; ++i) {
        await_turn();
        times[i] = batch(pattern, repetitions, &elapsed);
    }
    if (pattern != stream || rank != 0) check(last, size);
    for (int i = 0; i < kBatches && rank == 0; ++i)
        printf("batch %s %s %d %g\n", name, layout, size, times[i] * 1e6);
}

static void allocate_ends(size_t largest) {
    const size_t room = 2 * (largest > kBytesInFlight ? largest : kBytesInFlight) + 4096;
    if (posix_memalign((void**)&out.bytes, 4096, room) != 0 ||
        posix_memalign((void**)&in.bytes, 4096, room) != 0)
        fail("out of memory");
    for (size_t at = 0; at < room; ++at) out.bytes[at] = (char)(at * 0x9e3779b97f4a7c15U >> 56);
    memset(in.bytes, 0, room);
}

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc < 5) fail("usage: layouts SOCKET SECONDS other|self SIZE...");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, argv[1], sizeof address.sun_path - 1);
    turns = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(turns, (struct sockaddr*)&address, sizeof address) != 0) fail("cannot connect");
    const double seconds = strtod(argv[2], NULL) / kBatches;
    peer = strcmp(argv[3], "self") == 0 ? rank : !rank;

    long largest = 0;
    for (int at = 4; at < argc; ++at) {
        const long size = strtol(argv[at], NULL, 10);
        if (size < 2 || size > INT32_MAX / 2) fail("a size must be from 2 B to 1 GiB");
        if (size > largest) largest = size;
    }
    allocate_ends(largest);
    for (int i = 0; i < 64; ++i) first_ranks(0);  // connects, and earns rings and fast boxes

    for (size_t index = 0; index < sizeof kLayouts / sizeof *kLayouts; ++index) {
        for (int at = 4; at < argc; ++at) {
            const int size = (int)strtol(argv[at], NULL, 10);
            window = size > kBytesInFlight ? 1 : kBytesInFlight / size;
            if (window > kWindow) window = kWindow;
            lay_out(&out, size, kLayouts[index].sent);
            lay_out(&in, size, kLayouts[index].received);
            const char* layout = kLayouts[index].name;
            if (peer != rank) measure("latency", ping_pong, layout, size, seconds);
            if (peer != rank) measure("bandwidth", stream, layout, size, seconds);
            measure("exchange", exchange, layout, size, seconds);
            if (out.type != MPI_BYTE) MPI_Type_free(&out.type);
            if (in.type != MPI_BYTE) MPI_Type_free(&in.type);
        }
    }
    await_turn();  // so as not to finalize during the other job's last batch
    MPI_Finalize();
    return 0;
}
