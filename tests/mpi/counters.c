// Reads the transport's MPI_T performance variables, which prove who carried the traffic.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/mpi/harness.h"

enum { kNameBytes = 256, kMostCounters = 128 };
static const char kPrefix[] = "btl_openib_";

typedef struct {
    int count;
    char names[kMostCounters][kNameBytes];  // without the prefix
    MPI_T_pvar_handle handles[kMostCounters];
    MPI_T_pvar_session session;
} Counters;

static void add_if_ours(Counters* counters, int index) {
    char name[kNameBytes];
    int name_bytes = sizeof name;
    int description_bytes = 0;
    int verbosity, kind, binding, read_only, continuous, atomic;
    MPI_Datatype type;
    MPI_T_enum values;
    // Variables of components that have been closed give an error.
    if (MPI_T_pvar_get_info(index, name, &name_bytes, &verbosity, &kind, &type, &values, NULL,
                            &description_bytes, &binding, &read_only, &continuous,
                            &atomic) != MPI_SUCCESS ||
        strncmp(name, kPrefix, strlen(kPrefix)) != 0) {
        return;
    }
    CHECK(type == MPI_UNSIGNED_LONG_LONG && binding == MPI_T_BIND_NO_OBJECT && continuous,
          "%s is not a continuous, unbound unsigned long long", name);
    CHECK(counters->count < kMostCounters, "more than %d counters", kMostCounters);
    snprintf(counters->names[counters->count], kNameBytes, "%s", name + strlen(kPrefix));
    int elements = 0;
    CHECK(MPI_T_pvar_handle_alloc(counters->session, index, NULL,
                                  &counters->handles[counters->count++], &elements) == MPI_SUCCESS,
          "no handle for %s", name);
}

static Counters all_counters;

void start_counters(void) {
    int level = 0;
    int variables = 0;
    MPI_Query_thread(&level);
    CHECK(MPI_T_init_thread(level, &level) == MPI_SUCCESS, "MPI_T does not start");
    MPI_T_pvar_session_create(&all_counters.session);
    MPI_T_pvar_get_num(&variables);
    for (int index = 0; index < variables; ++index) add_if_ours(&all_counters, index);
}

void stop_counters(void) {
    MPI_T_pvar_session_free(&all_counters.session);
    CHECK(MPI_T_finalize() == MPI_SUCCESS, "MPI_T does not end");
}

static const Counters* find_counters(void) {
    CHECK(all_counters.count > 0, "no %s* counters: the transport is not loaded", kPrefix);
    return &all_counters;
}

unsigned long long read_counter(const char* name) {
    const Counters* counters = find_counters();
    for (int i = 0; i < counters->count; ++i) {
        if (strcmp(counters->names[i], name) != 0) continue;
        unsigned long long value = 0;
        CHECK(MPI_T_pvar_read(counters->session, counters->handles[i], &value) == MPI_SUCCESS,
              "cannot read %s%s", kPrefix, name);
        return value;
    }
    fail("there is no counter %s%s", kPrefix, name);
}

// Reads every counter before summing any, so that the sums' own messages are left out.
static const Counters* sum_counters(unsigned long long sums[kMostCounters], MPI_Comm comm) {
    const Counters* counters = find_counters();
    for (int i = 0; i < counters->count; ++i) sums[i] = read_counter(counters->names[i]);
    MPI_Allreduce(MPI_IN_PLACE, sums, counters->count, MPI_UNSIGNED_LONG_LONG, MPI_SUM, comm);
    return counters;
}

void expect_counters(const char* names, bool nonzero, MPI_Comm comm) {
    unsigned long long sums[kMostCounters];
    const Counters* counters = sum_counters(sums, comm);
    char* list = strdup(names);
    char* rest = NULL;
    for (char* name = strtok_r(list, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        int i = 0;
        while (i < counters->count && strcmp(counters->names[i], name) != 0) ++i;
        CHECK(i < counters->count, "there is no counter %s%s", kPrefix, name);
        CHECK((sums[i] != 0) == nonzero, "%s%s sums to %llu", kPrefix, name, sums[i]);
    }
    free(list);
}

void print_counters(MPI_Comm comm) {
    unsigned long long sums[kMostCounters];
    const Counters* counters = sum_counters(sums, comm);
    for (int i = 0; job.rank == 0 && i < counters->count; ++i) {
        printf("counter %s %llu\n", counters->names[i], sums[i]);
    }
}
