// Runs named tests in one MPI job, since starting a job costs more than most tests.
#include <fnmatch.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/mpi/tests.h"

static const char kUsage[] =
    "usage: mpi_tests [OPTION]... TEST...\n"
    "Runs the tests in the order given. TEST is a name, a group (sizes) or a pattern (rma.*lock).\n"
    "Nothing is sent before the first test, so that one makes the first contact.\n"
    "  --list               print the tests; those marked * run only when named in full\n"
    "  --effort LEVEL       light (for emulated guests), normal or full\n"
    "  --seed N             vary the payloads and the random choices\n"
    "  --seconds S          how long traffic.* runs and flow.flood's receiver sleeps\n"
    "  --stop-file FILE     end traffic.* once FILE exists\n"
    "  --gpu RANKS          whose buffers are on the GPU: leaders, followers or all; or all, in\n"
    "                       memory that is managed or (with CUDA) pooled\n"
    "  --threads            ask for MPI_THREAD_MULTIPLE even if no test needs it\n"
    "  --expect A,B         fail unless btl_openib_A and _B, summed over ranks, are nonzero\n"
    "  --expect-zero A,B    fail unless they are zero\n"
    "  --counters           print every sum as 'counter NAME VALUE'\n";

static const Test* const kTables[] = {
    kSizeTests,       kBufferTests,     kDatatypeTests,   kModeTests,        kMatchingTests,
    kFlowTests,       kCollectiveTests, kThreadTests,     kPageTests,        kForkTests,
    kWindowTests,     kAtomicTests,     kTrafficTests,    kFailureTests,     kAccountingTests,
    kMtlTests,        kCrowdTests,      kWindowEdgeTests, kWindowModelTests, kGpuTests,
    kBackgroundTests, kSignalTests,     kWindowLockTests, kHeldTests,        kCacheTests,
};

enum { kMostTests = 512 };

typedef struct {
    const Test* tests[kMostTests];
    int count;
    bool threads;
    bool print_counters;
    const char* nonzero;
    const char* zero;
} Plan;

__attribute__((noreturn)) static void refuse(const char* problem, const char* text) {
    fprintf(stderr, "mpi_tests: %s '%s'\n%s", problem, text, kUsage);
    exit(2);
}

static bool selects(const char* pattern, const Test* test) {
    if (strcmp(pattern, test->name) == 0) return true;
    if (test->traits & kByName) return false;
    const size_t length = strlen(pattern);
    const bool names_group = strncmp(pattern, test->name, length) == 0 && test->name[length] == '.';
    return names_group || fnmatch(pattern, test->name, 0) == 0;
}

static void add_tests(Plan* plan, const char* pattern) {
    const int before = plan->count;
    for (int table = 0; table < COUNT_OF(kTables); ++table) {
        for (const Test* test = kTables[table]; test->name != NULL; ++test) {
            if (!selects(pattern, test)) continue;
            if (plan->count == kMostTests) refuse("too many tests at", pattern);
            plan->tests[plan->count++] = test;
            if (test->traits & kThreads) plan->threads = true;
        }
    }
    if (plan->count == before) refuse("no test matches", pattern);
}

__attribute__((noreturn)) static void list_tests(void) {
    for (int table = 0; table < COUNT_OF(kTables); ++table) {
        for (const Test* test = kTables[table]; test->name != NULL; ++test) {
            printf("%s%s\n", test->name, test->traits & kByName ? " *" : "");
        }
    }
    exit(0);
}

static Effort parse_effort(const char* text) {
    if (strcmp(text, "light") == 0) return kLight;
    if (strcmp(text, "normal") == 0) return kNormal;
    if (strcmp(text, "full") == 0) return kFull;
    refuse("unknown effort", text);
}

static GpuRanks parse_gpu(const char* text) {
    if (strcmp(text, "leaders") == 0) return kGpuLeaders;
    if (strcmp(text, "followers") == 0) return kGpuFollowers;
    if (strcmp(text, "all") == 0) return kGpuAll;
    if (strcmp(text, "managed") == 0) return kGpuManaged;
    if (strcmp(text, "pooled") == 0) return kGpuPooled;
    refuse("unknown ranks", text);
}

static double parse_number(const char* text) {
    char* end = NULL;
    const double number = strtod(text, &end);
    if (end == text || *end != '\0' || number < 0) refuse("bad number", text);
    return number;
}

static void parse_arguments(int argc, char** argv, Plan* plan) {
    static const struct option kOptions[] = {
        {"list", no_argument, NULL, 'l'},
        {"effort", required_argument, NULL, 'e'},
        {"seed", required_argument, NULL, 'r'},
        {"seconds", required_argument, NULL, 's'},
        {"stop-file", required_argument, NULL, 'f'},
        {"gpu", required_argument, NULL, 'g'},
        {"threads", no_argument, NULL, 't'},
        {"expect", required_argument, NULL, 'x'},
        {"expect-zero", required_argument, NULL, 'z'},
        {"counters", no_argument, NULL, 'c'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", kOptions, NULL)) != -1;) {
        if (option == 'l') list_tests();
        if (option == 'e') job.effort = parse_effort(optarg);
        if (option == 'r') job.seed = (uint64_t)parse_number(optarg);
        if (option == 's') job.seconds = parse_number(optarg);
        if (option == 'f') job.stop_file = optarg;
        if (option == 'g') job.gpu = parse_gpu(optarg);
        if (option == 't') plan->threads = true;
        if (option == 'x') plan->nonzero = optarg;
        if (option == 'z') plan->zero = optarg;
        if (option == 'c') plan->print_counters = true;
        if (option == '?') refuse("bad option", argv[optind - 1]);
    }
    if (optind == argc) refuse("no test is named after", argv[argc - 1]);
    for (int i = optind; i < argc; ++i) add_tests(plan, argv[i]);
}

static void run_test(const Test* test) {
    job.test = test->name;
    job.skipped = NULL;
    CHECK(job.size >= 2, "the tests need two ranks or more");
    const double start = now();
    if (!(test->traits & kPairs) || partner() != MPI_PROC_NULL) test->run();
    if (!(test->traits & kEndsJob)) MPI_Barrier(MPI_COMM_WORLD);
    if (job.rank != 0) return;
    if (job.skipped != NULL) {
        printf("skipped %s: %s\n", test->name, job.skipped);
    } else {
        printf("ok %s (%.2f s)\n", test->name, now() - start);
    }
}

static void check_counters(const Plan* plan) {
    job.test = "counters";
    if (plan->print_counters) print_counters(MPI_COMM_WORLD);
    if (plan->zero != NULL) expect_counters(plan->zero, false, MPI_COMM_WORLD);
    if (plan->nonzero != NULL) expect_counters(plan->nonzero, true, MPI_COMM_WORLD);
}

int main(int argc, char** argv) {
    static Plan plan;
    parse_arguments(argc, argv, &plan);
    start_job(plan.threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED);
    const Test* last = plan.tests[plan.count - 1];
    for (int i = 0; i < plan.count - 1; ++i) {
        CHECK(!(plan.tests[i]->traits & kEndsJob), "%s must come last", plan.tests[i]->name);
        run_test(plan.tests[i]);
    }
    if (last->traits & kEndsJob) {
        check_counters(&plan);
        run_test(last);
    } else {
        run_test(last);
        check_counters(&plan);
    }
    finish_job();
    return 0;
}
