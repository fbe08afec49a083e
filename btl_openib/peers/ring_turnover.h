// Takes a ring from a peer that has gone quiet, for one that is busy. The test is that of eviction:
// the ring must have been unused for all of the time in which the candidate earned one.
#pragma once

#include "btl_openib/peers/peer_table.h"

namespace openib {

class RingTurnover {
public:
    explicit RingTurnover(PeerTable& peers) : peers_(peers) {}

    void on_ring_wanted(const PeerRecord& candidate, Time now) {
        const Time busy_since = std::exchange(all_[candidate].earned_at, now);
        const PeerRecord* quietest = nullptr;
        Time quiet_since = std::min(busy_since, now - peers_.process.timeouts.turnover);
        unsigned recalled = 0;
        for (const auto& ring : peers_.worker.ring_holders()) {
            const PeerRecord& holder = peers_.named(ring.peer);
            Use& use = all_[holder];
            if (use.received != holder.channel.received()) use.busy_at = now;
            use.received = holder.channel.received();
            recalled += ring.recalled;
            if (ring.recalled || use.busy_at >= quiet_since) continue;
            quietest = &holder;
            quiet_since = use.busy_at;
        }
        if (quietest && recalled < 2) peers_.worker.recall_ring(quietest->name());
    }

    void rest(const PeerRecord& peer) { all_.erase(peer); }

private:
    struct Use {
        Time earned_at{};
        Time busy_at{};
        std::optional<uint32_t> received;  // when it was last seen with a ring
    };

    PeerTable& peers_;
    PerPeer<Use> all_;
};

}  // namespace openib
