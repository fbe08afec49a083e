// The engine's waits. The shorter ones shrink with a link timeout below the default.
#pragma once

#include "btl_openib/base/clock.h"
#include "btl_openib/base/config.h"

namespace openib {

struct Timeouts {
    explicit Timeouts(const Config& config)
        : link(or_endless(config.link_timeout)),
          reconnect(or_endless(config.reconnect_timeout)),
          idle_link(or_endless(config.idle_link_timeout)),
          attempt(std::clamp<Duration>(link / 8, std::chrono::milliseconds(10),
                                       std::chrono::seconds(1))) {}

    Duration link;
    Duration reconnect;
    Duration idle_link;
    // A silent handshake has this long to itself; then a path that cannot be pinged is tried too.
    Duration attempt;
    // How often a peer with unconfirmed work is looked at, for faults that nothing reports.
    Duration watch = attempt / 4;
    // How long a peer must stay busy, and another quiet, before a ring or a link changes hands.
    Duration turnover = attempt / 4;
    // A path that is silent for this long has the other paths pinged.
    Duration ping = attempt / 16;
    // The shortest wait before a datagram is sent again. It outlasts a delayed acknowledgement.
    Duration retransmit = std::max<Duration>(attempt / 50, std::chrono::milliseconds(6));

private:
    // A setting of 0 is no limit. Ten years can still be added to a time and multiplied.
    static Duration or_endless(Duration setting) {
        return setting == Duration::zero() ? std::chrono::hours(24 * 3650) : setting;
    }
};

}  // namespace openib
