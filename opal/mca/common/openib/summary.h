#pragma once

#include <string>

#include "btl_openib/base/counters.h"
#include "btl_openib/base/host.h"
#include "btl_openib/fabric/card.h"
#include "opal/mca/common/openib/settings.h"

namespace openib {

// One rank's end-of-job summary: whole lines, each naming the host and rank, for a single write to
// stderr. Take the counters before the engine closes, while memory is still pinned.
std::string format_summary(const Counters& counters, const Card& card, const Settings& settings,
                           ProcessName self);

}  // namespace openib
