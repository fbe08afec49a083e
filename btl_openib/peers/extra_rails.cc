#include "btl_openib/peers/extra_rails.h"

#include "btl_openib/link/rails.h"

namespace openib {
namespace {

constexpr Duration kLongestPauseForRail = std::chrono::seconds(60);
constexpr unsigned kPingsThatKeepAPlace = 2;

}  // namespace

bool ExtraRails::serve(PeerRecord& peer, Time now) {
    if (peer.channel.take_wish_for_rails()) all_[peer].seeks_until = now + timeouts_.attempt;
    const bool seeks = now < all_.of(peer).seeks_until && !peers_.closing();
    if (seeks && now >= attempts_.next_start(peer) && cards_.obtain(peer, now)) {
        seek_rails(peer, now);
        seek_queue_pairs(peer, now);
    }
    if (seeks) rail_watch_.suspect(peer, now);
    seek_path_for_transfer(peer, now, false);
    divert_if_stranded(peer, now);
    return seeks;
}

void ExtraRails::on_link_ready(const PeerRecord& peer) {
    if (Wish* wish = all_.find(peer)) wish->copies = false;
}

// Whether it is time to try a rail that has not answered. What a rail has done is known for the
// whole host, so a dead one is tried once for all its ranks.
bool ExtraRails::take_turn_to_try(const Candidate& candidate, Time now) const {
    PathHealth& health = *candidate.health;
    const Duration pause = can_be_pinged(candidate.path)
                               ? doubled(timeouts_.ping, health.tries, 4 * timeouts_.attempt)
                               : doubled(timeouts_.attempt, health.tries, kLongestPauseForRail);
    if (health.tries != 0 && now - health.tried_at < pause) return false;
    health.tried_at = now;
    health.tries += health.tries < UINT8_MAX;
    return true;
}

// All are pinged at once, and the answers come in any order. So that the best are connected and not
// the quickest, a rail keeps its place through its first pings.
void ExtraRails::seek_rails(PeerRecord& peer, Time now) {
    const std::vector<Link*> rails = rails_of(peer.links());
    if (rails.empty()) return;
    std::vector<Path> taken;
    const auto take = [&](const Path& path) {
        if (std::ranges::none_of(taken, std::bind_front(same_addresses, path)))
            taken.push_back(path);
    };
    for (const auto& link : peer.links()) {
        if (!link->fenced_here()) take(link->path());
    }
    for (const Attempt& attempt : attempts_.of(peer)) take(attempt.path);

    std::vector<Path> awaited;
    const size_t most = peers_.process.most_rails();
    for (const Candidate& candidate : routes_.candidates(peer)) {
        if (taken.size() >= most || !attempts_.has_spare_slot()) return;
        PathHealth& health = *candidate.health;
        const auto overlaps = std::bind_front(share_a_port, candidate.path);
        if (candidate.fallback || !routes_.is_up(candidate.path) || now < health.barred_until ||
            !is_worth_a_rail(candidate.megabits, rails.front()->remote().megabits) ||
            std::ranges::any_of(taken, overlaps))
            continue;
        const bool has_place =
            taken.size() + awaited.size() < most && std::ranges::none_of(awaited, overlaps);
        if (health.proven()) health.tries = 0;
        if (!health.proven() && can_be_pinged(candidate.path)) {
            if (take_turn_to_try(candidate, now)) peer.channel.ping(candidate.path);
            if (has_place && !health.failing() && health.tries <= kPingsThatKeepAPlace)
                awaited.push_back(candidate.path);
        } else if (has_place && (health.proven() || take_turn_to_try(candidate, now))) {
            attempts_.start(peer, candidate, true, now);
            taken.push_back(candidate.path);
        }
    }
}

// One at a time for each rail, because the connector merges attempts that cross on one path. Each
// takes the flow label after the last one's.
void ExtraRails::seek_queue_pairs(const PeerRecord& peer, Time now) {
    for (const Link* rail : rails_of(peer.links())) {
        const auto is_on_rail = std::bind_front(same_addresses, rail->path());
        size_t count = 0;
        uint64_t last_id = 0;
        for (const auto& link : peer.links()) {
            if (link->fenced_here() || !is_on_rail(link->path())) continue;
            ++count;
            last_id = link->id();
        }
        if (count >= rail->remote().queue_pairs || !attempts_.has_spare_slot() ||
            std::ranges::any_of(attempts_.of(peer), is_on_rail, &Attempt::path))
            continue;
        const Candidate* candidate = routes_.best(peer, now, [&](const Candidate& each) {
            return is_on_rail(each.path) && each.path.carrier == rail->path().carrier &&
                   now >= each.health->barred_until;
        });
        const uint64_t id = (random_word() & ~kFlowBits) | ((last_id + 2) & kFlowBits) | 1;
        if (candidate) attempts_.start(peer, *candidate, true, now, id);
    }
}

void ExtraRails::seek_path_for_transfer(PeerRecord& peer, Time now, bool first_in_line) {
    if (!peer.channel.is_stranded() || !attempts_.of(peer).empty() ||
        now < attempts_.next_start(peer) || attempts_.waits_for_slot(peer) ||
        !cards_.obtain(peer, now))
        return;
    const auto serves = [&](const Path& path) {
        // A link from a port that came up late can precede the notice of that port.
        const std::vector<CardPort>& theirs = peer.contact().host_card().ports;
        return path.remote_port < theirs.size() &&
               peer.channel.stranded_transfer_fits(
                   peers_.process.fabric.ports[path.local_port].card.device,
                   theirs[path.remote_port].device);
    };
    const auto is_greeting = [&](const auto& link) {
        return link->alive() && serves(link->path());
    };
    if (std::ranges::any_of(peer.links(), is_greeting)) return;
    const Candidate* candidate = routes_.best(
        peer, now, [&](const Candidate& each) { return !each.fallback && serves(each.path); });
    if (!candidate) return;
    attempts_.has_slot(peer, first_in_line) ? attempts_.start(peer, *candidate, false, now)
                                            : attempts_.wait_for_slot(peer, now);
}

void ExtraRails::divert_if_stranded(const PeerRecord& peer, Time now) {
    if (!peer.channel.is_stranded()) {
        if (Wish* wish = all_.find(peer)) wish->stranded_since = kNever;
        return;
    }
    Wish& wish = all_[peer];
    wish.stranded_since = std::min(wish.stranded_since, now);
    if (!wish.copies && now - wish.stranded_since < 2 * timeouts_.attempt) return;
    if (!wish.copies)
        reporter_.trace("no working adapter has the key, so copying transfers between", peer,
                        nullptr);
    wish.copies = true;
    peer.channel.divert_stranded();
}

}  // namespace openib
