#pragma once

#include <cstdint>

#include "btl_openib/base/clock.h"

namespace openib::sim {

inline constexpr unsigned kRanksPerHost = 128;

// Counts are for all ranks together.
struct PhaseCosts {
    Duration time{};
    Duration longest_round{};  // of any rank
    uint64_t datagrams = 0;
    uint64_t retransmissions = 0;
    uint64_t overflows = 0;  // datagrams that found no receive
    uint64_t queue_pairs = 0;
    uint64_t registrations = 0;
    uint64_t failovers = 0;
};

struct Projection {
    PhaseCosts start;
    PhaseCosts first_all_to_all;
    PhaseCosts exchange;
    PhaseCosts exchange_with_failure;
    PhaseCosts last_all_to_all;
    uint64_t most_links = 0;  // of any rank, as its adapters saw them
    uint64_t link_cap = 0;
};

// Runs a job with the default settings on hosts with two rails, and prints what each phase cost.
// docs/simulator.md describes the phases and the assumed costs. It ends the program if a message is
// wrong or a peer is given up.
Projection run_large_job(unsigned ranks);

}  // namespace openib::sim
