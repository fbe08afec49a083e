#include "btl_openib/peers/routes.h"

#include "btl_openib/link/rails.h"

namespace openib {
namespace {

bool takes_datagrams(const Candidate& candidate) { return can_be_pinged(candidate.path); }

}  // namespace

std::pair<int, Time> Routes::doubt(const PeerRecord& peer, const Candidate& candidate,
                                   Time now) const {
    const PathHealth& health = *candidate.health;
    // One failure of a path that has worked was probably that of a queue pair.
    const bool forgiven =
        health.failures == 1 && health.heard_at != Time{} &&
        (can_be_pinged(candidate.path) || now - health.failed_at > process_.timeouts.attempt);
    if (health.proven() || forgiven) return {0, Time{}};
    if (health.failing()) return {3, health.failed_at};
    return {1 + process_.hosts.failed_elsewhere(peer.contact(), candidate.path), Time{}};
}

std::optional<Path> Routes::best_datagram_path(const PeerRecord& peer, Time now) const {
    const Candidate* chosen = best(peer, now, takes_datagrams);
    if (!chosen) return std::nullopt;
    return complete(chosen->path, CarrierKind::kDatagram, peer.contact().card());
}

bool Routes::aim_datagrams(const PeerRecord& peer, Time now) const {
    const std::optional<Path> present = peer.channel.datagram_path();
    if (present && is_up(*present)) return true;
    if (process_.card.datagram_mtu == 0 || peer.is_self || !peer.contact().has_card() ||
        peer.contact().host_card().datagram_mtu == 0)
        return present.has_value();
    if (const Candidate* chosen = best(peer, now, takes_datagrams))
        peer.channel.aim_datagrams(chosen->path);
    return peer.channel.datagram_path().has_value();
}

void Routes::ping_all(const PeerRecord& peer) const {
    for (const Candidate& candidate : candidates(peer)) {
        if (can_be_pinged(candidate.path)) peer.channel.ping(candidate.path);
    }
}

void Routes::ping_to_choose(const PeerRecord& peer) const {
    const std::vector<Candidate>& all = candidates(peer);
    if (all.empty() || !takes_datagrams(all.front()) ||
        std::ranges::count_if(all, takes_datagrams) > 1)
        ping_all(peer);
}

DeviceSet Routes::adapters_for(const PeerRecord& peer, Time now) const {
    const std::vector<Link*> rails = rails_of(peer.links());
    if (rails.empty() || !peer.contact().has_card()) return kAllDevices;
    DeviceSet chosen = 0;
    std::vector<Path> taken;
    const auto bit_of = [&](const Path& path) {
        return device_bit(process_.fabric.ports[path.local_port].card.device);
    };
    const auto take = [&](const Path& path) {
        chosen |= bit_of(path);
        taken.push_back(path);
    };
    for (const Link* rail : rails) take(rail->path());
    for (const Candidate& candidate : candidates(peer)) {
        if (taken.size() < process_.most_rails() && !candidate.health->failing() &&
            std::ranges::none_of(taken, std::bind_front(share_a_port, candidate.path)) &&
            is_worth_a_rail(candidate.megabits, rails.front()->remote().megabits))
            take(candidate.path);
    }
    if (!process_.config.failover || !std::has_single_bit(chosen)) return chosen;
    const auto is_other = [&](const Candidate& each) { return bit_of(each.path) != chosen; };
    if (const Candidate* standby = best(peer, now, is_other)) return chosen | bit_of(standby->path);
    // Any of the ports that are down may be back when it is needed.
    for (const Candidate& each : candidates(peer)) chosen |= bit_of(each.path);
    return chosen;
}

}  // namespace openib
