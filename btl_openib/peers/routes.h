// Orders the paths to a peer by what is known of its host. Unless noted, the peer must have its
// card.
#pragma once

#include "btl_openib/peers/peer_record.h"

namespace openib {

// A ping costs no queue pair, so such a path is tried second only after it has answered one.
inline bool can_be_pinged(const Path& path) { return path.carrier == CarrierKind::kDatagram; }

class Routes {
public:
    explicit Routes(Process& process) : process_(process) {}

    const std::vector<Candidate>& candidates(const PeerRecord& peer) const {
        return process_.hosts.candidates(peer.contact());
    }
    bool is_up(const Path& path) const { return process_.fabric.ports[path.local_port].active; }

    // The best of the candidates on active ports that pass the test, or null.
    template <class Test>
    const Candidate* best(const PeerRecord& peer, Time now, Test test) const {
        const Candidate* best = nullptr;
        for (const Candidate& candidate : candidates(peer)) {
            if (is_up(candidate.path) && test(candidate) &&
                (!best || doubt(peer, candidate, now) < doubt(peer, *best, now)))
                best = &candidate;
        }
        return best;
    }
    // For a handshake message.
    std::optional<Path> best_datagram_path(const PeerRecord& peer, Time now) const;
    // Gives the peer's datagrams an address, unless they have one on a port that is up. False if
    // they can have none, as without a card.
    bool aim_datagrams(const PeerRecord& peer, Time now) const;
    void ping_all(const PeerRecord& peer) const;
    // The same, unless there is nothing to choose.
    void ping_to_choose(const PeerRecord& peer) const;

    // The local adapters that may carry a transfer with the peer: those of its rails, present or to
    // come, and a second one to fail over to. All of them while it has no link or no card.
    DeviceSet adapters_for(const PeerRecord& peer, Time now) const;

private:
    std::pair<int, Time> doubt(const PeerRecord& peer, const Candidate& candidate, Time now) const;

    Process& process_;
};

}  // namespace openib
