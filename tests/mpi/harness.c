#include "tests/mpi/harness.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { kFlagDeadlineSeconds = 60 };

Job job = {.effort = kNormal, .seed = 1, .test = "start-up"};

void start_job(int thread_level) {
    int provided = 0;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job.size);
    CHECK(provided >= thread_level, "asked for thread level %d, got %d", thread_level, provided);
    setvbuf(stdout, NULL, _IOLBF, 0);
    start_counters();
}

void finish_job(void) {
    stop_counters();
    MPI_Finalize();
}

void fail(const char* format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED %s on rank %d (seed %llu): %s\n", job.test, job.rank,
            (unsigned long long)job.seed, text);
    _exit(1);  // mpirun ends the other ranks
}

int by_effort(int light, int normal, int full) {
    const int choices[] = {[kLight] = light, [kNormal] = normal, [kFull] = full};
    return choices[job.effort];
}

int partner(void) {
    const int half = job.size / 2;
    if (job.rank >= 2 * half) return MPI_PROC_NULL;
    return leads_pair() ? job.rank + half : job.rank - half;
}

bool leads_pair(void) { return job.rank < job.size / 2; }

int rank_after(int steps) { return ((job.rank + steps) % job.size + job.size) % job.size; }

void* allocate(size_t bytes) {
    void* memory = malloc(bytes > 0 ? bytes : 1);
    CHECK(memory != NULL, "cannot allocate %zu bytes", bytes);
    return memory;
}

void* map_pages(size_t bytes) {
    void* pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED, "cannot map %zu bytes: %s", bytes, strerror(errno));
    return pages;
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void sleep_seconds(double seconds) {
    struct timespec left = {.tv_sec = (time_t)seconds};
    left.tv_nsec = (long)((seconds - (double)left.tv_sec) * 1e9);
    while (nanosleep(&left, &left) != 0 && errno == EINTR) continue;
}

static void flag_path(char path[PATH_MAX], const char* name, int number) {
    const char* folder = getenv("TEST_FLAGS");
    const char* job_name = getenv("PMIX_NAMESPACE");
    CHECK(job_name != NULL, "PMIX_NAMESPACE is not set; start this program with mpirun");
    snprintf(path, PATH_MAX, "%s/flag.%s.%s.%s.%d", folder != NULL ? folder : "/tmp", job_name,
             job.test, name, number);
}

void raise_flag(const char* name, int number) {
    char path[PATH_MAX];
    char draft[PATH_MAX];
    flag_path(path, name, number);
    flag_path(draft, "draft", job.rank);
    // Between guests, creating a file fails if its reader removes it at once.
    const int file = open(draft, O_CREAT | O_WRONLY, 0600);
    CHECK(file >= 0 && close(file) == 0 && rename(draft, path) == 0, "cannot create %s: %s", path,
          strerror(errno));
}

void await_flag(const char* name, int number) {
    char path[PATH_MAX];
    flag_path(path, name, number);
    const double deadline = now() + kFlagDeadlineSeconds;
    while (unlink(path) != 0) {
        CHECK(now() < deadline, "waited %d s outside MPI for a peer to report '%s'",
              kFlagDeadlineSeconds, name);
        sleep_seconds(0.002);
    }
}
