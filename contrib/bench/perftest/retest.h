// Gives a suspect link a second test, with no other under way.
#pragma once

#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/options.h"
#include "contrib/bench/perftest/results.h"

namespace openib::perftest {

// Both ends call these, with the same link.

// Keeps the best figures, and only those faults of rails that show again.
void retest_link(const Partner& partner, const Fabric& fabric, const Options& options, Link& link);

// Measures a sound link again, for what is typical under the load that the suspects met.
void remeasure_link(const Partner& partner, const Options& options, Link& link);

}  // namespace openib::perftest
