// The table of named tests that mpi_tests runs.
#pragma once

#include "tests/mpi/harness.h"

enum {
    kPairs = 1,    // works on pairs of ranks; the odd rank out waits
    kThreads = 2,  // needs MPI_THREAD_MULTIPLE
    kByName = 4,   // runs only when named in full: it is costly, or must come first or last
    kEndsJob = 8,  // no communication may follow it
};

typedef struct {
    const char* name;
    void (*run)(void);
    int traits;
} Test;

// Each table ends with a null name.
extern const Test kSizeTests[];
extern const Test kBufferTests[];
extern const Test kDatatypeTests[];
extern const Test kModeTests[];
extern const Test kMatchingTests[];
extern const Test kFlowTests[];
extern const Test kCollectiveTests[];
extern const Test kThreadTests[];
extern const Test kHeldTests[];
extern const Test kPageTests[];
extern const Test kCacheTests[];
extern const Test kForkTests[];
extern const Test kGpuTests[];
extern const Test kWindowTests[];
extern const Test kWindowEdgeTests[];
extern const Test kWindowModelTests[];
extern const Test kSignalTests[];
extern const Test kWindowLockTests[];
extern const Test kAtomicTests[];
extern const Test kTrafficTests[];
extern const Test kFailureTests[];
extern const Test kAccountingTests[];
extern const Test kMtlTests[];
extern const Test kCrowdTests[];
extern const Test kBackgroundTests[];
