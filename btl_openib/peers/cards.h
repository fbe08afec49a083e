// Who a peer is: its card, and the secret that tells one engine of a process from its next.
//
//     no card --- it is needed ---> being fetched ---> known --- another secret ---> no card
//        ^--- not there yet: back off ---'
#pragma once

#include "btl_openib/peers/trouble.h"

namespace openib {

class Cards {
public:
    // `on_restart` gets a peer that has shown a new engine's secret.
    Cards(PeerTable& peers, const Trouble& trouble,
          std::function<void(PeerRecord&, uint64_t secret)> on_restart)
        : peers_(peers), trouble_(trouble), on_restart_(std::move(on_restart)) {}

    // True if the peer has its card. Otherwise a look-up starts, and the peer is served again when
    // that ends.
    bool obtain(PeerRecord& peer, Time now);
    bool is_fetching(const PeerRecord& peer) const { return all_.of(peer).fetching; }
    // For a peer that is silent or has gone, and may have started another engine.
    void look_for_new_card(PeerRecord& peer, Time now);
    // `newest` says that the card did not come from a cache.
    void learn(PeerRecord& peer, Card card, bool newest);
    // True if the secret is that of the engine that we are talking to. A new one ends the old
    // connection, and is recognised once that is done.
    bool recognise(PeerRecord& peer, uint64_t secret);

    void on_port_changed(const PeerRecord& peer, const event::PortChanged& change);
    // Tells the peer of our ports that differ from the published card.
    void announce_changed_ports(const PeerRecord& peer) const;
    // A look-up that is under way goes on.
    void rest(const PeerRecord& peer);

private:
    struct LookUp {
        bool fetching = false;
        BackOff pace;
        std::map<uint8_t, CardPort> changed_ports;  // since its card was published
    };

    void fetch(PeerRecord& peer, Time now, bool newest);

    PeerTable& peers_;
    const Trouble& trouble_;
    const std::function<void(PeerRecord&, uint64_t)> on_restart_;
    PerPeer<LookUp> all_;
};

}  // namespace openib
