#include "btl_openib/engine/supervisor.h"

#include <fmt/format.h>

#include "btl_openib/base/pace.h"
#include "btl_openib/engine/adapter_events.h"

namespace openib {
namespace {

using namespace std::chrono_literals;

// Our goodbye is an answer, so its loss costs the peer no more than a broken link after its own.
constexpr Duration kLongestWaitForLastSend = 200ms;

bool needs_a_link(const Peer& peer) {
    return peer.has_work() || (!peer.dormant && std::ranges::any_of(peer.links, awaits_fence));
}

size_t rails_wanted(const Core& core, const Peer& peer) {
    if (!peer.transfers.wants_rails() || core.closing) return 1;
    return peer.card ? std::min(core.resources.most_rails, peer.card->ports.size())
                     : core.resources.most_rails;
}

bool waited(Peer& peer, Time now, Duration long_enough) {
    if (!peer.waiting_since) peer.waiting_since = now;
    return now - *peer.waiting_since >= long_enough;
}

}  // namespace

void Supervisor::serve(Peer& peer, Time now) {
    if (peer.state == Peer::State::kGone) return;
    if (!std::exchange(peer.watched, true)) core_.watched.push_back(&peer);
    bool busy = core_.connector.mind_attempts(peer, now);
    // A message about a failure names the peer's host, which is on its card.
    if (peer.open() && std::ranges::any_of(peer.links, awaits_fence) && !has_card(peer)) return;
    busy = recover(peer, now) || busy;
    if (peer.open()) {
        if (peer.sender.blocked()) inbound_.absorb_ring(peer);
        core_.pump(peer);
        busy = keep_connected(peer, now) || busy;
        const bool stuck =
            std::exchange(peer.done_when_served, peer.work_done()) == peer.work_done();
        const bool waits = core_.closing ? !peer.sender.idle() : peer.sender.blocked() && stuck;
        if (waits && peer.sender.link() && peer.sender.first_wait())
            peer.control.solicit(core_.closing);
    }
    if (core_.closing || !peer.open()) busy = part(peer, now);
    core_.pump(peer);
    if (busy) core_.agenda.add(peer);
}

bool Supervisor::has_card(Peer& peer) {
    if (peer.card || peer.card_refused) return true;
    if (!std::exchange(peer.card_wanted, true)) card_requests_.push_back(&peer);
    return false;
}

void Supervisor::on_card(Peer& peer, std::optional<Card> card) {
    peer.card_wanted = false;
    peer.card_refused = !card;
    if (card && !peer.card) peer.card = std::move(card);
    core_.agenda.add_urgent(peer);
}

bool Supervisor::keep_connected(Peer& peer, Time now) {
    const bool connected = peer.first_ready_link() != nullptr;
    if (connected) peer.seeking_since.reset();
    if (!core_.config.failover && std::ranges::any_of(peer.links, awaits_fence)) {
        if (peer.has_work()) core_.lose(peer, "Failover is off (btl_openib_failover)");
        return false;
    }
    if (!connected && !needs_a_link(peer)) return false;
    if (!connected && peer.in_trouble_for >= core_.config.reconnect_timeout) {
        peer.dormant = true;
        peer.in_trouble_for = {};
        peer.seeking_since.reset();
        if (!peer.has_work()) return false;
        Connector::note_silence(peer);
        core_.lose(
            peer,
            fmt::format("No path worked for {:g} s (btl_openib_reconnect_timeout). Check that the "
                        "peer is running, and the ports with openib_info",
                        std::chrono::duration<double>(core_.config.reconnect_timeout).count()));
        return true;
    }
    const size_t wanted = rails_wanted(core_, peer);
    bool seeking = false;
    if (!connected || wanted > 1 || peer.links.size() > 1) {
        if (!has_card(peer)) return false;
        seeking = peer.card && core_.connector.seek(peer, wanted, now);
    }
    if (connected && peer.transfers.awaits_rails() &&
        (!seeking || waited(peer, now, head_start(core_.config)))) {
        peer.transfers.settle_rails();
        peer.waiting_since.reset();
    }
    return seeking || !connected;
}

// True until the peer is gone.
bool Supervisor::part(Peer& peer, Time now) {
    const bool connected = peer.first_ready_link() != nullptr;
    if (peer.open()) {
        // A peer that is connecting or recovering would wait for us in vain, so it too gets a
        // goodbye.
        const bool unreachable =
            !peer.is_self && !connected &&
            (needs_a_link(peer) || std::ranges::any_of(peer.links, &Link::alive));
        if (peer.has_work() || unreachable) return true;
        peer.state = connected && !peer.is_self ? Peer::State::kLeaving : Peer::State::kClosing;
        if (peer.state == Peer::State::kLeaving) peer.control.say_goodbye();
    }
    if (peer.state == Peer::State::kLeaving) {
        const auto is_sending = [](const auto& link) {
            return link->ready() && !link->signalled_are_done();
        };
        const bool said = !peer.control.pending() && std::ranges::none_of(peer.links, is_sending);
        if (connected &&
            !(peer.heard_goodbye && (said || waited(peer, now, kLongestWaitForLastSend))))
            return true;
        peer.state = Peer::State::kClosing;
    }
    for (const auto& link : peer.links) link->fail({});
    recover(peer, now);
    // An attempt that is stuck inside librdmacm must not keep the application's work waiting.
    if (std::ranges::any_of(peer.links, &Link::was_ready)) return true;

    if (!peer.transfers.idle() && !core_.closing)
        core_.lose(peer, "The peer finalized while a put, get or atomic on it was under way");
    peer.sender.close(peer.lost);
    peer.transfers.close();
    if (!peer.links.empty()) return true;
    core_.take_back_ring(peer);
    peer.control.clear();
    peer.routes = {};
    peer.state = Peer::State::kGone;
    return false;
}

void Supervisor::watch(Time now, Duration since_last) {
    for (Port& port : core_.fabric.ports) {
        if (!port.active) follow_port(core_, port);  // not every driver announces the return
    }
    std::erase_if(core_.watched,
                  [](const Peer* peer) { return peer->state == Peer::State::kGone; });
    for (Peer* peer : core_.watched) watch_peer(*peer, now, since_last);
}

void Supervisor::watch_peer(Peer& peer, Time now, Duration since_last) {
    const bool moved = std::exchange(peer.done_when_watched, peer.work_done()) != peer.work_done();
    const bool recovering = std::ranges::any_of(peer.links, awaits_fence);
    // Without credits nothing can be sent, and only a read shows whether the peer is still there.
    const bool waiting = recovering || peer.control.pending() || (!moved && peer.has_work());
    bool proven = false;
    for (const auto& link : peer.links) {
        if (!link->ready()) continue;
        link->watch(now, core_.config.link_timeout, waiting);
        proven = proven || now - link->started > 2 * core_.config.link_timeout;
    }
    if (!peer.open()) return;

    // Links that connect and then carry nothing are as much trouble as none.
    const bool connected = peer.first_ready_link() != nullptr;
    if (connected && !recovering && (moved || proven || !peer.has_work())) {
        peer.in_trouble_for = {};
        peer.first_fault.reset();
    } else if (needs_a_link(peer) && (!connected || peer.first_fault)) {
        peer.in_trouble_for = moved ? Duration{} : peer.in_trouble_for + since_last;
    }
    if (!connected) {
        peer.card_refused = false;
        return;
    }
    if (!moved && !peer.sender.idle()) {
        inbound_.absorb_ring(peer);
        peer.sender.pump();
        if (!peer.sender.idle()) peer.control.solicit(core_.closing);
    }
    if (!moved) peer.software_atomics.repeat();
    if (recovering) repeat_questions(peer);
    core_.pump(peer);
    if (peer.transfers.wants_rails() && peer.rails().size() < rails_wanted(core_, peer))
        core_.agenda.add(peer);
}

}  // namespace openib
