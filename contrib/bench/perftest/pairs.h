#pragma once

#include "contrib/bench/perftest/options.h"
#include "contrib/bench/perftest/results.h"

namespace openib::perftest {

// Before MPI_Init.
void prepare_for_pairs();

// Measures the link between every two hosts. All ranks call it; rank 0 gets the result.
Fabric measure_pairs(const Options& options);

}  // namespace openib::perftest
