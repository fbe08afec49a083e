// What is particular to buffers on a GPU. The other tests use such buffers too, with --gpu.
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "tests/mpi/tests.h"
#include "tests/mpi/window_types.h"

enum { kLarge = 9 * kMiB + 5 };

// The pretend GPU gives the same address each time, with other pages behind it.
static void reused_address(void) {
    const void* first = NULL;
    for (int round = 0; round < by_effort(6, 24, 100); ++round) {
        const int bytes = round % 3 == 2 ? 70000 : kLargestProtocolSize;
        char* buffer = allocate_buffer(bytes);
        if (round == 0) first = buffer;
        CHECK(!buffers_are_on_gpu() || gpu_is_real() || buffer == first,
              "the GPU gave a new address");
        bounce_through(buffer, bytes, round);
        bounce_through(buffer + 1, bytes - 2, round);
        free_buffer(buffer);
    }
}

// More than the staging buffers hold, in several messages at once and both ways.
static void many_large(void) {
    enum { kMessages = 5 };
    char* out[kMessages];
    char* in[kMessages];
    MPI_Request requests[2 * kMessages];
    for (int i = 0; i < kMessages; ++i) {
        out[i] = allocate_buffer(kLarge);
        in[i] = allocate_buffer(kLarge);
        fill_payload(out[i], kLarge, key_of(job.rank, i, 0));
        MPI_Isend(out[i], kLarge, MPI_BYTE, rank_after(1), i, MPI_COMM_WORLD, &requests[i]);
    }
    for (int i = kMessages - 1; i >= 0; --i) {
        MPI_Irecv(in[i], kLarge, MPI_BYTE, rank_after(-1), i, MPI_COMM_WORLD,
                  &requests[kMessages + i]);
    }
    MPI_Waitall(COUNT_OF(requests), requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < kMessages; ++i) {
        check_payload(in[i], kLarge, key_of(rank_after(-1), i, 0));
        free_buffer(in[i]);
        free_buffer(out[i]);
    }
}

// Rank 1 asks for all of rank 0's staging buffers, and then leaves MPI until rank 2 has its
// message.
static void absent_reader(void) {
    CHECK(job.size == 3, "this test needs three ranks");
    char* buffer = allocate_buffer(kLarge);
    fill_payload(buffer, kLarge, key_of(job.rank, 0, 0));
    for (int other = 0; other < job.size; ++other) {
        if (other != job.rank) exchange_payloads(100000, 0, other, MPI_COMM_WORLD);
    }
    MPI_Request request;
    if (job.rank == 0) {
        MPI_Isend(buffer, kLarge, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &request);
        await_flag("asked", 0);
        MPI_Send(buffer, kLarge, MPI_BYTE, 2, 1, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else if (job.rank == 1) {
        MPI_Probe(0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(buffer, kLarge, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &request);
        sleep_seconds(0.2);
        raise_flag("asked", 0);
        await_flag("served", 0);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(buffer, kLarge, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        raise_flag("served", 0);
    }
    check_payload(buffer, kLarge, key_of(0, 0, 0));
    free_buffer(buffer);
}

// Gives how many bytes the GPU copied here for one large message each way.
static unsigned long long copies_for_large_messages(void) {
    char* buffer = allocate_buffer(kLarge);
    const unsigned long long before = bytes_copied_by_gpu();
    bounce_through(buffer, kLarge, 0);
    free_buffer(buffer);
    return bytes_copied_by_gpu() - before;
}

static void check_copies(unsigned long long copied, unsigned long long expected) {
    if (gpu_is_real()) job.skipped = "only the pretend GPU counts its copies";
    CHECK(gpu_is_real() || copied == expected, "the GPU copied %llu bytes", copied);
}

static void copies_once(void) {
    check_copies(copies_for_large_messages(), buffers_are_on_gpu() ? 2ULL * kLarge : 0);
}

static void copies_nothing(void) { check_copies(copies_for_large_messages(), 0); }

// Each rank puts into the next one's window and gets it back, at the same address in each round.
// Gives how many bytes the GPU copied here.
static unsigned long long copies_for_windows(void) {
    const int sizes[] = {1, 100, 5000, 40000, kLarge};
    const int target = rank_after(1);
    unsigned long long copied = 0;
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) {
        TestWindow window = open_test_window(kind, kLarge);
        char* buffer = allocate_buffer(kLarge);
        for (int i = 0; i < COUNT_OF(sizes); ++i) {
            const int bytes = sizes[i];
            const unsigned long long before = bytes_copied_by_gpu();
            fill_payload(buffer, bytes, key_of(job.rank, kind, i));
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.handle);
            MPI_Put(buffer, bytes, MPI_BYTE, target, window.starts[target], bytes, MPI_BYTE,
                    window.handle);
            MPI_Win_flush(target, window.handle);
            poison(buffer, bytes);
            MPI_Get(buffer, bytes, MPI_BYTE, target, window.starts[target], bytes, MPI_BYTE,
                    window.handle);
            MPI_Win_unlock(target, window.handle);
            MPI_Barrier(MPI_COMM_WORLD);
            check_payload(buffer, bytes, key_of(job.rank, kind, i));
            check_payload(window.memory, bytes, key_of(rank_after(-1), kind, i));
            if (bytes == kLarge && kind != kAllocated) copied += bytes_copied_by_gpu() - before;
            MPI_Barrier(MPI_COMM_WORLD);
        }
        free_buffer(buffer);
        close_test_window(&window);
    }
    return copied;
}

static void windows(void) { copies_for_windows(); }

static void windows_copy_nothing(void) { check_copies(copies_for_windows(), 0); }

static unsigned long long cuda_copy_calls(void) {
    unsigned long long (*count)(void) = dlsym(RTLD_DEFAULT, "softgpu_cuda_copy_calls");
    return count ? count() : 0;
}

// Every other word, at both ends of an accumulate and of a get. Only the pretend CUDA driver
// counts the copies.
static void strided_windows(void) {
    enum { kBlocks = 20000, kBytes = 2 * kBlocks * sizeof(int) };
    MPI_Datatype words;
    MPI_Type_vector(kBlocks, 1, 2, MPI_INT, &words);
    MPI_Type_commit(&words);
    TestWindow window = open_test_window(kCreated, kBytes);
    int* buffer = allocate_buffer(kBytes);
    int* numbers = allocate(kBytes);
    for (int i = 0; i < 2 * kBlocks; ++i) numbers[i] = i;
    copy_buffer(window.memory, numbers, kBytes);
    copy_buffer(buffer, numbers, kBytes);

    const int target = rank_after(1);
    const unsigned long long before = cuda_copy_calls();
    MPI_Win_fence(0, window.handle);
    MPI_Accumulate(buffer, 1, words, target, window.starts[target], 1, words, MPI_SUM,
                   window.handle);
    MPI_Win_fence(0, window.handle);
    MPI_Get(buffer, 1, words, target, window.starts[target], 1, words, window.handle);
    MPI_Win_fence(0, window.handle);
    const unsigned long long calls = cuda_copy_calls() - before;
    CHECK(gpu_is_real() || (calls != 0 && calls < kBlocks / 100), "%llu copies", calls);

    const void* const ends[] = {buffer, window.memory};
    for (int end = 0; end < COUNT_OF(ends); ++end) {
        copy_buffer(numbers, ends[end], kBytes);
        for (int i = 0; i < 2 * kBlocks; ++i)
            CHECK(numbers[i] == (i % 2 == 0 ? 2 * i : i), "word %d is %d", i, numbers[i]);
    }
    free(numbers);
    free_buffer(buffer);
    close_test_window(&window);
    MPI_Type_free(&words);
}

// Needs Open MPI's coll/cuda.
static void reductions(void) {
    enum { kCount = 300000, kBytes = kCount * sizeof(int) };
    int* numbers = allocate(kBytes);
    int* own = allocate_buffer(kBytes);
    int* sums = allocate_buffer(kBytes);
    for (int i = 0; i < kCount; ++i) numbers[i] = i + job.rank;
    copy_buffer(own, numbers, kBytes);
    MPI_Allreduce(own, sums, kCount, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    copy_buffer(numbers, sums, kBytes);
    for (int i = 0; i < kCount; ++i)
        CHECK(numbers[i] == job.size * i + job.size * (job.size - 1) / 2, "sum %d is wrong", i);
    free_buffer(sums);
    free_buffer(own);
    free(numbers);
}

static void* wait_for_both(void* requests) {
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    return NULL;
}

// All progress is made by a thread that has never used the GPU.
static void other_thread(void) {
    char* out = allocate_buffer(kLarge);
    char* in = allocate_buffer(kLarge);
    fill_payload(out, kLarge, key_of(job.rank, 0, 0));
    MPI_Request requests[2];
    MPI_Irecv(in, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(out, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, &requests[1]);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, wait_for_both, requests) == 0, "no thread");
    pthread_join(thread, NULL);
    check_payload(in, kLarge, key_of(partner(), 0, 0));
    free_buffer(in);
    free_buffer(out);
}

// What cudaDeviceReset does. It must be the last test, and MPI_Finalize must stay silent.
static void reset(void) {
    copies_for_large_messages();
    int (*reset_gpu)(int) = dlsym(RTLD_DEFAULT, "cuDevicePrimaryCtxReset_v2");
    CHECK(reset_gpu != NULL && reset_gpu(0) == 0, "cannot reset the GPU");
}

// For a GPU that holds one such allocation, but not two. Between the two, MPI is not called.
static void reallocate_within(double seconds) {
    const size_t bytes = (size_t)2048 * kMiB;
    char* buffer = allocate_buffer(bytes);
    bounce_through(buffer, kLarge, 0);
    free_buffer(buffer);
    void* (*try_allocate)(size_t) = dlsym(RTLD_DEFAULT, "softgpu_malloc");
    for (const double end = now() + seconds; (buffer = try_allocate(bytes)) == NULL;) {
        CHECK(now() < end, "the memory that was freed is still in use");
        sleep_seconds(0.005);
    }
    bounce_through(buffer, kLarge, 1);
    free_buffer(buffer);
}

static void freed_at_once(void) { reallocate_within(0); }
static void freed_soon(void) { reallocate_within(20); }

// One registration serves many messages, however large their allocation.
static void registered_once(void) {
    char* buffer = allocate_buffer((size_t)2048 * kMiB);
    const unsigned long long before = read_counter("gpu_registrations");
    for (int round = 0; round < 3; ++round) {
        bounce_through(buffer, kMiB, round);
        sleep_seconds(0.03);  // long enough for a search for freed memory
    }
    const unsigned long long made = read_counter("gpu_registrations") - before;
    CHECK(made == 1, "%llu registrations were made", made);
    free_buffer(buffer);
}

static void remapped(void) {
    void* (*allocate_mapped)(size_t) = dlsym(RTLD_DEFAULT, "softgpu_malloc_mapped");
    int (*remap)(void*) = dlsym(RTLD_DEFAULT, "softgpu_remap");
    char* buffer = allocate_mapped(kMiB);
    for (int round = 0; round < 3; ++round) {
        bounce_through(buffer, kMiB, round);
        CHECK(remap(buffer) == 0, "cannot remap the buffer");
    }
    free_buffer(buffer);
}

// Data that is passed with an address outside its allocation.
typedef enum { kWhole, kWithGaps, kWholeFromHost, kGapsFromHost, kPartlyOnHost, kShapes } Shape;
enum { kBlocks = 3, kGap = 64 };

typedef struct {
    char* base;
    MPI_Datatype type;
    int block_bytes;
    char* blocks[kBlocks];
    char* buffer;
    char* on_host;
} Displaced;

static Displaced displace(Shape shape, int block_bytes) {
    static char anchor;
    const size_t stride = block_bytes + (shape == kWhole || shape == kWholeFromHost ? 0 : kGap);
    Displaced data = {
        .base = shape == kWholeFromHost || shape == kGapsFromHost ? &anchor : MPI_BOTTOM,
        .block_bytes = block_bytes,
        .buffer = allocate_buffer(kBlocks * stride),
        .on_host = allocate(kBlocks * stride)};
    MPI_Aint displacements[kBlocks];
    for (int i = 0; i < kBlocks; ++i) {
        data.blocks[i] =
            (shape == kPartlyOnHost && i != 1 ? data.on_host : data.buffer) + i * stride;
        displacements[i] = (MPI_Aint)data.blocks[i] - (MPI_Aint)data.base;
    }
    MPI_Type_create_hindexed_block(kBlocks, block_bytes, displacements, MPI_BYTE, &data.type);
    MPI_Type_commit(&data.type);
    return data;
}

static void fill_displaced(const Displaced* data, int rank, int step) {
    for (int i = 0; i < kBlocks; ++i)
        fill_payload(data->blocks[i], data->block_bytes, key_of(rank, step, i));
}

static void check_displaced(const Displaced* data, int rank, int step) {
    for (int i = 0; i < kBlocks; ++i)
        check_payload(data->blocks[i], data->block_bytes, key_of(rank, step, i));
}

static void for_each_displaced(void (*run)(const Displaced* out, const Displaced* in)) {
    const int sizes[] = {8, 3000, 200000};
    for (Shape shape = 0; shape < kShapes; ++shape) {
        for (int i = 0; i < COUNT_OF(sizes); ++i) {
            Displaced both[] = {displace(shape, sizes[i]), displace(shape, sizes[i])};
            run(&both[0], &both[1]);
            for (Displaced* data = both; data != both + 2; ++data) {
                MPI_Type_free(&data->type);
                free_buffer(data->buffer);
                free(data->on_host);
            }
        }
    }
}

static void send_displaced(const Displaced* out, const Displaced* in) {
    int (*const sends[])(const void*, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend,
                                                                                MPI_Bsend};
    const int next = rank_after(1);
    int attached_bytes = kBlocks * out->block_bytes + MPI_BSEND_OVERHEAD + kPage;
    void* attached = allocate(attached_bytes);
    MPI_Buffer_attach(attached, attached_bytes);
    MPI_Request requests[2];
    int step = 0;
    for (; step < COUNT_OF(sends); ++step) {
        fill_displaced(out, job.rank, step);
        MPI_Irecv(in->base, 1, in->type, MPI_ANY_SOURCE, step, MPI_COMM_WORLD, &requests[0]);
        sends[step](out->base, 1, out->type, next, step, MPI_COMM_WORLD);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        check_displaced(in, rank_after(-1), step);
    }
    MPI_Buffer_detach(&attached, &attached_bytes);
    free(attached);

    MPI_Recv_init(in->base, 1, in->type, rank_after(-1), step, MPI_COMM_WORLD, &requests[0]);
    MPI_Send_init(out->base, 1, out->type, next, step, MPI_COMM_WORLD, &requests[1]);
    for (const int end = step + 2; step < end; ++step) {
        fill_displaced(out, job.rank, step);
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        check_displaced(in, rank_after(-1), step);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);

    fill_displaced(out, job.rank, step);
    MPI_Bcast(out->base, 1, out->type, 0, MPI_COMM_WORLD);
    check_displaced(out, 0, step);
}

// None of these passes through a transport.
static void copy_displaced(const Displaced* out, const Displaced* in) {
    const int bytes = kBlocks * out->block_bytes;
    char* packed = allocate(bytes);
    int packed_to = 0;
    int unpacked_to = 0;
    fill_displaced(out, job.rank, 0);
    MPI_Pack(out->base, 1, out->type, packed, bytes, &packed_to, MPI_COMM_SELF);
    MPI_Unpack(packed, bytes, &unpacked_to, in->base, 1, in->type, MPI_COMM_SELF);
    check_displaced(in, job.rank, 0);
    free(packed);

    fill_displaced(out, job.rank, 1);
    MPI_Sendrecv(out->base, 1, out->type, 0, 0, in->base, 1, in->type, 0, 0, MPI_COMM_SELF,
                 MPI_STATUS_IGNORE);
    check_displaced(in, job.rank, 1);

    fill_displaced(out, job.rank, 2);
    MPI_Gather(out->base, 1, out->type, in->base, 1, in->type, 0, MPI_COMM_SELF);
    check_displaced(in, job.rank, 2);

    // Open MPI has another way for one datatype at both ends.
    if (out->blocks[0] != out->buffer) return;
    const MPI_Aint shift = (MPI_Aint)in->buffer - (MPI_Aint)out->buffer;
    fill_displaced(out, job.rank, 3);
    MPI_Gather(out->base, 1, out->type, (void*)((MPI_Aint)out->base + shift), 1, out->type, 0,
               MPI_COMM_SELF);
    check_displaced(in, job.rank, 3);
}

static void put_displaced(const Displaced* out, const Displaced* in) {
    const int bytes = kBlocks * out->block_bytes;
    const int target = rank_after(1);
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) {
        TestWindow window = open_test_window(kind, bytes);
        const MPI_Aint start = window.starts[target];
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.handle);
        fill_displaced(out, kind, 0);
        MPI_Put(out->base, 1, out->type, target, start, bytes, MPI_BYTE, window.handle);
        MPI_Win_flush(target, window.handle);
        fill_displaced(out, kind, 1);
        MPI_Get_accumulate(out->base, 1, out->type, in->base, 1, in->type, target, start, bytes,
                           MPI_BYTE, MPI_REPLACE, window.handle);
        MPI_Win_flush(target, window.handle);
        check_displaced(in, kind, 0);
        MPI_Get(in->base, 1, in->type, target, start, bytes, MPI_BYTE, window.handle);
        MPI_Win_unlock(target, window.handle);
        check_displaced(in, kind, 1);
        close_test_window(&window);
    }
}

static void displaced_messages(void) { for_each_displaced(send_displaced); }
static void displaced_copies(void) { for_each_displaced(copy_displaced); }
static void displaced_windows(void) { for_each_displaced(put_displaced); }

// The job must end with a message.
static void overrun(void) {
    char* buffer = allocate_buffer(leads_pair() ? kMiB : kLarge);
    if (leads_pair()) {
        MPI_Send(buffer, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(buffer, kLarge, MPI_BYTE, partner(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    free_buffer(buffer);
}

// The control for all the others: the process must die.
static void touch(void) {
    volatile char* buffer = allocate_buffer(1);
    *buffer = 1;
    free_buffer((char*)buffer);
}

const Test kGpuTests[] = {
    {"gpu.reused_address", reused_address, kPairs},
    {"gpu.many_large", many_large, 0},
    {"gpu.windows", windows, 0},
    {"gpu.windows_copy_nothing", windows_copy_nothing, kByName},
    {"gpu.strided_windows", strided_windows, kByName},
    {"gpu.absent_reader", absent_reader, kByName},
    {"gpu.copies_once", copies_once, kPairs | kByName},
    {"gpu.copies_nothing", copies_nothing, kPairs | kByName},
    {"gpu.reductions", reductions, kByName},
    {"gpu.other_thread", other_thread, kPairs | kByName},
    {"gpu.reset", reset, kPairs | kByName},
    {"gpu.freed_at_once", freed_at_once, kPairs | kByName},
    {"gpu.freed_soon", freed_soon, kPairs | kByName},
    {"gpu.registered_once", registered_once, kPairs | kByName},
    {"gpu.remapped", remapped, kPairs | kByName},
    {"gpu.displaced_messages", displaced_messages, kByName},
    {"gpu.displaced_copies", displaced_copies, kByName},
    {"gpu.displaced_windows", displaced_windows, kByName},
    {"gpu.overrun", overrun, kPairs | kByName},
    {"gpu.touch", touch, kByName},
    {0},
};
