// The end-of-job summary, as text or JSON: whole lines, for a single write to stderr.
#pragma once

#include <string>

#include "btl_openib/base/counters.h"
#include "btl_openib/base/peer_summary.h"
#include "btl_openib/fabric/card.h"
#include "opal/mca/common/openib/settings.h"
#include "opal/mca/common/openib/transport.h"

namespace openib {

// Taken before the engine closes, while memory is still pinned.
struct RankSummary {
    ProcessName name;
    Card card;
    Counters counters;
    std::vector<PeerSummary> peers;
    Transport transport{};
};

struct JobSummary {
    uint32_t job = 0;
    uint32_t size = 0;
    uint64_t ranks_counted = 0;
    std::string host;  // rank 0's
    Counters counters;
    Transport transport{};  // rank 0's
};

std::string format_summary(RankSummary rank, const Settings& settings);
std::string format_summary(const JobSummary& job, const Settings& settings);

}  // namespace openib
