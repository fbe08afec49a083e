// The engine's shorter waits. They shrink with a link timeout below the default.
#pragma once

#include <algorithm>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/config.h"

namespace openib {

// An attempt at a link has this long to itself; then the next route is tried beside it.
inline Duration head_start(const Config& config) {
    using namespace std::chrono_literals;
    return std::clamp<Duration>(config.link_timeout / 8, 10ms, 1s);
}

// How often every peer is looked at, for faults that nothing reports.
inline Duration watch_interval(const Config& config) { return head_start(config) / 4; }

}  // namespace openib
