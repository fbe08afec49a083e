// Finds a path that works for a peer's first link, and moves the peer between its open states.
//
//     it needs a link ---> the best path is tried --- silence ---> the others are pinged
//                             ^------------ another answers ------------|
//                                                                       v no patience is left
//                                                        one that cannot be pinged is tried too
//
//     it is busy on datagrams ---> it is invited, and connects if it has room too
#pragma once

#include "btl_openib/peers/cards.h"
#include "btl_openib/peers/extra_rails.h"

namespace openib {

class Connecting {
public:
    Connecting(PeerTable& peers, const Routes& routes, const Trouble& trouble, Cards& cards,
               LinkSlots& slots, Eviction& eviction, Attempts& attempts, ExtraRails& extra_rails)
        : peers_(peers),
          timeouts_(peers.process.timeouts),
          routes_(routes),
          trouble_(trouble),
          cards_(cards),
          slots_(slots),
          eviction_(eviction),
          attempts_(attempts),
          extra_rails_(extra_rails) {}

    void on_needs_link(PeerRecord& peer, Time now);
    void on_busy(PeerRecord& peer, Time now);
    void on_invited(PeerRecord& peer, Time now);
    void on_link_ready(PeerRecord& peer, const Link& link, Time now);

    // For an open peer: starts, ends and replaces its attempts. Gives the time for the next call.
    Time serve(PeerRecord& peer, Time now);
    // Gives free slots to the peers that wait for one.
    void serve_line(Time now);
    bool is_invited(const PeerRecord& peer) const { return all_.of(peer).invited; }
    void rest(const PeerRecord& peer) { all_.erase(peer); }

private:
    struct Search {
        BackOff pinging;
        bool other_path_answers = false;
        bool invited = false;
    };

    Time search(PeerRecord& peer, Time now, bool first_in_line);
    Duration patience_for(const Path& path, Time now) const;
    bool may_try(const PeerRecord& peer, const Candidate& candidate, Time now) const;
    const Candidate* first_choice(const PeerRecord& peer, Time now) const;
    const Candidate* second_choice(const PeerRecord& peer, Time now);
    void accept_invitation(PeerRecord& peer, Time now);

    PeerTable& peers_;
    const Timeouts& timeouts_;
    const Routes& routes_;
    const Trouble& trouble_;
    Cards& cards_;
    LinkSlots& slots_;
    Eviction& eviction_;
    Attempts& attempts_;
    ExtraRails& extra_rails_;
    PerPeer<Search> all_;
};

}  // namespace openib
