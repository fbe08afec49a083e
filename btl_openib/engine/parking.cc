// A link makes way for a peer only if that peer has wanted one twice since the link was last used.
// A cycle over more peers than the cap never meets that test, where least-recently-used would close
// every link in every round. If a link must go all the same, it is the newest, so the rest stay.
#include "btl_openib/engine/parking.h"

#include "btl_openib/engine/worker.h"

namespace openib {
namespace {

bool may_be_parked(const Link& link, Time now) {
    const Peer& peer = peer_of(link);
    return link.takes_data() && peer.open() && !peer.is_self && now >= peer.attended->spared_until;
}

bool is_in_use(const Peer& peer) {
    return peer.sender.blocked() || peer.has_transfers() || peer.awaits_fence() ||
           (peer.transfers && peer.transfers->software.serving());
}

}  // namespace

// The fast paths keep no time, so use is noticed when someone looks.
Time Parking::last_use(Peer& peer, Time now) {
    Connection& connection = peer.connection();
    if (std::exchange(connection.traffic_when_seen, peer.traffic()) != peer.traffic() ||
        is_in_use(peer))
        connection.active_at = now;
    return connection.active_at;
}

Time Parking::serve(Peer& peer, Time now) {
    if (peer.is_self) return kNever;
    const Timeouts& timeouts = worker_.timeouts;
    const bool disconnected =
        peer.released && peer.users == 0 && peer.name.job != worker_.process.name.job;
    // Only its link tells a stopped process of another job from a dead one.
    const bool shows_life = worker_.heartbeats.watches(peer) || worker_.farewells.owes(peer.name);
    const Time used_at = last_use(peer, now);
    const Time idle_at = disconnected ? used_at + timeouts.turnover
                                      : (shows_life ? now : used_at) + timeouts.idle_link;
    if (peer.links.size() > 1) park_spare_link(peer, now);
    Time due = kNever;
    for (const auto& link : peer.links) {
        if (now >= idle_at && may_be_parked(*link, now)) link->start_eviction(false);
        if (link->state() == Link::State::kEvicting) {
            due = std::min(due, advance(*link, now));
        } else if (link->connected()) {
            due = std::min(due,
                           std::max({idle_at, peer.attended->spared_until, now + timeouts.watch}));
        }
    }
    return due;
}

// Two handshakes can both succeed, and a fast port can come back. One end tidies up, so that the
// two cannot each close the link that the other keeps.
void Parking::park_spare_link(Peer& peer, Time now) {
    const auto is_settled = [&](const auto& link) {
        return link->takes_data() && now - link->state_since() > worker_.timeouts.attempt;
    };
    if (peer.name.key() < worker_.process.name.key() ||
        !std::ranges::all_of(peer.links, is_settled))
        return;
    const std::vector<Link*> useful = useful_links(peer.links);
    for (const auto& link : peer.links) {
        if (std::ranges::find(useful, link.get()) == useful.end())
            return link->start_eviction(true);
    }
}

Time Parking::advance(Link& link, Time now) {
    Peer& peer = peer_of(link);
    const Time soon = now + std::chrono::milliseconds(1);
    if (!link.has_asked_to_evict()) {
        const bool unacknowledged = peer.sender.link() == &link && !peer.sender.all_acknowledged();
        if (unacknowledged && peer.sender.take_turn_to_solicit())
            peer.notices.solicit(worker_.closing);
        if (unacknowledged || (peer.transfers && peer.transfers->in_flight_on(link))) return soon;
        link.note_due(Link::kEvict);
        worker_.post(peer);
        return soon;
    }
    if (!link.eviction_is_agreed()) return now + worker_.timeouts.watch;
    // Our own kEvict must get there.
    if (!link.signalled_are_done() && now - link.state_since() < worker_.timeouts.link) return soon;
    link.fail({Cause::kEvicted});
    return now;
}

// A link that has just been made for work of ours gets a while to carry it.
void Parking::on_request(Link& link, bool urgent) {
    const Time now = Clock::now();
    Peer& peer = peer_of(link);
    const Duration turnover = worker_.timeouts.turnover;
    const bool is_needed =
        urgent ? is_in_use(peer) && now - link.opened_at() < turnover : is_in_use(peer);
    if (link.state() == Link::State::kReady && is_needed) {
        link.note_due(Link::kRejectEviction);
    } else {
        link.on_peer_evicts();
    }
}

void Parking::on_refusal(Link& link) {
    link.cancel_eviction();
    peer_of(link).connection().spared_until = Clock::now() + worker_.timeouts.ping;
    worker_.work.add_urgent(link.owner());
}

void Parking::note_demand(Peer& peer, Time now) {
    if (now - peer.wanted_at < worker_.timeouts.turnover) return;
    unused_since_ = std::max(unused_since_, std::exchange(peer.wanted_at, now));
}

bool Parking::make_room(Time now) {
    const uint32_t requests = worker_.connector.waiting_requests();
    uint32_t closing = 0;
    for (const Peer* peer : worker_.linked) {
        closing += std::ranges::count_if(peer->links, [&](const auto& link) {
            // A peer that is stopped will not agree, and the others must not wait for it.
            const bool stuck = link->alive() && !link->peer_has_asked_to_evict() &&
                               now - link->state_since() > 2 * worker_.timeouts.attempt;
            return link->state() >= Link::State::kEvicting && !stuck && !link->slot().expired();
        });
    }
    for (uint32_t lacking = worker_.slots.shortfall(requests, closing); lacking != 0; --lacking) {
        Link* link = quiet_link(std::exchange(unused_since_, {}), now);
        if (!link) link = dispensable_link(now);
        if (!link) return false;
        link->start_eviction(true);
    }
    return true;
}

bool Parking::has_spare_room(Peer& peer, Time now) {
    while (!invitations_.empty() && now - invitations_.front() > worker_.timeouts.ping)
        invitations_.pop_front();
    if (worker_.slots.spare() > invitations_.size()) return true;
    if (now - peer.wanted_at < worker_.timeouts.turnover) return false;
    if (Link* link = quiet_link(std::exchange(peer.wanted_at, now), now))
        link->start_eviction(false);
    return false;
}

Link* Parking::quiet_link(Time unused_since, Time now) {
    Link* quietest = nullptr;
    for (Peer* peer : worker_.linked) {
        const Time used_at = last_use(*peer, now);
        if (used_at >= unused_since || !may_be_parked(*peer->links.back(), now)) continue;
        quietest = peer->links.back().get();
        unused_since = used_at;
    }
    return quietest;
}

// An extra rail, then the newest link with nothing to do, then the oldest that has had its turn.
Link* Parking::dispensable_link(Time now) {
    const Timeouts& timeouts = worker_.timeouts;
    Link* newest_idle = nullptr;
    Link* oldest_busy = nullptr;
    for (Peer* peer : worker_.linked) {
        for (const auto& link : peer->links) {
            if (!may_be_parked(*link, now)) continue;
            const Duration age = now - link->state_since();
            if (link.get() != fastest_link(peer->links)) return link.get();
            if (!is_in_use(*peer)) {
                // Its first message may be on the way, or its answer.
                if (age > timeouts.ping / 16 &&
                    (!newest_idle || link->opened_at() > newest_idle->opened_at()))
                    newest_idle = link.get();
            } else if (age > timeouts.turnover &&
                       (!oldest_busy || link->opened_at() < oldest_busy->opened_at())) {
                oldest_busy = link.get();
            }
        }
    }
    return newest_idle ? newest_idle : oldest_busy;
}

}  // namespace openib
