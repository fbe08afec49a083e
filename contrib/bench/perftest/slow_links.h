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
        for (const Link& link : fabric.links)
            if (link.works()) values.push_back(link.*figure);
        std::sort(values.begin(), values.end(), better);
        return values.empty() ? 0 : values[(values.size() - 1) / 3];
    };
    fabric.typical_latency = typical(&Link::latency, std::less{});
    fabric.typical_bandwidth = typical(&Link::bandwidth, std::greater{});
}

// One must work.
inline const Link& best_link(const Fabric& fabric) {
    return *std::ranges::min_element(fabric.links, {}, [&](const Link& link) {
        return std::pair(!link.works(), link.works() ? slowdown(fabric, link) : 0);
    });
}

inline void mark_slow_links(Fabric& fabric, double slow_factor) {
    for (Link& link : fabric.links)
        link.slow = link.works() && slowdown(fabric, link) >= slow_factor;
}

}  // namespace openib::perftest
