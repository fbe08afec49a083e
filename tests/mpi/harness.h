// What every MPI test program shares: failure reports, checked payloads and counters.
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define CHECK(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))

enum { kKiB = 1024, kMiB = 1024 * 1024, kPage = 4096 };

// One size for each protocol: inline, ring, send, largest eager, several fragments, rendezvous.
enum { kProtocolSizeCount = 8, kLargestProtocolSize = kMiB + 13 };
extern const int kProtocolSizes[kProtocolSizeCount];

typedef enum { kLight, kNormal, kFull } Effort;
typedef enum { kGpuNone, kGpuLeaders, kGpuFollowers, kGpuAll, kGpuManaged, kGpuPooled } GpuRanks;

typedef struct {
    int rank;
    int size;
    Effort effort;
    GpuRanks gpu;
    uint64_t seed;
    double seconds;         // for tests that run by the clock; 0 means their own default
    const char* stop_file;  // ends such a test once it exists
    const char* test;       // named in failure reports
    const char* skipped;    // why the running test could not run
} Job;
extern Job job;

// Starts MPI, sends nothing, and fills in the job's rank and size.
void start_job(int thread_level);
void finish_job(void);
__attribute__((noreturn, format(printf, 1, 2))) void fail(const char* format, ...);
int by_effort(int light, int normal, int full);

// Ranks pair up across the two halves of the job, so that a pair spans two hosts.
// The last rank of an odd job gets MPI_PROC_NULL.
int partner(void);
bool leads_pair(void);
int rank_after(int steps);

void* allocate(size_t bytes);
void* map_pages(size_t bytes);
double now(void);
void sleep_seconds(double seconds);

// Buffers that --gpu puts on the GPU, where only the functions for payloads and these may touch
// them.
bool buffers_are_on_gpu(void);
void* allocate_buffer(size_t bytes);
void free_buffer(void* buffer);
void copy_buffer(void* to, const void* from, size_t bytes);
// A buffer's bytes where the processor can use them. Pass the buffer again to keep changes.
void* open_view(const void* buffer, size_t bytes);
void close_view(void* view, void* changed_buffer, size_t bytes);
// Only the pretend GPU counts its copies.
bool gpu_is_real(void);
unsigned long long bytes_copied_by_gpu(void);

// Flags pass through files in $TEST_FLAGS, for ranks that must stay outside MPI. One rank awaits
// each.
void raise_flag(const char* name, int number);
void await_flag(const char* name, int number);

// A payload's bytes depend on the job's seed, on its key and on their position.
uint64_t key_of(uint64_t first, uint64_t second, uint64_t third);
void fill_payload(void* buffer, size_t bytes, uint64_t key);
void check_payload(const void* buffer, size_t bytes, uint64_t key);
void poison(void* buffer, size_t bytes);
void check_poison(const void* buffer, size_t bytes);
void check_status(const MPI_Status* status, int source, int tag, int bytes);
// Gives whether the request was cancelled.
bool cancel_and_wait(MPI_Request* request);

// Blocking transfers of one payload from and into a buffer of their own.
void send_payload(int bytes, uint64_t key, int peer, int tag, MPI_Comm comm);
void receive_payload(int bytes, uint64_t key, int peer, int tag, MPI_Comm comm);
// Both ranks call this, each naming the other.
void exchange_payloads(int bytes, int round, int peer, MPI_Comm comm);
// Sends one payload to the partner from the buffer, and receives one into it.
void bounce_through(void* buffer, int bytes, int round);
// Collective. Every rank adds to every rank's part of a new window.
void count_in_window(MPI_Comm comm);

// MPI_T counts from when it is asked to, so start_job calls this.
void start_counters(void);
void stop_counters(void);
// The transport's MPI_T variable btl_openib_NAME on this rank. Fails if there is none.
unsigned long long read_counter(const char* name);
// These are collective, and sum over the communicator. Names are separated by commas.
void expect_counters(const char* names, bool nonzero, MPI_Comm comm);
void print_counters(MPI_Comm comm);
