#pragma once

#include "btl_openib/base/counters.h"
#include "tests/sim/adapter.h"

namespace openib::sim {

struct Outcome {
    uint64_t digest = 0;
    uint64_t alarms = 0;
    Duration time{};
    Counters counters;  // of all ranks together
    uint64_t messages = 0;
    uint64_t stops = 0;
    std::array<uint64_t, kFaultKinds> strikes{};
};

// Runs a job of eight ranks, whose hosts, settings, traffic and faults follow from the seed. No
// fault cuts the last path for as long as the reconnect timeout. So the calling test fails unless
// everything arrives exactly once and in order, no rank exceeds its cap on links, and no peer is
// given up.
Outcome run_scenario(uint64_t seed);

}  // namespace openib::sim
