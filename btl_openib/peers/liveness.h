// Looks for faults that nothing reports, and is the one place that gives up a peer of our own job
// for being out of reach.
//
//     at rest --- traffic ---> watched: a link that owes an answer is probed, and fails if silent
//        ^--- all is confirmed ---'
//     needed and out of reach ---> its time in trouble runs, except while the wait is excused
//         ---> the timeout, and the roll call agrees ---> Lost, or Dormant if nothing waits for it
#pragma once

#include "btl_openib/peers/attempts.h"
#include "btl_openib/peers/roll_call.h"

namespace openib {

class Liveness {
public:
    Liveness(PeerTable& peers, Trouble& trouble, Cards& cards, const LinkSlots& slots,
             const Connector& connector, Attempts& attempts, RollCall& roll_call,
             RailWatch& rail_watch)
        : peers_(peers),
          timeouts_(peers.process.timeouts),
          trouble_(trouble),
          cards_(cards),
          slots_(slots),
          connector_(connector),
          attempts_(attempts),
          roll_call_(roll_call),
          rail_watch_(rail_watch) {}

    // Whether some work of a peer with links, or in trouble, has ended since the last call.
    bool has_moved(const PeerRecord& peer);
    // Gives the time for the next call; kNever if the links are at rest.
    Time watch_links(PeerRecord& peer, Time now);
    // For an open peer. False if it is in no trouble.
    bool account_trouble(PeerRecord& peer, Time now, bool moved);
    // The peer still wants a link that we have accepted.
    void on_request_repeated(const PeerRecord& peer, Time now);
    void rest(const PeerRecord& peer) { all_.erase(peer); }

private:
    struct Watch {
        Time next_look{};  // of the links; 0 while they are at rest
        Time accounted_at{};
        Time asked_again_at{};
        uint32_t done_when_served = 0;
        uint32_t done_when_watched = 0;
    };

    // True if they are at rest.
    bool look_at_links(PeerRecord& peer, Time now);
    Duration patience_of(const Link& link) const;
    void mind_greeting(const PeerRecord& peer, Link& link, Time now) const;
    void give_up(PeerRecord& peer, Time now);

    PeerTable& peers_;
    const Timeouts& timeouts_;
    Trouble& trouble_;
    Cards& cards_;
    const LinkSlots& slots_;
    const Connector& connector_;
    Attempts& attempts_;
    RollCall& roll_call_;
    RailWatch& rail_watch_;
    PerPeer<Watch> all_;
};

}  // namespace openib
