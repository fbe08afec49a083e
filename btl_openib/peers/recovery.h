// The end of a link. What it carried is sent again only after both ends have flushed or destroyed
// their queue pairs, so that nothing late can land on top of the replay.
//
//     failed ---> flushing ---> fenced here --- the peer's end is fenced too ---> removed
//                                    '--- the same would happen again ---> the peer is lost
#pragma once

#include "btl_openib/peers/attempts.h"
#include "btl_openib/peers/cards.h"
#include "btl_openib/peers/farewells.h"

namespace openib {

class Recovery {
public:
    Recovery(PeerTable& peers, const Reporter& reporter, Trouble& trouble, Cards& cards,
             LinkSlots& slots, Connector& connector, Eviction& eviction, Attempts& attempts,
             Farewells& farewells)
        : peers_(peers),
          reporter_(reporter),
          trouble_(trouble),
          cards_(cards),
          slots_(slots),
          connector_(connector),
          eviction_(eviction),
          attempts_(attempts),
          farewells_(farewells) {}

    // Takes the peer's failed and evicted links towards their end. Gives the time for the next
    // call.
    Time tear_down_links(PeerRecord& peer, Time now);
    void on_link_ready(const PeerRecord& peer);
    void rest(const PeerRecord& peer) { links_to_replace_.erase(peer); }

private:
    void on_failed(const PeerRecord& peer, const Link& link, Time now);
    void on_fenced_here(PeerRecord& peer, const Link& link, Time now);
    bool may_remove(const PeerRecord& peer, const Link& link) const;
    void remove(const PeerRecord& peer, const Link& link, Time now);
    Counters& counters() const { return peers_.worker.domain().counters; }

    PeerTable& peers_;
    const Reporter& reporter_;
    Trouble& trouble_;
    Cards& cards_;
    LinkSlots& slots_;
    Connector& connector_;
    Eviction& eviction_;
    Attempts& attempts_;
    Farewells& farewells_;
    PerPeer<uint64_t> links_to_replace_;
};

}  // namespace openib
