// One-sided operations on unusual types and memory, and what must be refused.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/mpi/tests.h"
#include "tests/mpi/window_types.h"

#define EXPECT_CLASS(class, call) expect_class(class, call, #call)

static void expect_class(int expected, int code, const char* call) {
    int class = MPI_SUCCESS;
    MPI_Error_class(code, &class);
    CHECK(class == expected, "error class %d, not %d, from %s", class, expected, call);
}

// Every predefined operation on every type that it applies to.
static void every_operation(void) {
    enum { kElements = 49, kBytes = kElements * 32 };
    TestWindow window = open_test_window(kCreated, kBytes);
    const int target = rank_after(1);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.handle);
    for (const BasicType* basic = kBasicTypes; basic < kBasicTypes + kBasicTypeCount; ++basic) {
        for (const Operator* each = kOperators; each < kOperators + kOperatorCount; ++each) {
            if (!(each->kinds & basic->kind)) continue;
            char first[kBytes] = {0}, operand[kBytes] = {0}, expected[kBytes] = {0};
            char before[kBytes] = {0}, after[kBytes] = {0};
            for (int i = 0, at = 0; i < kElements; ++i, at += basic->extent) {
                set_element(basic, first + at, i / 7 - 3, i % 3);
                set_element(basic, operand + at, i % 7 - 3, 1);
                copy_element(basic, expected + at, first + at);
                combine_element(basic, each->op, expected + at, operand + at);
            }
            MPI_Datatype type = basic->type;
            MPI_Accumulate(first, kElements, type, target, 0, kElements, type, MPI_REPLACE,
                           window.handle);
            MPI_Get_accumulate(operand, kElements, type, before, kElements, type, target, 0,
                               kElements, type, each->op, window.handle);
            MPI_Get_accumulate(NULL, 0, type, after, kElements, type, target, 0, kElements, type,
                               MPI_NO_OP, window.handle);
            MPI_Win_flush(target, window.handle);
            const int bytes = kElements * basic->extent;
            CHECK(same_elements(basic, before, first, bytes), "%s was fetched wrong", basic->name);
            CHECK(same_elements(basic, after, expected, bytes), "operation %d on %s is wrong",
                  (int)(each - kOperators), basic->name);
        }
    }
    MPI_Win_unlock(target, window.handle);
    close_test_window(&window);
}

// Several of a derived type that is as plain as its element, and a type made for Fortran.
static void derived(void) {
    long memory[5] = {10, 11, 12, 13, 14}, ones[5] = {1, 1, 1, 1, 1}, old[5];
    MPI_Datatype types[2];
    MPI_Win window;
    MPI_Type_contiguous(1, MPI_LONG, &types[0]);
    MPI_Type_commit(&types[0]);
    MPI_Type_create_f90_integer(18, &types[1]);
    MPI_Win_create(memory, sizeof memory, sizeof *memory, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int round = 0; round < 2; ++round) {
        MPI_Datatype type = types[round];
        MPI_Win_fence(0, window);
        MPI_Get_accumulate(ones, 5, type, old, 5, type, rank_after(1), 0, 5, type, MPI_SUM, window);
        MPI_Win_fence(0, window);
        for (int i = 0; i < 5; ++i)
            CHECK(old[i] == 10 + round + i && memory[i] == old[i] + 1, "element %d is wrong", i);
    }
    MPI_Win_free(&window);
    MPI_Type_free(&types[0]);
}

// One put reaches all of them, by their absolute addresses.
static void many_regions(void) {
    enum { kRegions = 1000, kApart = 1024 };
    static long cells[kRegions][kApart];
    MPI_Aint ours[kRegions], theirs[kRegions];
    long values[kRegions];
    MPI_Win window;
    MPI_Datatype scattered;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int i = 0; i < kRegions; ++i) {
        MPI_Win_attach(window, cells[i], sizeof(long));
        MPI_Get_address(cells[i], &ours[i]);
        values[i] = i + job.rank;
    }
    MPI_Sendrecv(ours, kRegions, MPI_AINT, rank_after(-1), 0, theirs, kRegions, MPI_AINT,
                 rank_after(1), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Type_create_hindexed_block(kRegions, 1, theirs, MPI_LONG, &scattered);
    MPI_Type_commit(&scattered);
    MPI_Win_fence(0, window);
    MPI_Put(values, kRegions, MPI_LONG, rank_after(1), 0, 1, scattered, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < kRegions; ++i) {
        CHECK(cells[i][0] == i + rank_after(-1), "region %d holds %ld", i, cells[i][0]);
        MPI_Win_detach(window, cells[i]);
    }
    MPI_Type_free(&scattered);
    MPI_Win_free(&window);
}

static void misaligned(void) {
    TestWindow window = open_test_window(kCreated, 64);
    const int64_t zero = 0, five = 5;
    int64_t old = -1;
    MPI_Win_lock(MPI_LOCK_SHARED, rank_after(1), 0, window.handle);
    MPI_Compare_and_swap(&five, &zero, &old, MPI_INT64_T, rank_after(1), 4, window.handle);
    MPI_Win_unlock(rank_after(1), window.handle);
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(old == 0 && memcmp(window.memory + 4, &five, sizeof five) == 0, "the swap went wrong");
    close_test_window(&window);
}

static void read_only(void) {
    enum { kBytes = 64 * kKiB };
    static char got[2][kBytes];
    char* pages = map_pages(kBytes);
    MPI_Win window;
    fill_payload(pages, kBytes, key_of(job.rank, 0, 0));
    mprotect(pages, kBytes, PROT_READ);
    MPI_Win_create(pages, kBytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(MPI_MODE_NOPUT, window);
    MPI_Get(got[0], kBytes, MPI_BYTE, rank_after(1), 0, kBytes, MPI_BYTE, window);
    MPI_Get_accumulate(NULL, 0, MPI_LONG, got[1], kBytes / 8, MPI_LONG, rank_after(1), 0,
                       kBytes / 8, MPI_LONG, MPI_NO_OP, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < 2; ++i) check_payload(got[i], kBytes, key_of(rank_after(1), 0, 0));
    MPI_Win_free(&window);
    munmap(pages, kBytes);
}

// More than the usual locked-memory limit, and than may be in flight.
static void large(void) {
    enum { kBytes = 8 * kMiB };
    char* local = allocate(kBytes);
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) {
        TestWindow window = open_test_window(kind, kBytes);
        const int target = rank_after(1);
        const MPI_Aint at = window.starts[target];
        fill_payload(local, kBytes, key_of(job.rank, kind, 0));
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.handle);
        MPI_Put(local, kBytes, MPI_BYTE, target, at, kBytes, MPI_BYTE, window.handle);
        MPI_Win_flush(target, window.handle);
        poison(local, kBytes);
        MPI_Get(local, kBytes, MPI_BYTE, target, at, kBytes, MPI_BYTE, window.handle);
        MPI_Win_unlock(target, window.handle);
        check_payload(local, kBytes, key_of(job.rank, kind, 0));
        MPI_Barrier(MPI_COMM_WORLD);
        check_payload(window.memory, kBytes, key_of(rank_after(-1), kind, 0));
        close_test_window(&window);
    }
    free(local);
}

static uint64_t messages_sent(void) {
    return read_counter("ring_messages") + read_counter("send_messages");
}

// The job is MPI_THREAD_FUNNELED, as a coarray program is, which does this for every element.
static void one_message_epochs(void) {
    enum { kRounds = 100 };
    TestWindow window = open_test_window(kCreated, sizeof(long));
    const int target = job.size - 1;
    const uint64_t before = messages_sent() + read_counter("datagram_messages");
    const uint64_t transfers = read_counter("put_bytes") + read_counter("get_bytes");
    for (long round = 0, got = -1; job.rank == 0 && round < kRounds; ++round) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.handle);
        MPI_Put(&round, 1, MPI_LONG, target, 0, 1, MPI_LONG, window.handle);
        MPI_Win_unlock(target, window.handle);
        MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window.handle);
        MPI_Get(&got, 1, MPI_LONG, target, 0, 1, MPI_LONG, window.handle);
        MPI_Win_unlock(target, window.handle);
        CHECK(got == round, "got %ld in round %ld", got, round);
    }
    const uint64_t sent = messages_sent() + read_counter("datagram_messages") - before;
    CHECK(sent < 3 * kRounds, "%d epochs took %d messages", 2 * kRounds, (int)sent);
    CHECK(read_counter("put_bytes") + read_counter("get_bytes") == transfers, "they took RDMA");
    close_test_window(&window);
}

static void many_blocks(void) {
    enum { kBlocks = 5000, kBlock = 16, kStride = 32, kRounds = 3 };
    static int ones[kBlocks * kBlock];
    TestWindow window = open_test_window(kCreated, sizeof(int) * kBlocks * kStride);
    MPI_Datatype blocks;
    MPI_Type_vector(kBlocks, kBlock, kStride, MPI_INT, &blocks);
    MPI_Type_commit(&blocks);
    for (int i = 0; i < COUNT_OF(ones); ++i) ones[i] = 1;
    const uint64_t before = messages_sent() + read_counter("put_messages");
    MPI_Win_lock_all(0, window.handle);
    for (int round = 0; round < kRounds; ++round)
        MPI_Accumulate(ones, COUNT_OF(ones), MPI_INT, rank_after(1), 0, 1, blocks, MPI_SUM,
                       window.handle);
    MPI_Win_unlock_all(window.handle);
    const uint64_t sent = messages_sent() + read_counter("put_messages") - before;
    CHECK(sent < kRounds * kBlocks / 4, "the blocks were not packed: %d messages", (int)sent);
    MPI_Barrier(MPI_COMM_WORLD);
    const int* sums = (const int*)window.memory;
    for (int i = 0; i < kBlocks * kStride; ++i)
        CHECK(sums[i] == (i % kStride < kBlock ? kRounds : 0), "element %d is %d", i, sums[i]);
    MPI_Type_free(&blocks);
    close_test_window(&window);
}

// A dynamic window's target finds the fault, so the error may come from the flush.
static int flushed(int code, int target, MPI_Win window) {
    const int later = MPI_Win_flush(target, window);
    return code != MPI_SUCCESS ? code : later;
}

static void refuse_ranges(const TestWindow* window, int target, int bytes, char* local) {
    MPI_Win win = window->handle;
    const MPI_Aint start = window->starts[target];
    const MPI_Aint end = start + bytes;
    MPI_Datatype backwards;
    MPI_Type_vector(2, 1, -1, MPI_LONG, &backwards);
    MPI_Type_commit(&backwards);
#define EXPECT_RANGE(call) EXPECT_CLASS(MPI_ERR_RMA_RANGE, flushed(call, target, win))
    MPI_Win_lock(MPI_LOCK_SHARED, target, 0, win);
    EXPECT_RANGE(MPI_Put(local, 8, MPI_BYTE, target, end - 7, 8, MPI_BYTE, win));
    EXPECT_RANGE(MPI_Put(local, bytes, MPI_BYTE, target, end, bytes, MPI_BYTE, win));
    EXPECT_RANGE(MPI_Get(local, bytes, MPI_BYTE, target, end, bytes, MPI_BYTE, win));
    EXPECT_RANGE(MPI_Put(local, 2, MPI_LONG, target, start, 1, backwards, win));
    EXPECT_RANGE(MPI_Put(local, 8, MPI_BYTE, target, INT64_MAX - 3, 8, MPI_BYTE, win));
    EXPECT_RANGE(MPI_Accumulate(local, 1, MPI_INT, target, end, 1, MPI_INT, MPI_SUM, win));
    EXPECT_RANGE(MPI_Fetch_and_op(local, local + 8, MPI_LONG, target, end, MPI_SUM, win));
    MPI_Request request = MPI_REQUEST_NULL;
    int code = MPI_Rget(local, 8, MPI_BYTE, target, end, 8, MPI_BYTE, win, &request);
    EXPECT_RANGE(code != MPI_SUCCESS ? code : MPI_Wait(&request, MPI_STATUS_IGNORE));
    check_poison(local, bytes);
    EXPECT_CLASS(MPI_SUCCESS, MPI_Get(local, 8, MPI_BYTE, target, end - 8, 8, MPI_BYTE, win));
    EXPECT_CLASS(MPI_SUCCESS, MPI_Win_unlock(target, win));
    CHECK(memcmp(local, &(long){0}, 8) == 0, "the window does not work after an error");
    MPI_Type_free(&backwards);
}

static void bad_range(void) {
    enum { kBytes = 64 * kKiB };
    static char local[kBytes];
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) {
        TestWindow window = open_test_window(kind, kBytes);
        MPI_Win_set_errhandler(window.handle, MPI_ERRORS_RETURN);
        for (int target = 0; target < job.size; ++target) {
            poison(local, kBytes);
            refuse_ranges(&window, target, kBytes, local);
        }
        MPI_Barrier(MPI_COMM_WORLD);
        for (int i = 0; i < kBytes; ++i) CHECK(window.memory[i] == 0, "byte %d was written", i);
        close_test_window(&window);
    }
}

static void detached(void) {
    enum { kBytes = 256 * kKiB };
    static char local[kBytes];
    TestWindow window = open_test_window(kDynamic, kBytes);
    MPI_Win win = window.handle;
    const int target = rank_after(1);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    EXPECT_CLASS(MPI_ERR_RMA_ATTACH, MPI_Win_attach(win, window.memory + 8, 8));
    EXPECT_CLASS(MPI_ERR_RMA_ATTACH, MPI_Win_detach(win, window.memory + 8));
    for (int round = 0; round < 3; ++round) {
        const bool attached = round != 1;
        fill_payload(local, kBytes, round);
        MPI_Barrier(MPI_COMM_WORLD);
        for (int bytes = 8; bytes <= kBytes; bytes += kBytes - 8) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, win);
            MPI_Put(local, bytes, MPI_BYTE, target, window.starts[target], bytes, MPI_BYTE, win);
            EXPECT_CLASS(attached ? MPI_SUCCESS : MPI_ERR_RMA_RANGE, MPI_Win_unlock(target, win));
        }
        MPI_Barrier(MPI_COMM_WORLD);
        check_payload(window.memory, kBytes, attached ? round : 0);
        if (round == 0) EXPECT_CLASS(MPI_SUCCESS, MPI_Win_detach(win, window.memory));
        if (round == 1) EXPECT_CLASS(MPI_SUCCESS, MPI_Win_attach(win, window.memory, kBytes));
    }
    close_test_window(&window);
}

static void bad_epoch(void) {
    TestWindow window = open_test_window(kCreated, 8);
    MPI_Win win = window.handle;
    const int next = rank_after(1);
    long word = 0;
    int ended = 0;
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
#define EXPECT_SYNC(call) EXPECT_CLASS(MPI_ERR_RMA_SYNC, call)
    EXPECT_SYNC(MPI_Put(&word, 1, MPI_LONG, next, 0, 1, MPI_LONG, win));
    EXPECT_SYNC(MPI_Win_unlock(next, win));
    EXPECT_SYNC(MPI_Win_unlock_all(win));
    EXPECT_SYNC(MPI_Win_flush(next, win));
    EXPECT_SYNC(MPI_Win_flush_all(win));
    EXPECT_SYNC(MPI_Win_complete(win));
    EXPECT_SYNC(MPI_Win_wait(win));
    EXPECT_SYNC(MPI_Win_test(win, &ended));
    EXPECT_CLASS(MPI_ERR_RMA_FLAVOR, MPI_Win_attach(win, &word, sizeof word));

    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win);
    EXPECT_SYNC(MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win));
    EXPECT_SYNC(MPI_Win_lock_all(0, win));
    EXPECT_SYNC(MPI_Win_fence(0, win));
    EXPECT_SYNC(MPI_Win_start(MPI_GROUP_EMPTY, 0, win));
    EXPECT_SYNC(MPI_Get(&word, 1, MPI_LONG, job.rank, 0, 1, MPI_LONG, win));
    EXPECT_CLASS(MPI_ERR_RANK, MPI_Win_flush(job.size, win));
    EXPECT_CLASS(MPI_ERR_TRUNCATE, MPI_Put(&word, 8, MPI_BYTE, next, 0, 4, MPI_BYTE, win));
    EXPECT_CLASS(MPI_ERR_OP, MPI_Fetch_and_op(&word, &word, MPI_DOUBLE, next, 0, MPI_BXOR, win));
    EXPECT_CLASS(MPI_SUCCESS, MPI_Win_unlock(next, win));

    MPI_Win_start(MPI_GROUP_EMPTY, 0, win);
    EXPECT_SYNC(MPI_Put(&word, 1, MPI_LONG, next, 0, 1, MPI_LONG, win));
    EXPECT_SYNC(MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win));
    EXPECT_CLASS(MPI_SUCCESS, MPI_Win_complete(win));
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    EXPECT_SYNC(MPI_Put(&word, 1, MPI_LONG, next, 0, 1, MPI_LONG, win));
    close_test_window(&window);
}

static void expect_hint(MPI_Win window, const char* key, const char* expected) {
    MPI_Info info;
    char value[64] = "";
    int found = 0;
    MPI_Win_get_info(window, &info);
#if MPI_VERSION >= 4
    MPI_Info_get_string(info, key, &(int){sizeof value}, value, &found);
#else
    MPI_Info_get(info, key, sizeof value - 1, value, &found);
#endif
    CHECK(strcmp(value, expected) == 0, "%s is '%s', not '%s'", key, value, expected);
    MPI_Info_free(&info);
}

static void hints(void) {
    MPI_Info info;
    MPI_Win window;
    char* memory = NULL;
    MPI_Info_create(&info);
    MPI_Info_set(info, "accumulate_ordering", "none");
    MPI_Info_set(info, "openib_adapter_atomics", job.rank == 0 ? "true" : "false");
    MPI_Info_set(info, "mpi_minimum_memory_alignment", "65536");
    MPI_Win_allocate(job.rank, 1, info, MPI_COMM_WORLD, &memory, &window);
    expect_hint(window, "accumulate_ordering", "none");
    expect_hint(window, "no_locks", "false");
    expect_hint(window, "openib_adapter_atomics", "false");
    CHECK(OMPI_MAJOR_VERSION == 4 || (uintptr_t)memory % 65536 == 0, "the memory is not aligned");
    MPI_Win_free(&window);
    MPI_Info_free(&info);
}

// One window is freed with its lock held, and the job ends with others that were never freed, in
// the middle of an epoch or after one whose operations needed no reply.
static void abandoned(void) {
    TestWindow left = open_test_window(kAllocated, 8);
    TestWindow locked = open_test_window(kCreated, 8);
    TestWindow left_locked = open_test_window(kCreated, 8);
    TestWindow posted = open_test_window(kCreated, 8);
    const long one = 1;
    MPI_Win_lock_all(0, locked.handle);
    MPI_Accumulate(&one, 1, MPI_LONG, rank_after(1), 0, 1, MPI_LONG, MPI_SUM, locked.handle);
    MPI_Win_free(&locked.handle);
    CHECK(*(long*)locked.memory == 1, "freeing the window lost an operation");
    MPI_Win_fence(0, left.handle);

    MPI_Win_lock_all(0, left_locked.handle);
    MPI_Accumulate(&one, 1, MPI_LONG, rank_after(1), 0, 1, MPI_LONG, MPI_SUM, left_locked.handle);
    MPI_Win_flush_all(left_locked.handle);

    MPI_Group all;
    MPI_Win_get_group(posted.handle, &all);
    MPI_Win_post(all, 0, posted.handle);
    MPI_Win_start(all, 0, posted.handle);
    MPI_Accumulate(&one, 1, MPI_LONG, rank_after(1), 0, 1, MPI_LONG, MPI_SUM, posted.handle);
    MPI_Win_complete(posted.handle);
    MPI_Win_wait(posted.handle);
    MPI_Group_free(&all);
    CHECK(*(long*)posted.memory == 1, "the operation was not complete");
}

const Test kWindowEdgeTests[] = {
    {"windows.every_operation", every_operation, 0},
    {"windows.derived", derived, 0},
    {"windows.many_regions", many_regions, 0},
    {"windows.misaligned", misaligned, 0},
    {"windows.read_only", read_only, 0},
    {"windows.large", large, kByName},
    {"windows.one_message_epochs", one_message_epochs, kByName},
    {"windows.many_blocks", many_blocks, 0},
    {"windows.bad_range", bad_range, 0},
    {"windows.detached", detached, 0},
    {"windows.bad_epoch", bad_epoch, 0},
    {"windows.hints", hints, 0},
    {"windows.abandoned", abandoned, 0},
    {0},
};
