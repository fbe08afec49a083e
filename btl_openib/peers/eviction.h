// Closes links by agreement, to make room or because they are idle. Each end stops adding to the
// link, waits until all that it has sent has arrived, and says kEvict. So nothing needs a replay.
//
//     ready --- idle, its slot is wanted, or the peer says kEvict ---> draining
//       ^                                                                 | drained
//       '--- the peer rejects it, and is spared for a while --- kEvict is said
//                                                                         | the peer has said it
//                                                                         too
//                                                                      closed
#pragma once

#include "btl_openib/connect/connector.h"
#include "btl_openib/peers/link_slots.h"
#include "btl_openib/peers/peer_table.h"

namespace openib {

class Eviction {
public:
    Eviction(PeerTable& peers, LinkSlots& slots, const Connector& connector)
        : peers_(peers), timeouts_(peers.process.timeouts), slots_(slots), connector_(connector) {}

    void on_new_link(const PeerRecord& peer, Time now) { all_[peer].active_at = now; }
    void on_last_link_gone(PeerRecord& peer);
    // Takes the peer's evictions a step on, and starts those of links that it no longer needs. With
    // `shows_life`, its link is never idle. Gives the time for the next call.
    Time serve(PeerRecord& peer, Time now, bool shows_life);
    void on_request(const PeerRecord& peer, Link& link, bool urgent, Time now) const;
    void on_rejection(const PeerRecord& peer, Link& link, Time now);

    // The peer needs a link and there is no slot.
    void note_demand(PeerRecord& peer, Time now);
    // Evicts as many links as those who wait need. False if some must wait for a link to qualify.
    bool make_room(Time now);
    // For a link that would only be faster. If there is no room, a quiet link may go to make some.
    bool has_spare_room(PeerRecord& peer, Time now);
    // Keeps a slot for a moment for the request that an invitation will bring.
    void note_invitation(Time now) { invitations_.push_back(now); }

private:
    struct Use {
        uint32_t traffic_when_seen = 0;
        Time active_at{};
        Time spared_until{};
    };

    bool may_evict(const PeerRecord& peer, const Link& link, Time now) const;
    Time last_use(const PeerRecord& peer, Time now);
    Link* quiet_link(Time unused_since, Time now);
    Link* dispensable_link(Time now) const;
    void evict_spare_link(const PeerRecord& peer, Time now) const;
    Time advance(const PeerRecord& peer, Link& link, Time now) const;

    PeerTable& peers_;
    const Timeouts& timeouts_;
    LinkSlots& slots_;
    const Connector& connector_;
    PerPeer<Use> all_;
    // When a waiting peer wanted a link the time before. A link that has been unused since is worth
    // less than that peer.
    Time earlier_demand_{};
    std::deque<Time> invitations_;
};

}  // namespace openib
