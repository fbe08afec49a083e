#pragma once

#include "contrib/bench/perftest/job.h"

namespace openib::perftest {

// Microseconds for an 8-byte operation by the leader and its MPI_Win_flush.
struct OneSidedLatency {
    double put;
    double get;
    double fetch_and_op;
};

// All are collective over the partner's communicator, which holds these two ranks only.
OneSidedLatency measure_one_sided(const Partner& partner, double seconds);

// Microseconds for an exclusive lock, an 8-byte put and the unlock.
double measure_locked_put(const Partner& partner, double seconds);

// Microseconds to add to every other block of 16 ints, and flush.
constexpr int kAccumulatedBlocks = 5000;
double measure_strided_accumulate(const Partner& partner, double seconds);

// MB/s, with a flush after each.
struct OneSidedBandwidth {
    double put;
    double get;
};
OneSidedBandwidth measure_one_sided_bandwidth(const Partner& partner, size_t size, double seconds);

// Median microseconds for a fetch-and-op and its flush, while the target computes outside MPI for
// `seconds`. `by_adapter` gives the hints that ask for the adapter's own atomics.
double measure_computing_target(const Partner& partner, bool by_adapter, double seconds);

}  // namespace openib::perftest
