#include "btl_openib/peers/closer.h"

#include <fmt/format.h>

namespace openib {
namespace {

constexpr uint8_t kDatagramGoodbyes = 3;
constexpr Duration kNextLook = std::chrono::milliseconds(1);

}  // namespace

Time Closer::advance(PeerRecord& peer, Time now) {
    using enum PeerRecord::State;
    if (peer.open()) {
        peer.channel.drop_dispensable();
        if (peer.has_work()) return now + timeouts_.ping;
        // A peer that is connecting or recovering would wait for us in vain, so it gets a moment to
        // become reachable.
        const bool is_coming = !peer.is_self && !peer.connected() && !peer.links().empty();
        if (is_coming && !has_waited(peer, now, timeouts_.watch)) return now + kNextLook;
        start_leaving(peer);
    }
    cancel_attempts(peer);
    if (peer.state() == kLeaving) {
        if (const Time due = exchange_goodbyes(peer, now); due != kNever) return due;
        plan_farewell(peer, now);
        enter(peer, kClosing);
    }
    if (!peer.has_ended()) {
        for (const auto& link : peer.links()) link->fail({Cause::kClosed});
        const Time due = recovery_.tear_down_links(peer, now);
        if (!finish_closing(peer)) return std::min(due, now + timeouts_.ping);
    }
    return peer.open() ? kNever : await_return(peer, now);
}

// The peer may have started again before we read its goodbye, so what it has not received counts as
// sent after that.
void Closer::on_goodbye(PeerRecord& peer, const event::Goodbye& goodbye) {
    if (peer.heard_goodbye() || goodbye.secret != peer.contact().secret) return;
    peer.note_goodbye();
    if (peer.lost()) return;
    peer.channel.on_goodbye(goodbye.received);
    if (peer.open()) start_leaving(peer);
    peer.channel.post();
    peers_.look_now(peer);
}

void Closer::on_restart(PeerRecord& peer, uint64_t secret) {
    cancel_attempts(peer);
    all_[peer].next_secret = secret;
    enter(peer, PeerRecord::State::kClosing);
    if (!finish_closing(peer)) peers_.look_now(peer);
}

void Closer::enter(PeerRecord& peer, PeerRecord::State state) {
    peers_.enter(peer, state);
    if (Parting* parting = all_.find(peer)) parting->waiting_since = kNever;
}

bool Closer::has_waited(const PeerRecord& peer, Time now, Duration long_enough) {
    Time& since = all_[peer].waiting_since;
    since = std::min(since, now);
    return now - since >= long_enough;
}

void Closer::start_leaving(PeerRecord& peer) {
    enter(peer, PeerRecord::State::kLeaving);
    if (peer.connected()) peer.channel.say_goodbye();
}

void Closer::cancel_attempts(const PeerRecord& peer) {
    for (const Attempt& attempt : attempts_.of(peer)) {
        if (peers_.closing() && !peer.heard_goodbye() && attempt.turn != Attempt::Turn::kOurs)
            farewells_.send(peer.name(), peer.contact().secret, attempt.path, attempt.id);
    }
    attempts_.cancel_all(peer, Cause::kClosed, {});
}

// Gives kNever once the goodbyes are done.
Time Closer::exchange_goodbyes(const PeerRecord& peer, Time now) {
    if (peer.is_self) return kNever;
    const bool heard = peer.heard_goodbye();
    if (peer.connected()) {
        peer.channel.post();
        const bool said =
            !peer.channel.has_notices() && std::ranges::all_of(peer.links(), [](const auto& link) {
                return !link->connected() || link->signalled_are_done();
            });
        // Our goodbye is all that the peer needs. Its answer only shows that it has read it.
        const Duration enough = said || heard ? timeouts_.watch : 2 * timeouts_.attempt;
        return (said && heard) || has_waited(peer, now, enough) ? kNever : now + kNextLook;
    }
    if (heard || !peer.channel.datagram_path()) return kNever;
    Parting& parting = all_[peer];
    if (now < parting.next_goodbye) return parting.next_goodbye;
    if (parting.datagram_goodbyes == kDatagramGoodbyes) return kNever;
    if (!peer.channel.say_goodbye()) return now + kNextLook;
    ++parting.datagram_goodbyes;
    return parting.next_goodbye = now + timeouts_.retransmit;
}

// A peer that has not answered a goodbye may yet send, and must not count that as lost.
void Closer::plan_farewell(const PeerRecord& peer, Time now) {
    if (peer.heard_goodbye() || peer.channel.traffic() == 0 || peer.is_self ||
        peers_.shares_a_fence(peer))
        return;
    std::optional<Path> path = peer.channel.datagram_path();
    if (!path && peer.contact().has_card()) path = routes_.best_datagram_path(peer, now);
    if (path || peers_.process.config.carriers.has_name_service)
        farewells_.owe(peer.name(), peer.contact().secret, path.value_or(name_service_path()));
}

// False until the links have gone.
bool Closer::finish_closing(PeerRecord& peer) {
    using enum PeerRecord::State;
    if (!peer.links().empty() || peer.channel.is_pinned_by_transfers()) return false;
    if (peer.channel.has_transfers() && !peers_.closing())
        trouble_.lose(peer, "The peer finalized while a put, get or atomic on it was under way");
    peers_.worker.clear_link_state(peer.name(), true);
    peer.channel.close(peer.heard_goodbye());
    enter(peer, peer.lost() ? kLost : kGone);
    if (!peer.lost() && !peers_.closing() && all_.of(peer).next_secret != 0) reopen(peer);
    return true;
}

void Closer::reopen(PeerRecord& peer) {
    peer.note_restart();
    const bool whole = peer.channel.restart(all_.of(peer).next_secret);
    on_reopened_(peer);
    peers_.enter(peer, PeerRecord::State::kKnown);
    reporter_.trace("starting anew between", peer, nullptr);
    if (!whole) trouble_.lose(peer, "The peer finalized while a long message to it was under way");
    peers_.look_now(peer);
}

// Messages for a process that has finalized are for its next session, if it starts one.
Time Closer::await_return(PeerRecord& peer, Time now) {
    if (!peer.channel.has_messages()) return kNever;
    const bool wanted = !peers_.closing() && !peer.is_released();
    if (wanted && !has_waited(peer, now, timeouts_.reconnect)) {
        cards_.look_for_new_card(peer, now);
        return now + timeouts_.watch;
    }
    if (wanted) {
        peers_.process.host.log.report(
            "finalized",
            fmt::format("messages between {} were dropped: the peer had finalized, and "
                        "has not started again within btl_openib_reconnect_timeout.",
                        reporter_.name_both_ends(peer, nullptr)));
    }
    peer.channel.drop_messages();
    return kNever;
}

}  // namespace openib
