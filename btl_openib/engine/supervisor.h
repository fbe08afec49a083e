// Looks after each peer for the service thread: opens links, recovers from their failure, keeps the
// deadlines and says goodbye. Used under the engine's lock.
#pragma once

#include "btl_openib/engine/inbound.h"

namespace openib {

class Supervisor {
public:
    Supervisor(Core& core, Inbound& inbound) : core_(core), inbound_(inbound) {}

    // For a peer on the agenda, where it stays until it needs nothing more.
    void serve(Peer& peer, Time now);
    // The slow round over all peers, for faults that nothing reports.
    void watch(Time now, Duration since_last);

    // Peers whose card must be fetched, which may block and so happens without the lock.
    std::vector<Peer*> take_card_requests() { return std::exchange(card_requests_, {}); }
    void on_card(Peer& peer, std::optional<Card> card);

private:
    bool has_card(Peer& peer);
    bool keep_connected(Peer& peer, Time now);
    bool part(Peer& peer, Time now);
    void watch_peer(Peer& peer, Time now, Duration since_last);

    // These are in recovery.cc.
    bool recover(Peer& peer, Time now);
    void tear_down(Peer& peer, Link& link);
    bool may_retire(const Peer& peer, const Link& link) const;
    void retire(Peer& peer, Link& link);
    void repeat_questions(Peer& peer);

    Core& core_;
    Inbound& inbound_;
    std::vector<Peer*> card_requests_;
};

// The link was in use and has failed, and the peer has yet to confirm its end of that.
inline bool awaits_fence(const std::unique_ptr<Link>& link) {
    return link->was_ready && !link->alive();
}

}  // namespace openib
