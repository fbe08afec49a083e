#include "btl_openib/peers/liveness.h"

#include <fmt/format.h>

#include "btl_openib/link/rails.h"

namespace openib {

bool Liveness::has_moved(const PeerRecord& peer) {
    Watch* watch = peer.links().empty() ? all_.find(peer) : &all_[peer];
    const uint32_t done = peer.channel.work_done();
    return watch && std::exchange(watch->done_when_served, done) != done;
}

void Liveness::on_request_repeated(const PeerRecord& peer, Time now) {
    if (!peer.links().empty()) all_[peer].asked_again_at = now;
}

Time Liveness::watch_links(PeerRecord& peer, Time now) {
    if (peer.links().empty()) return kNever;
    Time& next_look = all_[peer].next_look;
    if (now < next_look) return next_look;
    const bool at_rest = next_look != Time{} && look_at_links(peer, now) && !peer.has_work();
    next_look = at_rest ? Time{} : now + timeouts_.watch;
    return at_rest ? kNever : next_look;
}

// A probe waits behind the data of every rank of the host, and the others probably have as much.
Duration Liveness::patience_of(const Link& link) const {
    const auto bytes =
        static_cast<double>(peers_.worker.transfer_bytes_in_flight(link.path().local_port));
    const double seconds = 4 * bytes * peers_.process.local_size * 8 / 1e6 / link.remote().megabits;
    return timeouts_.link +
           std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

void Liveness::mind_greeting(const PeerRecord& peer, Link& link, Time now) const {
    if (link.initiator()) {
        // Soft iWARP accepts a connection before it starts to read the socket. A hello that arrives
        // in between lies there until more bytes follow. An empty write needs no key and no
        // receive.
        if (!(link.due() & Link::kHello) && link.has_room() &&
            link.adapter().device.is_soft_iwarp())
            link.write_by_key({}, {}, true);
        if (now - link.opened_at() > 2 * timeouts_.link) link.fail({Cause::kNoAnswer});
        return;
    }
    // The peer may have given its request up before we answered it, and others may need the slot.
    const bool slot_is_wanted = slots_.has_line() || connector_.waiting_requests() != 0;
    const Time asked_at = std::max(link.opened_at(), all_.of(peer).asked_again_at);
    if (now - asked_at > 4 * (slot_is_wanted ? timeouts_.attempt : timeouts_.link))
        link.fail({Cause::kNoAnswer});
}

// It also repeats what may have been lost.
bool Liveness::look_at_links(PeerRecord& peer, Time now) {
    ChannelControl& channel = peer.channel;
    const bool moved =
        std::exchange(all_[peer].done_when_watched, channel.work_done()) != channel.work_done();
    const bool dormant = peer.state() == PeerRecord::State::kDormant;
    const bool recovering = !dormant && peer.awaits_fence();
    const bool recalling = peers_.worker.is_recalling_ring(peer.name());
    // Without credits nothing can be sent, and only a read shows whether the peer is still there.
    const bool waiting = recovering || channel.has_notices() || (!moved && peer.has_work());
    bool at_rest = !moved && !waiting && !recalling &&
                   peer.links().size() <= useful_links(peer.links()).size() + peer.is_self;
    bool proven = false;
    for (const auto& link : peer.links()) {
        if (link->connected()) {
            const bool evicting = link->state() == Link::State::kEvicting &&
                                  now - link->state_since() > timeouts_.watch;
            at_rest = !link->watch(now, patience_of(*link), waiting || evicting) && at_rest;
            proven = proven || now - link->opened_at() > 2 * timeouts_.link;
        } else if (link->alive()) {
            mind_greeting(peer, *link, now);
        }
    }
    if (!peer.open() || !peer.connected()) return at_rest || (dormant && !peer.connected());

    // Links that connect and then carry nothing are as much trouble as none.
    if (!recovering && (moved || proven || !peer.has_work() || channel.is_paused()))
        trouble_.clear(peer);
    if (!moved && channel.has_messages()) channel.ask_for_acknowledgement();
    roll_call_.note_unacknowledged_wait(peer, moved);
    if (moved && peer.links().size() > 1) rail_watch_.watch_shares(peer, now);
    if (recovering || !moved) channel.repeat_questions();
    if (recalling) peers_.worker.repeat_ring_notice(peer.name());
    return at_rest;
}

bool Liveness::account_trouble(PeerRecord& peer, Time now, bool moved) {
    const bool needs_link = trouble_.needs_link(peer);
    const unsigned silences = peer.channel.silences();
    if (!needs_link && silences < kSuspiciousSilences && !all_.find(peer)) return false;
    const bool connected = peer.connected();
    const bool in_trouble =
        connected ? needs_link && trouble_.first_fault(peer) : needs_link || silences != 0;
    if (moved || !in_trouble) trouble_.restart_time(peer);
    const Time before = std::exchange(all_[peer].accounted_at, in_trouble ? now : Time{});
    if (!in_trouble) return false;

    if (!peers_.process.config.failover && peer.awaits_fence()) {
        const auto is_settled = [](const auto& link) {
            return link->alive() || link->fenced_here();
        };
        if (peer.has_work() && std::ranges::all_of(peer.links(), is_settled))
            trouble_.lose(peer, "Failover is off (btl_openib_failover)");
        return true;
    }
    // Time for which this process was stopped is no fault of the peer's.
    if (before != Time{} && (silences != 0 || connected || !attempts_.wait_is_excused(peer, now)))
        trouble_.add_time(peer, std::min(now - before, 2 * timeouts_.watch));
    if (connected) return true;
    if (roll_call_.has_run_out_of_time(peer, now)) {
        give_up(peer, now);
    } else if (trouble_.time_in(peer) > 2 * timeouts_.attempt) {
        cards_.look_for_new_card(peer, now);
    }
    return true;
}

void Liveness::give_up(PeerRecord& peer, Time now) {
    peers_.enter(peer, PeerRecord::State::kDormant);
    trouble_.restart_time(peer);
    for (const Attempt& attempt : attempts_.of(peer))
        trouble_.note_fault(peer, {attempt.path, {Cause::kNoAnswer}});
    for (const auto& link : peer.links()) {
        if (link->alive() && !link->was_ready())
            trouble_.note_fault(peer, {link->path(), {Cause::kNoAnswer}});
    }
    attempts_.cancel_all(peer, Cause::kClosed, now);
    peer.channel.drop_dispensable();
    if (!peer.has_work()) return;

    const double seconds = seconds_of(timeouts_.reconnect);
    if (trouble_.is_at_a_limit(peer))
        return trouble_.lose(
            peer,
            fmt::format("That has not changed for {:g} s (btl_openib_reconnect_timeout)", seconds));
    const char* advice = roll_call_.has_answered(peer)
                             ? "The peer is running; check the ports with openib_info"
                             : "Check that the peer is running, and the ports with openib_info. To "
                               "wait for a rank in a debugger, set that timeout to 0";
    trouble_.lose(peer,
                  fmt::format("{} for {:g} s (btl_openib_reconnect_timeout). {}",
                              peer.contact().has_card() ? "No path worked"
                                                        : "Its address could not be looked up",
                              seconds, advice));
}

}  // namespace openib
