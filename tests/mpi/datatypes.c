// Derived datatypes, with every layout of the sender against every layout of the receiver.
#include <stdlib.h>
#include <string.h>

#include "tests/mpi/tests.h"

// Every layout holds a whole number of these.
enum { kUnitBytes = 120 };
// Open MPI looks at the address that it is given to tell a GPU's buffer, so that must lie in it.
static const size_t kMargin = 1024;

// Blocks of `block` bytes, `stride` apart, the first at `start`.
typedef struct {
    int start;
    int block;
    int stride;
    bool by_count;  // one block is the datatype and MPI's count repeats it
} Layout;

static const Layout kLayouts[] = {
    {.start = 0, .block = kUnitBytes, .stride = kUnitBytes, .by_count = true},
    {.start = 1000, .block = kUnitBytes, .stride = kUnitBytes},  // contiguous, with a lower bound
    {.start = -72, .block = kUnitBytes, .stride = kUnitBytes, .by_count = true},
    {.start = 0, .block = 24, .stride = 40},
    {.start = 13, .block = 15, .stride = 17, .by_count = true},
    {.start = 8, .block = kUnitBytes, .stride = 200},
};

typedef struct {
    Layout layout;
    int bytes;
    char* memory;
    char* base;  // what MPI is given
    MPI_Datatype type;
    int count;
} TypedBuffer;

static size_t span_of(const TypedBuffer* buffer) {
    return (size_t)(buffer->bytes / buffer->layout.block) * buffer->layout.stride;
}

static TypedBuffer make_buffer(Layout layout, int bytes) {
    const int blocks = bytes / layout.block;
    TypedBuffer buffer = {.layout = layout, .bytes = bytes, .count = layout.by_count ? blocks : 1};
    buffer.memory = (char*)allocate_buffer(span_of(&buffer) + 2 * kMargin) + kMargin;
    buffer.base = buffer.memory - layout.start;

    MPI_Datatype vector, shifted;
    const MPI_Aint start = layout.start;
    const int repeats = layout.by_count ? 1 : blocks;
    MPI_Type_vector(repeats, layout.block, layout.stride, MPI_BYTE, &vector);
    MPI_Type_create_hindexed_block(1, 1, &start, vector, &shifted);
    MPI_Type_create_resized(shifted, start, (MPI_Aint)repeats * layout.stride, &buffer.type);
    MPI_Type_commit(&buffer.type);
    MPI_Type_free(&shifted);
    MPI_Type_free(&vector);
    return buffer;
}

static void free_typed(TypedBuffer* buffer) {
    MPI_Type_free(&buffer->type);
    free_buffer(buffer->memory - kMargin);
}

static void fill_blocks(const TypedBuffer* buffer, uint64_t key) {
    char* packed = allocate(buffer->bytes);
    fill_payload(packed, buffer->bytes, key);
    char* view = open_view(buffer->memory, span_of(buffer));
    char* block = view;
    for (int done = 0; done < buffer->bytes; done += buffer->layout.block) {
        memcpy(block, packed + done, buffer->layout.block);
        block += buffer->layout.stride;
    }
    close_view(view, buffer->memory, span_of(buffer));
    free(packed);
}

// The first `bytes` of the layout hold the payload; the gaps and the rest are untouched.
static void check_blocks(const TypedBuffer* buffer, int bytes, uint64_t key) {
    const Layout layout = buffer->layout;
    char* packed = allocate(buffer->bytes);
    char* view = open_view(buffer->memory, span_of(buffer));
    const char* block = view;
    for (int done = 0; done < buffer->bytes; done += layout.block) {
        memcpy(packed + done, block, layout.block);
        check_poison(block + layout.block, layout.stride - layout.block);
        block += layout.stride;
    }
    close_view(view, NULL, 0);
    check_payload(packed, bytes, key);
    check_poison(packed + bytes, buffer->bytes - bytes);
    free(packed);
}

typedef enum { kBlocking, kNonblocking, kUnexpected, kPersistent, kShort } Style;

static void send_typed(const TypedBuffer* buffer, Style style, uint64_t key) {
    MPI_Request request;
    fill_blocks(buffer, key);
    if (style == kNonblocking) {
        MPI_Isend(buffer->base, buffer->count, buffer->type, partner(), 0, MPI_COMM_WORLD,
                  &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        return;
    }
    if (style != kPersistent) {
        MPI_Send(buffer->base, buffer->count, buffer->type, partner(), 0, MPI_COMM_WORLD);
        return;
    }
    MPI_Send_init(buffer->base, buffer->count, buffer->type, partner(), 0, MPI_COMM_WORLD,
                  &request);
    for (int repeat = 0; repeat < 2; ++repeat) {
        fill_blocks(buffer, key + repeat);
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Request_free(&request);
}

static void receive_typed(const TypedBuffer* buffer, Style style, int bytes, uint64_t key) {
    MPI_Request request;
    MPI_Status status;
    poison(buffer->memory, span_of(buffer));
    if (style == kUnexpected) MPI_Probe(partner(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (style == kNonblocking) {
        MPI_Irecv(buffer->base, buffer->count, buffer->type, partner(), 0, MPI_COMM_WORLD,
                  &request);
        MPI_Wait(&request, &status);
    } else if (style != kPersistent) {
        MPI_Recv(buffer->base, buffer->count, buffer->type, partner(), 0, MPI_COMM_WORLD, &status);
    }
    if (style != kPersistent) {
        check_status(&status, partner(), 0, bytes);
        check_blocks(buffer, bytes, key);
        return;
    }
    MPI_Recv_init(buffer->base, buffer->count, buffer->type, partner(), 0, MPI_COMM_WORLD,
                  &request);
    for (int repeat = 0; repeat < 2; ++repeat) {
        MPI_Start(&request);
        MPI_Wait(&request, &status);
        check_status(&status, partner(), 0, bytes);
        check_blocks(buffer, bytes, key + repeat);
    }
    MPI_Request_free(&request);
}

static void transfer_layouts(Style style) {
    static const int kUnits[] = {1, 20, 101, 103, 700, 5000};
    for (int size = 0; size < by_effort(5, 6, 6); ++size) {
        const int bytes = kUnits[size] * kUnitBytes;
        for (int from = 0; from < COUNT_OF(kLayouts); ++from) {
            for (int to = from % by_effort(3, 1, 1); to < COUNT_OF(kLayouts);
                 to += by_effort(3, 1, 1)) {
                const bool sends = leads_pair() == (to % 2 == 0);
                const int room = !sends && style == kShort ? 2 * bytes : bytes;
                TypedBuffer buffer = make_buffer(kLayouts[sends ? from : to], room);
                if (sends) {
                    send_typed(&buffer, style, key_of(from, to, bytes));
                } else {
                    receive_typed(&buffer, style, bytes, key_of(from, to, bytes));
                }
                free_typed(&buffer);
            }
        }
    }
}

static void blocking(void) { transfer_layouts(kBlocking); }
static void nonblocking(void) { transfer_layouts(kNonblocking); }
static void unexpected(void) { transfer_layouts(kUnexpected); }
static void persistent(void) { transfer_layouts(kPersistent); }
static void shorter_than_receive(void) { transfer_layouts(kShort); }

// Absolute addresses from MPI_BOTTOM, in a datatype that is freed while in use.
static void from_bottom(void) {
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        const int lengths[] = {kProtocolSizes[i], 5};
        char* parts[2];
        MPI_Aint addresses[2];
        for (int part = 0; part < 2; ++part) {
            parts[part] = allocate(lengths[part]);
            if (leads_pair()) fill_payload(parts[part], lengths[part], key_of(i, part, 0));
            MPI_Get_address(parts[part], &addresses[part]);
        }
        MPI_Datatype type;
        MPI_Request request;
        MPI_Type_create_hindexed(2, lengths, addresses, MPI_BYTE, &type);
        MPI_Type_commit(&type);
        if (leads_pair()) {
            MPI_Isend(MPI_BOTTOM, 1, type, partner(), 0, MPI_COMM_WORLD, &request);
        } else {
            MPI_Irecv(MPI_BOTTOM, 1, type, partner(), 0, MPI_COMM_WORLD, &request);
        }
        MPI_Type_free(&type);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int part = 0; part < 2; ++part) {
            check_payload(parts[part], lengths[part], key_of(i, part, 0));
            free(parts[part]);
        }
    }
}

static int count_destruction(MPI_Datatype type, int key, void* count, void* unused) {
    (void)type, (void)key, (void)unused;
    ++*(int*)count;
    return MPI_SUCCESS;
}

enum { kIsend, kFreedIssend, kStarted, kFreedStarted, kBuffered, kWayCount };

static void await_destruction(const int* destroyed, int made) {
    for (const double deadline = now() + 20; *destroyed != made;) {
        int found = 0;
        CHECK(now() < deadline, "%d of %d datatypes have been destroyed", *destroyed, made);
        MPI_Iprobe(partner(), kWayCount, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    }
}

// The datatype is freed as early as MPI allows.
static void send_and_free(int way, const int* numbers, MPI_Datatype type) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (way == kIsend) MPI_Isend(numbers, 1, type, partner(), way, MPI_COMM_WORLD, &request);
    if (way == kFreedIssend) MPI_Issend(numbers, 1, type, partner(), way, MPI_COMM_WORLD, &request);
    if (way == kBuffered) MPI_Bsend(numbers, 1, type, partner(), way, MPI_COMM_WORLD);
    const bool persistent = way == kStarted || way == kFreedStarted;
    if (persistent) MPI_Ssend_init(numbers, 1, type, partner(), way, MPI_COMM_WORLD, &request);
    MPI_Type_free(&type);
    if (persistent) MPI_Start(&request);
    if (way != kFreedIssend && way != kFreedStarted) MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
}

// A program that makes a datatype for each message must not grow.
static void destroyed_after_sends(void) {
    enum { kMost = 50000, kRoom = 2 * kMost * sizeof(int) };
    static int destroyed;
    int* numbers = allocate(kRoom);
    void* attached = allocate(kRoom);
    int key = 0, made = destroyed = 0;
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, count_destruction, &key, NULL);
    for (int round = 0; round < 4 * kWayCount; ++round) {
        const int way = round / 4, stride = 1 + round % 2, count = round % 4 < 2 ? 5 : kMost;
        if (!leads_pair()) {
            MPI_Recv(numbers, count, MPI_INT, partner(), way, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < count; ++i)
                CHECK(numbers[i] == i * stride, "round %d has %d at %d", round, numbers[i], i);
            continue;
        }
        MPI_Datatype type;
        MPI_Type_vector(count, 1, stride, MPI_INT, &type);
        MPI_Type_commit(&type);
        MPI_Type_set_attr(type, key, &destroyed);
        ++made;
        for (int i = 0; round == 0 && i < 2 * kMost; ++i) numbers[i] = i;
        int room = kRoom;
        MPI_Buffer_attach(attached, room);
        send_and_free(way, numbers, type);
        MPI_Buffer_detach(&attached, &room);
    }
    exchange_payloads(8, 0, partner(), MPI_COMM_WORLD);
    await_destruction(&destroyed, made);
    MPI_Type_free_keyval(&key);
    free(attached);
    free(numbers);
}

// More eager messages than shared memory can announce to a receiver that is outside MPI, so that
// some are packed a second time. Both ends free the datatype while all are under way.
static void burst(void) {
    enum { kMessages = 600, kNumbers = 300, kSpan = 2 * kNumbers };
    static int destroyed;
    int* numbers = allocate((size_t)kMessages * kSpan * sizeof(int));
    for (int i = 0; i < kMessages * kSpan; ++i) numbers[i] = leads_pair() ? i : -1;
    MPI_Datatype type;
    int key = destroyed = 0;
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, count_destruction, &key, NULL);
    MPI_Type_vector(kNumbers, 1, 2, MPI_INT, &type);
    MPI_Type_commit(&type);
    MPI_Type_set_attr(type, key, &destroyed);
    for (int i = 0; i < 32; ++i) exchange_payloads(8, i, partner(), MPI_COMM_WORLD);
    MPI_Request requests[kMessages];
    if (!leads_pair()) sleep_seconds(0.1);
    for (int i = 0; i < kMessages; ++i) {
        int* message = numbers + (ptrdiff_t)i * kSpan;
        if (leads_pair()) {
            MPI_Isend(message, 1, type, partner(), 0, MPI_COMM_WORLD, &requests[i]);
        } else {
            MPI_Irecv(message, 1, type, partner(), 0, MPI_COMM_WORLD, &requests[i]);
        }
    }
    MPI_Type_free(&type);
    MPI_Waitall(kMessages, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; !leads_pair() && i < kMessages * kSpan; ++i)
        CHECK(numbers[i] == (i % 2 ? -1 : i), "%d is at %d", numbers[i], i);
    await_destruction(&destroyed, 1);
    MPI_Type_free_keyval(&key);
    free(numbers);
}

const Test kDatatypeTests[] = {
    {"datatypes.blocking", blocking, kPairs},
    {"datatypes.nonblocking", nonblocking, kPairs},
    {"datatypes.unexpected", unexpected, kPairs},
    {"datatypes.persistent", persistent, kPairs},
    {"datatypes.short", shorter_than_receive, kPairs},
    {"datatypes.bottom", from_bottom, kPairs},
    {"datatypes.destroyed", destroyed_after_sends, kPairs},
    {"datatypes.burst", burst, kPairs},
    {0},
};
