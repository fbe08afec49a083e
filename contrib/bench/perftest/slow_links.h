#pragma once

#include <algorithm>
#include <functional>

#include "contrib/bench/perftest/results.h"

namespace openib::perftest {

// How many times worse than the typical link, in whichever of latency and bandwidth is worse.
inline double slowdown(const Fabric& fabric, const Link& link) {
    return std::max(link.latency / fabric.typical_latency,
                    fabric.typical_bandwidth / link.bandwidth);
}

// "Typical" lies a third of the way from the best link to the worst. The median would not do:
// one bad host in three owns most of the links.
inline void find_typical_link(Fabric& fabric) {
    const auto typical = [&](double Link::*figure, auto better) {
        std::vector<double> values;
        values.reserve(fabric.links.size());
        for (const Link& link : fabric.links) values.push_back(link.*figure);
        std::sort(values.begin(), values.end(), better);
        return values[(values.size() - 1) / 3];
    };
    fabric.typical_latency = typical(&Link::latency, std::less{});
    fabric.typical_bandwidth = typical(&Link::bandwidth, std::greater{});
}

inline void mark_slow_links(Fabric& fabric, double slow_factor) {
    for (Link& link : fabric.links) {
        link.slow = slowdown(fabric, link) >= slow_factor;
        // Striping gives each rail the share that lets all finish together.
        const double best = std::ranges::max(link.all_rails, {}, &Rail::share).share;
        for (Rail& rail : link.rails()) {
            if (rail.state == Rail::kDead) continue;
            rail.state = rail.share * slow_factor < best ? Rail::kSlow : Rail::kSound;
        }
    }
}

}  // namespace openib::perftest
