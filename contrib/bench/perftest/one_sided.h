#pragma once

#include "contrib/bench/perftest/job.h"

namespace openib::perftest {

// Microseconds for an 8-byte operation by the leader and its MPI_Win_flush.
struct OneSidedLatency {
    double put;
    double get;
    double fetch_and_op;
};

// Collective over the partner's communicator, which holds these two ranks only.
OneSidedLatency measure_one_sided(const Partner& partner, double seconds);

}  // namespace openib::perftest
