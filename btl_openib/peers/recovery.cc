#include "btl_openib/peers/recovery.h"

#include "btl_openib/link/rails.h"

namespace openib {
namespace {

constexpr auto kRailBarredFor = std::chrono::minutes(10);

// The peer can be back before we have heard of the failure.
bool is_replaced(const PeerRecord& peer, const Link& failed) {
    return std::ranges::any_of(peer.links(), [&](const auto& link) {
        return link->connected() && link->opened_at() > failed.opened_at() &&
               share_a_port(link->path(), failed.path());
    });
}

// If the request itself is at fault, it will fail on the other link too.
bool can_do_without(const PeerRecord& peer, const Link& link) {
    return link.failure().cause == Cause::kBadRequest && !peer.channel.sends_messages_on(link) &&
           !peer.is_self && fastest_link(peer.links());
}

}  // namespace

void Recovery::on_link_ready(const PeerRecord& peer) {
    if (links_to_replace_.of(peer) != 0) {
        --links_to_replace_[peer];
        ++counters().reconnections;
    }
    peer.channel.repeat_questions();
}

void Recovery::on_failed(const PeerRecord& peer, const Link& link, Time now) {
    const Failure& failure = link.failure();
    if (!link.initiator() && !link.was_ready()) connector_.forget(link.id(), false);
    // An idle queue pair never notices that its partner has gone.
    if (!peer.heard_goodbye() && (failure.is_fault() || failure.cause == Cause::kClosed)) {
        if (peers_.closing() && !peer.open() && !peer.lost()) {
            farewells_.send(peer.name(), peer.contact().secret, link.path(), link.id());
        } else {
            connector_.tell(Handshake::Step::kReset, peer.name(), peer.contact().secret,
                            link.path(), link.id());
        }
    }
    if (!peer.open()) return;
    attempts_.note_path_failure(peer, link.path(), failure, link.opened_at(), now);
    if (link.awaits_fence()) {
        ++(is_replaced(peer, link) ? counters().reconnections : links_to_replace_[peer]);
    } else if (!link.was_ready() && failure.cause != Cause::kInlineIgnored) {
        attempts_.back_off(peer, link.path(), now);
    }
}

void Recovery::on_fenced_here(PeerRecord& peer, const Link& link, Time now) {
    const std::optional<std::string> obstacle = peer.channel.on_fenced_here(link);
    if (!peer.open()) return;
    const Failure& failure = link.failure();
    if (failure.is_fault() && (link.initiator() || link.was_ready()))
        trouble_.note_fault(peer, {link.path(), failure, link.was_ready()});
    if (failure.is_fatal() && !can_do_without(peer, link))
        return trouble_.lose(peer, "Another connection would fail in the same way",
                             Fault{link.path(), failure});
    if (link.awaits_fence() && failure.is_fault() && failure.cause != Cause::kInlineIgnored)
        reporter_.record_link_event(health::Kind::kOutage, peer, link, now);
    if (failure.is_fatal())
        peers_.process.hosts.health(link.path()).barred_until = now + kRailBarredFor;
    if (obstacle) {
        trouble_.note_fault(peer, {link.path(), failure});
        return trouble_.lose(peer, *obstacle);
    }
    if (peer.is_self) {  // both ends are ours
        for (const auto& end : peer.links()) {
            if (end->id() == link.id()) end->on_peer_fenced(false);
        }
    } else if (link.was_ready()) {
        peer.channel.repeat_questions();
        peers_.worker.repeat_ring_notice(peer.name());
    }
}

bool Recovery::may_remove(const PeerRecord& peer, const Link& link) const {
    if (!link.fenced_here()) return false;
    if (!link.awaits_fence() || peer.state() >= PeerRecord::State::kClosing) return true;
    if (peer.is_self && std::ranges::any_of(peer.links(), [&](const auto& end) {
            return end->id() == link.id() && !end->fenced_here();
        }))
        return false;
    return peer.open() && link.fenced_by_peer() && peers_.process.config.failover;
}

void Recovery::remove(const PeerRecord& peer, const Link& link, Time now) {
    if (!peer.is_self) slots_.note_leaving(link.slot());
    const Cause cause = link.failure().cause;
    if (link.was_ready() && peer.open() && cause == Cause::kEvicted) {
        ++counters().parkings;
        reporter_.trace("parked", peer, &link.path());
    } else if (link.was_ready() && peer.open() && cause != Cause::kInlineIgnored) {
        ++counters().failovers;
        // The end that was only told of the failure leaves the report to the other.
        if (link.failure().is_fault())
            reporter_.record_link_event(health::Kind::kRecovery, peer, link, now);
    }
    peer.channel.remove_link(link);
}

Time Recovery::tear_down_links(PeerRecord& peer, Time now) {
    const Links& links = peer.links();
    Time due = kNever;
    if (std::ranges::all_of(links, &Link::alive)) return due;
    for (const auto& link : links) {
        if (link->alive() || link->fenced_here()) continue;
        if (link->state() == Link::State::kFailed) {
            // A message about a failure names the peer's host, which is on its card.
            const Time card_due = link->state_since() + peers_.process.timeouts.ping;
            if (peer.open() && link->awaits_fence() && !cards_.obtain(peer, now) &&
                now < card_due) {
                due = std::min(due, card_due);
                continue;
            }
            on_failed(peer, *link, now);
        }
        peers_.worker.absorb();  // adds no link and removes none: it only queues events
        due = std::min(due, link->tear_down(now, peers_.closing() && !peer.open()));
        if (link->fenced_here()) on_fenced_here(peer, *link, now);
    }
    for (size_t index = 0; index < links.size();) {
        Link& link = *links[index];
        if (link.take_fence_answer()) peer.channel.answer_fence(link);
        const bool done = may_remove(peer, link);
        if (done && !link.in_delivery()) {
            remove(peer, link, now);
        } else {
            if (done) due = std::min(due, now + std::chrono::milliseconds(1));
            ++index;
        }
    }
    if (links.empty()) {
        peers_.on_last_link_gone(peer);
        eviction_.on_last_link_gone(peer);
    }
    return due;
}

}  // namespace openib
