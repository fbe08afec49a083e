// The end of a link. What it carried is sent again only after both ends have flushed or destroyed
// their queue pairs, so that nothing late can land on top of the replay.
#include <fmt/format.h>

#include "btl_openib/engine/adapter_events.h"
#include "btl_openib/engine/supervisor.h"

namespace openib {
namespace {

// All that one cable breaks within this time shares one line of log.
constexpr auto kLogInterval = std::chrono::seconds(30);

// The peer can be back before we have heard of the failure.
bool is_replaced(const Peer& peer, const Link& failed) {
    return std::ranges::any_of(peer.links, [&](const auto& link) {
        return link->ready() && link->started > failed.started &&
               share_a_port(link->path, failed.path);
    });
}

}  // namespace

// True while a link is draining.
bool Supervisor::recover(Peer& peer, Time now) {
    bool draining = false;
    for (const auto& link : peer.links) {
        if (link->state == Link::State::kFailing) {
            if (link->cause == Link::kFlushed) handle_adapter_events(core_, inbound_, link->queues);
            if (peer.open()) core_.connector.note_failure(peer, *link, now);
            if (link->was_ready && is_replaced(peer, *link)) {
                ++core_.counters.reconnections;
            } else if (link->was_ready) {
                ++peer.links_to_replace;
            }
            link->start_draining(now);
        }
        if (link->state != Link::State::kDraining) continue;
        inbound_.absorb();
        if (link->drained(now)) {
            tear_down(peer, *link);
        } else {
            draining = true;
        }
    }
    for (size_t index = 0; index < peer.links.size();) {
        Link& link = *peer.links[index];
        const bool done = may_retire(peer, link);
        if (done && link.buffers_lent == 0) {
            retire(peer, link);
            peer.links.erase(peer.links.begin() + static_cast<ptrdiff_t>(index));
        } else {
            draining = draining || done || link.state == Link::State::kFailing;
            ++index;
        }
    }
    return draining;
}

void Supervisor::tear_down(Peer& peer, Link& link) {
    link.destroy_queue_pair(peer.open());
    inbound_.absorb();
    link.reclaim();
    peer.control.forget(link);
    if (peer.state == Peer::State::kLeaving && link.was_ready) peer.control.say_goodbye();
    if (!peer.open()) return;
    if (link.owes_fenced) peer.control.notify(Kind::kFenced, Fence{link.id});
    if (link.fatal) {
        peer.first_fault = Fault{link.path, link.cause};
        core_.lose(peer, "Another connection would fail in the same way");
    } else if (const auto obstacle = peer.transfers.beyond_recovery(link)) {
        peer.note_fault(link.path, "the peer closed it after a failure");
        core_.lose(peer, *obstacle);
    } else if (peer.is_self) {
        inbound_.on_fence(peer, link.id, true);  // both ends are ours
    } else if (link.was_ready) {
        repeat_questions(peer);
        if (peer.receiver.has_ring())
            peer.control.notify(Kind::kRingOffer, peer.receiver.ring_offer());
    }
}

bool Supervisor::may_retire(const Peer& peer, const Link& link) const {
    if (link.state != Link::State::kFencing) return false;
    if (!link.was_ready || peer.state >= Peer::State::kClosing) return true;
    return peer.open() && link.fenced_by_peer && core_.config.failover;
}

void Supervisor::retire(Peer& peer, Link& link) {
    if (peer.sender.link() == &link) peer.sender.unbind();
    peer.sender.forget_waiting();  // the acknowledgement that we asked for may be lost
    peer.transfers.withdraw(link);
    if (!link.was_ready || !peer.open()) return;
    ++core_.counters.failovers;
    // The end that was only told of the failure leaves the telling to the other.
    if (link.cause.empty()) return;
    if (link.cause == Link::kFlushed && !link.port.active) link.cause = "the port went down";
    const std::chrono::duration<double> pause = Clock::now() - link.failed_at;
    const auto period = std::chrono::system_clock::now().time_since_epoch() / kLogInterval;
    core_.host.log.report(
        fmt::format("recovered {} {}", link.port.card.name, period),
        fmt::format("recovered the connection between {} after {:.2f} s: {}. No data was lost.",
                    core_.name_both_ends(peer, &link.path), pause.count(), link.cause));
}

// A question or its answer may have gone down with a link.
void Supervisor::repeat_questions(Peer& peer) {
    for (const auto& link : peer.links) {
        if (link->was_ready && link->state == Link::State::kFencing && !link->fenced_by_peer)
            peer.control.notify(Kind::kFence, Fence{link->id});
    }
    peer.software_atomics.repeat();
}

}  // namespace openib
