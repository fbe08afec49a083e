#include "btl_openib/peers/connecting.h"

namespace openib {
namespace {

// For an open peer that seeks no first link.
PeerRecord::State state_by_links(const PeerRecord& peer) {
    using enum PeerRecord::State;
    const Links& links = peer.links();
    if (links.empty()) return peer.channel.datagram_path() ? kOnDatagrams : kKnown;
    if (peer.awaits_fence()) return peer.state() == kDormant ? kDormant : kRecovering;
    if (std::ranges::any_of(links,
                            [](const auto& link) { return link->state() == Link::State::kReady; }))
        return kLinked;
    return std::ranges::any_of(links, &Link::was_ready) ? kEvicting : kConnecting;
}

}  // namespace

void Connecting::on_needs_link(PeerRecord& peer, Time now) {
    using enum PeerRecord::State;
    if (peer.channel.lacks_way()) routes_.aim_datagrams(peer, now);
    const bool is_under_way = peer.state() == kConnecting || peer.state() == kRecovering;
    if (peer.connected() ? !extra_rails_.has_sought(peer)
                         : !is_under_way && trouble_.needs_link(peer))
        peers_.look_now(peer);
}

// The end that is invited connects, so that no queue pair is made unless both ends have room.
void Connecting::on_busy(PeerRecord& peer, Time now) {
    if (!peer.open() || !peer.links().empty() || peers_.closing() || is_invited(peer) ||
        !attempts_.of(peer).empty() || !peer.channel.datagram_path() ||
        !eviction_.has_spare_room(peer, now))
        return;
    eviction_.note_invitation(now);
    peer.channel.invite();
}

void Connecting::on_invited(PeerRecord& peer, Time now) {
    if (!peer.open() || (slots_.spare() == 0 && !eviction_.has_spare_room(peer, now))) return;
    all_[peer].invited = true;
    peers_.look_now(peer);
}

void Connecting::accept_invitation(PeerRecord& peer, Time now) {
    if (!cards_.obtain(peer, now) && cards_.is_fetching(peer)) return;
    all_[peer].invited = false;
    if (!peer.contact().has_card() || !peer.links().empty() || !attempts_.of(peer).empty() ||
        !attempts_.has_spare_slot())
        return;
    if (const Candidate* candidate = first_choice(peer, now))
        attempts_.start(peer, *candidate, true, now);
}

void Connecting::on_link_ready(PeerRecord& peer, const Link& link, Time now) {
    peers_.process.hosts.note_verdict(peer.contact(), link.path(), true, now);
    attempts_.on_link_ready(peer, link, now);
    extra_rails_.on_link_ready(peer);
    all_.erase(peer);
    if (peer.open()) peers_.enter(peer, PeerRecord::State::kLinked);
    cards_.announce_changed_ports(peer);
}

Time Connecting::serve(PeerRecord& peer, Time now) {
    using enum PeerRecord::State;
    attempts_.cancel_silent(peer, now);
    if (!peer.connected() && trouble_.needs_link(peer) &&
        (peers_.process.config.failover || !peer.awaits_fence())) {
        peers_.enter(peer, peer.awaits_fence() ? kRecovering : kConnecting);
        return search(peer, now, false);
    }
    peers_.enter(peer, state_by_links(peer));
    if (is_invited(peer) && !peers_.closing()) accept_invitation(peer, now);
    const bool wants_rails = extra_rails_.serve(peer, now);
    return wants_rails || !attempts_.of(peer).empty() ? now + timeouts_.watch : kNever;
}

void Connecting::serve_line(Time now) {
    attempts_.serve_line(
        [this](const PeerRecord& peer) {
            return peer.open() &&
                   (peer.connected() ? peer.channel.is_stranded() : trouble_.needs_link(peer));
        },
        [&](PeerRecord& peer) {
            peer.connected() ? extra_rails_.seek_path_for_transfer(peer, now, true)
                             : void(search(peer, now, true));
        });
}

Time Connecting::search(PeerRecord& peer, Time now, bool first_in_line) {
    if (!cards_.obtain(peer, now) || attempts_.waits_for_slot(peer)) return now + timeouts_.watch;
    if (now < attempts_.next_start(peer)) return attempts_.next_start(peer);
    for (const auto& link : peer.links()) {
        if (link->alive() && now - link->opened_at() < patience_for(link->path(), now))
            return now + timeouts_.watch;
    }
    const Candidate* candidate =
        attempts_.of(peer).empty() ? first_choice(peer, now) : second_choice(peer, now);
    if (candidate && attempts_.has_slot(peer, first_in_line)) {
        attempts_.start(peer, *candidate, false, now);
    } else if (candidate) {  // what has stayed silent gives its slots up
        attempts_.cancel_all(peer, Cause::kNoAnswer, now);
        for (const auto& link : peer.links()) {
            if (link->alive()) link->fail({Cause::kNoAnswer});
        }
        attempts_.wait_for_slot(peer, now);
    }
    const bool may_be_silent =
        std::ranges::count(attempts_.of(peer), Attempt::Turn::kPeers, &Attempt::turn) != 0;
    return now + (may_be_silent ? timeouts_.ping : timeouts_.watch);
}

// While other processes of the peer's host answer on this path, it is the peer that is slow.
Duration Connecting::patience_for(const Path& path, Time now) const {
    const PathHealth& health = peers_.process.hosts.health(path);
    return timeouts_.attempt *
           (health.proven() && now - health.heard_at < 5 * timeouts_.attempt ? 4 : 1);
}

bool Connecting::may_try(const PeerRecord& peer, const Candidate& candidate, Time now) const {
    const auto is_same = std::bind_front(same_route, candidate.path);
    const auto is_our_link_there = [&](const auto& link) {
        return link->alive() && link->initiator() && is_same(link->path());
    };
    if (std::ranges::any_of(attempts_.of(peer), is_same, &Attempt::path) ||
        std::ranges::any_of(peer.links(), is_our_link_there))
        return false;
    // The link to ourselves is there for atomics alone, so it must end at their adapter.
    const Card& own = peers_.process.hosts.own_card();
    if (peer.is_self && own.atomic_device &&
        own.ports[candidate.path.remote_port].device != own.atomic_device)
        return false;
    // A lesser carrier is for when the better one has plainly failed, not for when the peer is
    // slow.
    if (!candidate.fallback) return true;
    const Candidate* better =
        routes_.best(peer, now, [](const Candidate& other) { return !other.fallback; });
    if (!better || (candidate.health->proven() && better->health->failing())) return true;
    return trouble_.time_in(peer) > 5 * patience_for(better->path, now);
}

const Candidate* Connecting::first_choice(const PeerRecord& peer, Time now) const {
    const Candidate* best =
        routes_.best(peer, now, [&](const Candidate& each) { return may_try(peer, each, now); });
    // A stopped process makes a sound path of its host look failing, so each peer tries all in
    // turn.
    if (best && best->health->failures > 1) {
        const size_t failures = attempts_.failures_on(peer, best->path);
        const Candidate* less_tried = routes_.best(peer, now, [&](const Candidate& each) {
            return may_try(peer, each, now) && attempts_.failures_on(peer, each.path) < failures;
        });
        if (less_tried) best = less_tried;
    }
    // Faster paths that were passed over as unhealthy are pinged now and then. If one has come
    // back, later peers of that host will get it.
    for (const Candidate& faster : routes_.candidates(peer)) {
        if (!best || &faster == best) break;
        if (!can_be_pinged(faster.path) || now - faster.health->tried_at < timeouts_.attempt)
            continue;
        faster.health->tried_at = now;
        peer.channel.ping(faster.path);
    }
    return best;
}

// Null unless every attempt has been silent for a while.
const Candidate* Connecting::second_choice(const PeerRecord& peer, Time now) {
    bool out_of_patience = true;
    for (const Attempt& attempt : attempts_.of(peer)) {
        const Duration silence = now - attempt.news_at;
        const Duration usual =
            attempt.turn == Attempt::Turn::kPeerIsBusy ? 2 * timeouts_.attempt : timeouts_.ping;
        if (attempt.turn == Attempt::Turn::kOurs || silence < usual) return nullptr;
        out_of_patience = out_of_patience && silence > patience_for(attempt.path, now);
    }
    const Attempt& last = attempts_.of(peer).back();
    const bool gets_answers = peers_.process.hosts.health(last.path).heard_at > last.news_at;
    const Candidate* answering = routes_.best(peer, now, [&](const Candidate& each) {
        return can_be_pinged(each.path) && may_try(peer, each, now) &&
               each.health->heard_at > last.news_at && !gets_answers;
    });
    // A peer that was merely slow answers the ping and the request at about the same time. So the
    // attempt is given up only if it is still unanswered at the look after the ping's answer.
    Search& state = all_[peer];
    if (answering && state.other_path_answers) {
        state.other_path_answers = false;
        attempts_.cancel_all(peer, Cause::kNoAnswer, now);
        return answering;
    }
    if (answering) state.other_path_answers = true;
    if (state.pinging.is_due(now)) {
        state.pinging.note(now, timeouts_.ping, timeouts_.attempt / 2);
        routes_.ping_to_choose(peer);
    }
    if (!out_of_patience) return nullptr;
    return routes_.best(peer, now, [&](const Candidate& each) {
        return !can_be_pinged(each.path) && may_try(peer, each, now);
    });
}

}  // namespace openib
