// Orders the paths to a peer by what is known of its host.
#pragma once

#include <tuple>

#include "btl_openib/engine/worker.h"

namespace openib {

// A ping costs no queue pair, so such a path is dialled second only after it has answered one.
inline bool can_be_pinged(const Path& path) { return path.carrier == CarrierKind::kDatagram; }

// The best of the candidates on active ports that pass the test, or null. The peer must have its
// card.
template <class Test>
const Candidate* best_candidate(Worker& worker, const Peer& peer, Time now, Test test) {
    const auto doubt = [&](const Candidate& candidate) {
        const PathHealth& health = *candidate.health;
        // One failure of a path that has worked was probably that of a queue pair.
        const bool forgiven =
            health.failures == 1 && health.heard_at != Time{} &&
            (can_be_pinged(candidate.path) || now - health.failed_at > worker.timeouts.attempt);
        if (health.proven() || forgiven) return std::tuple(0, Time{});
        if (health.failing()) return std::tuple(3, health.failed_at);
        return std::tuple(1 + worker.hosts.failed_elsewhere(peer.contact, candidate.path), Time{});
    };
    const Candidate* best = nullptr;
    for (const Candidate& candidate : worker.hosts.candidates(peer.contact)) {
        if (worker.ports[candidate.path.local_port].active && test(candidate) &&
            (!best || doubt(candidate) < doubt(*best)))
            best = &candidate;
    }
    return best;
}

// For a handshake message. The peer must have its card.
inline std::optional<Path> best_datagram_path(Worker& worker, const Peer& peer) {
    const Candidate* best = best_candidate(
        worker, peer, Clock::now(), [](const Candidate& each) { return can_be_pinged(each.path); });
    if (!best) return std::nullopt;
    return complete(best->path, CarrierKind::kDatagram, peer.contact.card());
}

}  // namespace openib
