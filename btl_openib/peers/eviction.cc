// A link makes way for a peer only if that peer has wanted one twice since the link was last used.
// A cycle over more peers than the cap never meets that test, where least-recently-used would close
// every link in every round. If a link must go all the same, it is the newest, so the rest stay.
#include "btl_openib/peers/eviction.h"

#include "btl_openib/link/rails.h"

namespace openib {
namespace {

bool is_in_use(const PeerRecord& peer) { return peer.channel.is_busy() || peer.awaits_fence(); }

}  // namespace

bool Eviction::may_evict(const PeerRecord& peer, const Link& link, Time now) const {
    return link.takes_data() && peer.open() && !peer.is_self && now >= all_.of(peer).spared_until;
}

// The fast paths keep no time, so use is noticed when someone looks.
Time Eviction::last_use(const PeerRecord& peer, Time now) {
    Use& use = all_[peer];
    const uint32_t traffic = peer.channel.traffic();
    if (traffic != use.traffic_when_seen || is_in_use(peer)) use.active_at = now;
    use.traffic_when_seen = traffic;
    return use.active_at;
}

void Eviction::on_last_link_gone(PeerRecord& peer) {
    peer.note_link_wanted(all_.of(peer).active_at);
    all_.erase(peer);
}

Time Eviction::serve(PeerRecord& peer, Time now, bool shows_life) {
    if (peer.is_self) return kNever;
    const bool disconnected = peer.is_released() && !peers_.is_of_our_job(peer);
    const Time used_at = last_use(peer, now);
    const Time idle_at = disconnected ? used_at + timeouts_.turnover
                                      : (shows_life ? now : used_at) + timeouts_.idle_link;
    if (peer.links().size() > 1) evict_spare_link(peer, now);
    Time due = kNever;
    for (const auto& link : peer.links()) {
        if (now >= idle_at && may_evict(peer, *link, now)) link->start_eviction(false);
        if (link->state() == Link::State::kEvicting) {
            due = std::min(due, advance(peer, *link, now));
        } else if (link->connected()) {
            due = std::min(due,
                           std::max({idle_at, all_.of(peer).spared_until, now + timeouts_.watch}));
        }
    }
    return due;
}

// Two handshakes can both succeed, and a fast port can come back. One end tidies up, so that the
// two cannot each close the link that the other keeps.
void Eviction::evict_spare_link(const PeerRecord& peer, Time now) const {
    const auto is_settled = [&](const auto& link) {
        return link->takes_data() && now - link->state_since() > timeouts_.attempt;
    };
    if (peer.name().key() < peers_.process.name.key() ||
        !std::ranges::all_of(peer.links(), is_settled))
        return;
    const std::vector<Link*> useful = useful_links(peer.links());
    for (const auto& link : peer.links()) {
        if (std::ranges::find(useful, link.get()) == useful.end())
            return link->start_eviction(true);
    }
}

Time Eviction::advance(const PeerRecord& peer, Link& link, Time now) const {
    const Time soon = now + std::chrono::milliseconds(1);
    if (!link.has_asked_to_evict()) {
        if (!peer.channel.drain(link)) return soon;
        link.note_due(Link::kEvict);
        peer.channel.post();
        return soon;
    }
    if (!link.eviction_is_agreed()) return now + timeouts_.watch;
    // Our own kEvict must get there.
    if (!link.signalled_are_done() && now - link.state_since() < timeouts_.link) return soon;
    link.fail({Cause::kEvicted});
    return now;
}

// A link that has just been made for work of ours gets a while to carry it.
void Eviction::on_request(const PeerRecord& peer, Link& link, bool urgent, Time now) const {
    const bool is_needed =
        is_in_use(peer) && (!urgent || now - link.opened_at() < timeouts_.turnover);
    if (link.state() == Link::State::kReady && is_needed) {
        link.note_due(Link::kRejectEviction);
        peer.channel.post();
        peers_.look_soon(peer);
    } else {
        link.on_peer_evicts();
    }
}

void Eviction::on_rejection(const PeerRecord& peer, Link& link, Time now) {
    link.cancel_eviction();
    all_[peer].spared_until = now + timeouts_.ping;
    peers_.look_now(peer);
}

void Eviction::note_demand(PeerRecord& peer, Time now) {
    if (now - peer.wanted_link_at() < timeouts_.turnover) return;
    earlier_demand_ = std::max(earlier_demand_, peer.note_link_wanted(now));
}

bool Eviction::make_room(Time now) {
    uint32_t closing = 0;
    for (const PeerRecord* peer : peers_.linked()) {
        closing += std::ranges::count_if(peer->links(), [&](const auto& link) {
            if (link->state() < Link::State::kEvicting) return false;
            // A peer that is stopped will not agree, and the others must not wait for it.
            const bool stuck = link->alive() && !link->peer_has_asked_to_evict() &&
                               now - link->state_since() > 2 * timeouts_.attempt;
            return !stuck && !link->slot().expired();
        });
    }
    for (uint32_t lacking = slots_.shortfall(connector_.waiting_requests(), closing); lacking != 0;
         --lacking) {
        Link* link = quiet_link(std::exchange(earlier_demand_, {}), now);
        if (!link) link = dispensable_link(now);
        if (!link) return false;
        link->start_eviction(true);
    }
    return true;
}

bool Eviction::has_spare_room(PeerRecord& peer, Time now) {
    while (!invitations_.empty() && now - invitations_.front() > timeouts_.ping)
        invitations_.pop_front();
    if (slots_.spare() > invitations_.size()) return true;
    if (now - peer.wanted_link_at() < timeouts_.turnover) return false;
    if (Link* link = quiet_link(peer.note_link_wanted(now), now)) link->start_eviction(false);
    return false;
}

Link* Eviction::quiet_link(Time unused_since, Time now) {
    Link* quietest = nullptr;
    for (const PeerRecord* peer : peers_.linked()) {
        const Time used_at = last_use(*peer, now);
        if (used_at >= unused_since || !may_evict(*peer, *peer->links().back(), now)) continue;
        quietest = peer->links().back().get();
        unused_since = used_at;
    }
    return quietest;
}

// An extra rail, then the newest link with nothing to do, then the oldest that has had its turn.
Link* Eviction::dispensable_link(Time now) const {
    Link* newest_idle = nullptr;
    Link* oldest_busy = nullptr;
    for (const PeerRecord* peer : peers_.linked()) {
        for (const auto& link : peer->links()) {
            if (!may_evict(*peer, *link, now)) continue;
            const Duration age = now - link->state_since();
            if (link.get() != fastest_link(peer->links())) return link.get();
            if (!is_in_use(*peer)) {
                // Its first message may be on the way, or its answer.
                if (age > timeouts_.ping / 16 &&
                    (!newest_idle || link->opened_at() > newest_idle->opened_at()))
                    newest_idle = link.get();
            } else if (age > timeouts_.turnover &&
                       (!oldest_busy || link->opened_at() < oldest_busy->opened_at())) {
                oldest_busy = link.get();
            }
        }
    }
    return newest_idle ? newest_idle : oldest_busy;
}

}  // namespace openib
