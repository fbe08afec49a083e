#include "btl_openib/engine/recovery.h"

#include "btl_openib/engine/cards.h"
#include "btl_openib/engine/closing.h"
#include "btl_openib/engine/dialling.h"
#include "btl_openib/engine/events.h"

namespace openib {
namespace {

constexpr auto kRailBarredFor = std::chrono::minutes(10);

// The peer can be back before we have heard of the failure.
bool is_replaced(const Peer& peer, const Link& failed) {
    return std::ranges::any_of(peer.links, [&](const auto& link) {
        return link->connected() && link->opened_at() > failed.opened_at() &&
               share_a_port(link->path(), failed.path());
    });
}

void on_failed(Worker& worker, Peer& peer, Link& link, Time now) {
    const Failure& failure = link.failure();
    Connection& connection = peer.connection();
    if (!link.initiator() && !link.was_ready()) worker.connector.forget(link.id(), false);
    // An idle queue pair never notices that its partner has gone.
    if (!peer.heard_goodbye && (failure.is_fault() || failure.cause == Cause::kClosed)) {
        if (worker.closing && !peer.open() && !peer.lost) {
            send_handshake_goodbye(worker, peer.name, peer.contact.secret, link.path(), link.id());
        } else {
            worker.connector.tell(Handshake::Step::kReset, peer.name, peer.contact.secret,
                                  link.path(), link.id());
        }
    }
    if (!peer.open()) return;
    note_path_failure(worker, peer, link.path(), failure, link.opened_at());
    if (link.awaits_fence()) {
        ++(is_replaced(peer, link) ? worker.counters.reconnections : connection.links_to_replace);
    } else if (!link.was_ready() && failure.cause != Cause::kInlineIgnored) {
        connection.dialling.note(now, worker.timeouts.attempt / 200, worker.timeouts.attempt);
    }
}

// If the request itself is at fault, it will fail on the other link too.
bool can_do_without(const Peer& peer, const Link& link) {
    return link.failure().cause == Cause::kBadRequest && peer.sender.link() != &link &&
           !peer.is_self && fastest_link(peer.links);
}

void on_fenced_here(Worker& worker, Peer& peer, Link& link, Time now) {
    peer.notices.forget(link);
    if (peer.state == Peer::State::kLeaving && link.was_ready()) peer.notices.queue(Kind::kGoodbye);
    if (!peer.open()) return;
    const Failure& failure = link.failure();
    Connection& connection = peer.connection();
    if (failure.is_fault() && (link.initiator() || link.was_ready()))
        connection.note_fault(link.path(), failure, link.was_ready());
    if (failure.is_fatal() && !can_do_without(peer, link)) {
        connection.first_fault = Fault{link.path(), failure};
        return worker.lose(peer, "Another connection would fail in the same way");
    }
    if (link.awaits_fence() && failure.is_fault() && failure.cause != Cause::kInlineIgnored)
        record_outage(worker, peer, link, now);
    if (failure.is_fatal()) worker.hosts.health(link.path()).barred_until = now + kRailBarredFor;
    if (const auto obstacle =
            peer.transfers ? peer.transfers->beyond_recovery(link) : std::nullopt) {
        connection.note_fault(link.path(), failure);
        return worker.lose(peer, *obstacle);
    }
    if (peer.is_self) return on_fence(peer, link.id(), false);  // both ends are ours
    if (link.was_ready()) {
        repeat_questions(peer);
        worker.rings.repeat_offer(peer);
    }
}

bool may_retire(const Worker& worker, const Peer& peer, const Link& link) {
    if (!link.fenced_here()) return false;
    if (!link.awaits_fence() || peer.state >= Peer::State::kClosing) return true;
    if (peer.is_self && std::ranges::any_of(peer.links, [&](const auto& end) {
            return end->id() == link.id() && !end->fenced_here();
        }))
        return false;
    return peer.open() && link.fenced_by_peer() && worker.config.failover;
}

void retire(Worker& worker, Peer& peer, Link& link, Time now) {
    if (peer.sender.link() == &link) {
        peer.sender.unbind();
        worker.datagrams.on_route_changed(peer);
    }
    peer.sender.allow_soliciting();  // the acknowledgement that we asked for may be lost
    peer.notices.forget(link);
    if (peer.transfers) peer.transfers->withdraw(link);
    if (!peer.is_self) worker.slots.note_leaving(link.slot());
    if (!link.was_ready() || !peer.open()) return;
    const Cause cause = link.failure().cause;
    if (cause == Cause::kEvicted) {
        ++worker.counters.parkings;
        ++peer.parkings;
        worker.trace("parked", peer, &link.path());
    } else if (cause != Cause::kInlineIgnored) {
        ++worker.counters.failovers;
        // The end that was only told of the failure leaves the telling to the other.
        if (link.failure().is_fault()) record_recovery(worker, peer, link, now);
    }
}

void on_last_link_gone(Worker& worker, Peer& peer) {
    std::erase(worker.linked, &peer);
    worker.counters.linked_peers -= !peer.is_self;
    peer.links.shrink_to_fit();
    peer.wanted_at = peer.connection().active_at;
    peer.traffic_when_judged = peer.traffic();
}

}  // namespace

Time tear_down_links(Worker& worker, Peer& peer, Time now) {
    Time due = kNever;
    if (std::ranges::all_of(peer.links, &Link::alive)) return due;
    for (const auto& link : peer.links) {
        if (link->alive() || link->fenced_here()) continue;
        if (link->state() == Link::State::kFailed) {
            // A message about a failure names the peer's host, which is on its card.
            const Time card_due = link->state_since() + worker.timeouts.ping;
            if (peer.open() && link->awaits_fence() && !has_card(worker, peer, now) &&
                now < card_due) {
                due = std::min(due, card_due);
                continue;
            }
            on_failed(worker, peer, *link, now);
        }
        worker.inbound.absorb();
        due = std::min(due, link->tear_down(now, worker.closing && !peer.open()));
        if (link->fenced_here()) on_fenced_here(worker, peer, *link, now);
    }
    for (size_t index = 0; index < peer.links.size();) {
        Link& link = *peer.links[index];
        if (link.take_fence_answer())
            peer.notices.queue(Kind::kFenced, bytes_of(Subject{link.id()}));
        const bool done = may_retire(worker, peer, link);
        if (done && !link.in_delivery()) {
            retire(worker, peer, link, now);
            peer.links.erase(peer.links.begin() + static_cast<ptrdiff_t>(index));
        } else {
            if (done) due = std::min(due, now + std::chrono::milliseconds(1));
            ++index;
        }
    }
    if (peer.links.empty()) on_last_link_gone(worker, peer);
    return due;
}

void on_fence(Peer& peer, uint64_t link_id, bool asks) {
    bool known = false;
    for (const auto& link : peer.links) {
        if (link->id() != link_id) continue;
        known = true;
        link->on_peer_fenced(asks);
    }
    if (asks && !known) peer.notices.queue(Kind::kFenced, bytes_of(Subject{link_id}));
}

void repeat_questions(Peer& peer) {
    for (const auto& link : peer.links) {
        if (link->awaits_fence() && link->fenced_here() && !link->fenced_by_peer())
            peer.notices.queue(Kind::kFence, bytes_of(Subject{link->id()}));
    }
    if (peer.transfers) peer.transfers->software.repeat();
}

}  // namespace openib
