#include "btl_openib/engine/supervisor.h"

#include <fmt/format.h>

#include "btl_openib/engine/cards.h"
#include "btl_openib/engine/closing.h"
#include "btl_openib/engine/detours.h"
#include "btl_openib/engine/dialling.h"
#include "btl_openib/engine/recovery.h"
#include "btl_openib/engine/stopped_peers.h"

namespace openib {
namespace {

// A probe waits behind the data of every rank of the host, and the others probably have as much.
Duration patience_of(const Worker& worker, const Link& link) {
    const auto bytes =
        static_cast<double>(worker.transfer_context.bytes_in_flight[link.path().local_port]);
    const double seconds = 4 * bytes * worker.process.local_size * 8 / 1e6 / link.remote().megabits;
    return worker.timeouts.link +
           std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

// The peer may have given its request up before we answered it, and others may need the slot.
Duration patience_for_hello(const Worker& worker, const Link& link) {
    if (link.initiator()) return 2 * worker.timeouts.link;
    const bool slot_is_wanted =
        !worker.slots.waiting.empty() || worker.connector.waiting_requests() != 0;
    return 4 * (slot_is_wanted ? worker.timeouts.attempt : worker.timeouts.link);
}

Time hello_due_since(const Link& link) {
    return std::max(link.opened_at(),
                    link.initiator() ? Time{} : peer_of(link).attended->asked_again_at);
}

// Soft iWARP accepts a connection before it starts to read the socket. A hello that arrives in
// between lies there until more bytes follow. An empty write needs no key and no receive.
void push_hello(Link& link) {
    if (link.initiator() && !(link.due() & Link::kHello) && link.has_room() &&
        link.adapter().device.is_soft_iwarp())
        link.write_by_key({}, {}, true);
}

// Looks for faults that nothing reports, and repeats what may have been lost.
void watch_links(Worker& worker, Peer& peer, Time now) {
    Connection& connection = peer.connection();
    const bool moved =
        std::exchange(connection.done_when_watched, peer.work_done()) != peer.work_done();
    const bool recovering = !connection.dormant && peer.awaits_fence();
    const bool recalling = worker.rings.is_recalling(peer);
    // Without credits nothing can be sent, and only a read shows whether the peer is still there.
    const bool waiting = recovering || peer.notices.pending() || (!moved && peer.has_work());
    bool at_rest = !moved && !waiting && !recalling &&
                   peer.links.size() <= useful_links(peer.links).size() + peer.is_self;
    bool proven = false;
    for (const auto& link : peer.links) {
        if (link->connected()) {
            const bool parking = link->state() == Link::State::kEvicting &&
                                 now - link->state_since() > worker.timeouts.watch;
            at_rest = !link->watch(now, patience_of(worker, *link), waiting || parking) && at_rest;
            proven = proven || now - link->opened_at() > 2 * worker.timeouts.link;
        } else if (link->alive()) {
            push_hello(*link);
            if (now - hello_due_since(*link) > patience_for_hello(worker, *link))
                link->fail({Cause::kNoAnswer});
        }
    }
    connection.links_at_rest = at_rest || (connection.dormant && !peer.connected());
    if (!peer.open() || !peer.connected()) return;
    // Links that connect and then carry nothing are as much trouble as none.
    if (!recovering && (moved || proven || !peer.has_work() || peer.sender.paused())) {
        connection.in_trouble_for = {};
        connection.first_fault.reset();
    }
    if (!moved && !peer.sender.idle()) {
        worker.inbound.absorb_ring(peer);
        peer.sender.pump();
        if (!peer.sender.idle()) peer.notices.solicit(worker.closing);
    }
    note_unacknowledged_wait(worker, peer, moved);
    if (moved && peer.links.size() > 1) worker.rail_watch.watch_shares(peer, now);
    if (recovering || !moved) repeat_questions(peer);
    if (recalling) worker.rings.repeat_offer(peer);
}

void give_up(Worker& worker, Peer& peer) {
    Connection& connection = peer.connection();
    connection.dormant = true;
    connection.in_trouble_for = {};
    for (const OpenDial& dial : connection.dials)
        connection.note_fault(dial.path, {Cause::kNoAnswer});
    for (const auto& link : peer.links) {
        if (link->alive() && !link->was_ready())
            connection.note_fault(link->path(), {Cause::kNoAnswer});
    }
    hang_up(worker, peer);
    peer.sender.drop_dispensable();
    if (!peer.has_work()) return;
    const double seconds = seconds_of(worker.timeouts.reconnect);
    const std::optional<Fault>& fault = connection.first_fault;
    if (fault && fault->failure.is_limit())
        return worker.lose(
            peer,
            fmt::format("That has not changed for {:g} s (btl_openib_reconnect_timeout)", seconds));
    const char* advice = connection.roll_call.answers != 0
                             ? "The peer is running; check the ports with openib_info"
                             : "Check that the peer is running, and the ports with openib_info. To "
                               "wait for a rank in a debugger, set that timeout to 0";
    worker.lose(peer, fmt::format("{} for {:g} s (btl_openib_reconnect_timeout). {}",
                                  peer.contact.has_card() ? "No path worked"
                                                          : "Its address could not be looked up",
                                  seconds, advice));
}

// Counts the time for which the peer has been wanted and out of reach. False if it is in no
// trouble.
bool account_trouble(Worker& worker, Peer& peer, Time now, bool moved) {
    const bool needs_link = needs_a_link(worker, peer);
    const bool unheard = !peer.sender.link() && peer.datagrams.silences() != 0;
    if (!peer.attended && !needs_link && peer.datagrams.silences() < 2) return false;
    Connection& connection = peer.connection();
    // Time for which this process was stopped is no fault of the peer's.
    const Time before = std::exchange(connection.looked_at, now);
    const Duration elapsed =
        before == Time{} ? Duration{} : std::min(now - before, 2 * worker.timeouts.watch);
    const bool connected = peer.connected();
    const bool in_trouble =
        connected ? needs_link && connection.first_fault : needs_link || unheard;
    if (moved || !in_trouble) connection.in_trouble_for = {};
    if (!in_trouble) {
        connection.looked_at = {};
        return false;
    }
    if (!worker.config.failover && peer.awaits_fence()) {
        const auto is_settled = [](const auto& link) {
            return link->alive() || link->fenced_here();
        };
        if (peer.has_work() && std::ranges::all_of(peer.links, is_settled))
            worker.lose(peer, "Failover is off (btl_openib_failover)");
        return true;
    }
    if (unheard || connected || !wait_is_excused(worker, peer, now))
        connection.in_trouble_for += elapsed;
    if (connected) return true;
    if (has_run_out_of_time(worker, peer, now)) {
        give_up(worker, peer);
    } else if (connection.in_trouble_for > 2 * worker.timeouts.attempt) {
        look_for_new_card(worker, peer, now);
    }
    return true;
}

Time serve_open(Worker& worker, Peer& peer, Time now, bool moved) {
    Sender& sender = peer.sender;
    if (sender.blocked() || worker.closing) worker.inbound.absorb_ring(peer);
    worker.post(peer);
    if (peer.owes_wake) worker.wake_behind_messages(peer);
    const bool waits =
        worker.closing ? !sender.idle() : sender.blocked() && !moved && !sender.held();
    if (waits && sender.link() && sender.take_turn_to_solicit())
        peer.notices.solicit(worker.closing);
    Time due = worker.datagrams.serve(peer, now);
    if (!peer.links.empty()) due = std::min(due, worker.parking.serve(peer, now));
    if (account_trouble(worker, peer, now, moved)) due = std::min(due, now + worker.timeouts.watch);
    if (!peer.open()) return due;
    due = std::min(due, mind_dials(worker, peer, now));
    if (peer.transfers && peer.attended) Detours::take_stranded(worker, peer, now);
    return due;
}

// With no link and none on the way, nothing can write to its ring or take a notice.
void shed_connection(Worker& worker, Peer& peer) {
    const Connection& connection = *peer.attended;
    if (!peer.links.empty() || !connection.dials.empty()) return;
    worker.rings.take_back(peer);
    peer.notices.clear();
    if (!peer.has_work() && !peer.is_suspected && !connection.fetching_card &&
        !connection.waits_for_slot && !connection.invited &&
        (peer.open() || peer.state == Peer::State::kGone))
        peer.attended.reset();
}

}  // namespace

bool supervise(Worker& worker, Peer& peer, Time now, Time soon) {
    peer.watched = true;
    const bool moved = peer.attended && std::exchange(peer.attended->done_when_served,
                                                      peer.work_done()) != peer.work_done();
    if (worker.link_context.verbs_are_forbidden && peer.open() && !worker.closing) [[unlikely]]
        worker.lose(peer, kChangedCredentials);
    Time due = tear_down_links(worker, peer, now);
    bool at_rest = true;
    if (!peer.links.empty()) {
        Connection& connection = peer.connection();
        const bool looks = now >= connection.watch_at;
        if (looks && connection.watch_at != Time{}) watch_links(worker, peer, now);
        if (looks) connection.watch_at = now + worker.timeouts.watch;
        at_rest = std::exchange(connection.links_at_rest, false) && !peer.has_work();
        if (at_rest) connection.watch_at = {};
        if (!at_rest) due = std::min(due, connection.watch_at);
    }
    if (peer.open()) due = std::min(due, serve_open(worker, peer, now, moved));
    if (worker.closing || !peer.open()) due = std::min(due, part(worker, peer, now));
    worker.post(peer);

    peer.background_transfers = peer.background_transfers && peer.has_transfers();
    const bool can_move =
        peer.open() && peer.connected() &&
        ((peer.sender.blocked() && !peer.sender.held()) || peer.background_transfers ||
         (peer.transfers && (peer.transfers->blocked() || peer.is_self) && peer.has_transfers()));
    if (can_move || (peer.notices.pending() && peer.connected())) due = std::min(due, soon);
    if (at_rest) {
        peer.watched = false;
        peer.sender.close_fast_path();
    }
    if (peer.attended) shed_connection(worker, peer);
    worker.work.set_deadline(peer, due);
    if (due == kNever && !peer.has_work()) {
        const Time forget_at = time_to_forget(worker, peer, now);
        forget_at <= now ? worker.peers.forget(peer) : worker.work.set_deadline(peer, forget_at);
    }
    return moved;
}

}  // namespace openib
