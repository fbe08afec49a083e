#include "btl_openib/engine/closing.h"

#include <fmt/format.h>

#include "btl_openib/engine/cards.h"
#include "btl_openib/engine/dialling.h"
#include "btl_openib/engine/path_choice.h"
#include "btl_openib/engine/recovery.h"

namespace openib {
namespace {

using State = Peer::State;

constexpr uint8_t kDatagramGoodbyes = 3;
constexpr Duration kNextLook = std::chrono::milliseconds(1);

bool has_waited(Peer& peer, Time now, Duration long_enough) {
    Time& since = peer.connection().parting_since;
    since = std::min(since, now);
    return now - since >= long_enough;
}

// Under mpirun, every rank of a job has had what it needs before any starts to close. Under srun,
// MPI_Finalize may wait only for the ranks of one host.
bool shares_a_fence(const Worker& worker, const Peer& peer) {
    return peer.name.job == worker.process.name.job && worker.config.carriers.has_name_service;
}

// A peer that has not answered a goodbye may yet send, and must not count that as lost.
void plan_farewell(Worker& worker, const Peer& peer) {
    if (peer.heard_goodbye || peer.traffic() == 0 || peer.is_self || shares_a_fence(worker, peer))
        return;
    std::optional<Path> path;
    if (const DatagramAddress address = peer.datagrams.address(); address.destination) {
        path = address.destination->path;
        path->remote_datagram_qpn = address.qpn;
    } else if (peer.contact.has_card()) {
        path = best_datagram_path(worker, peer);
    }
    if (path || worker.config.carriers.has_name_service)
        worker.farewells.owe(peer.name, peer.contact.secret, path.value_or(name_service_path()));
}

void start_leaving(Worker& worker, Peer& peer) {
    worker.peers.set_state(peer, State::kLeaving);
    if (peer.attended) peer.attended->parting_since = kNever;
    if (peer.connected()) peer.notices.queue(Kind::kGoodbye);
}

// A peer that is connecting or recovering would wait for us in vain, so it gets a moment to become
// reachable.
bool may_say_goodbye(Worker& worker, Peer& peer, Time now) {
    if (peer.has_work()) return false;
    const bool is_coming = !peer.is_self && !peer.connected() && !peer.links.empty();
    return !is_coming || has_waited(peer, now, worker.timeouts.watch);
}

// Gives kNever once the goodbyes are done.
Time exchange_goodbyes(Worker& worker, Peer& peer, Time now) {
    if (peer.is_self) return kNever;
    if (peer.connected()) {
        worker.post(peer);
        const bool said =
            !peer.notices.pending() && std::ranges::all_of(peer.links, [](const auto& link) {
                return !link->connected() || link->signalled_are_done();
            });
        // Our goodbye is all that the peer needs. Its answer only shows that it has read it.
        const Duration enough =
            said || peer.heard_goodbye ? worker.timeouts.watch : 2 * worker.timeouts.attempt;
        return (said && peer.heard_goodbye) || has_waited(peer, now, enough) ? kNever
                                                                             : now + kNextLook;
    }
    if (peer.heard_goodbye || !peer.datagrams.has_address() ||
        peer.goodbyes_sent > kDatagramGoodbyes)
        return kNever;
    if (peer.goodbyes_sent != 0 && now < peer.wanted_at) return peer.wanted_at;
    if (peer.goodbyes_sent == kDatagramGoodbyes) return kNever;
    if (!worker.datagrams.say_goodbye(peer)) return now + kNextLook;
    ++peer.goodbyes_sent;
    return peer.wanted_at = now + worker.timeouts.retransmit;
}

void reopen(Worker& worker, Peer& peer) {
    Connection& connection = peer.connection();
    peer.previous_secret = peer.contact.secret;
    peer.contact = {};
    peer.contact.secret = std::exchange(connection.next_secret, 0);
    peer.receiver.restart(worker.mailbox, kFirstSequence);
    peer.datagrams = {};
    peer.transfers.reset();
    peer.is_closing = peer.heard_goodbye = false;
    peer.traffic_when_judged = 0;
    const Connection before = std::exchange(connection, {});
    connection.waits_for_slot = before.waits_for_slot;
    connection.fetching_card = before.fetching_card;
    worker.peers.set_state(peer, State::kOpen);
    worker.datagrams.on_route_changed(peer);
    worker.trace("starting anew between", peer, nullptr);
    if (!peer.sender.restart(kFirstSequence))
        worker.lose(peer, "The peer finalized while a long message to it was under way");
    worker.work.add_urgent(peer);
}

// False until the links have gone.
bool finish_closing(Worker& worker, Peer& peer) {
    const bool serves_atomic = peer.transfers && peer.transfers->software.serving();
    const bool may_be_copying =
        worker.in_background_call && peer.transfers && peer.transfers->has_diverted();
    if (!peer.links.empty() || may_be_copying || (serves_atomic && !worker.closing)) return false;
    if (peer.has_transfers() && !worker.closing)
        worker.lose(peer, "The peer finalized while a put, get or atomic on it was under way");
    if (peer.transfers) peer.transfers->close();
    if (peer.lost || worker.closing) {
        peer.sender.drop_all(peer.lost);
    } else if (peer.heard_goodbye) {
        peer.sender.sift_numbered();
    }
    worker.rings.take_back(peer);
    peer.notices.clear();
    peer.receiver.restart(worker.mailbox, peer.receiver.next());
    if (peer.attended) peer.attended->parting_since = kNever;
    worker.peers.set_state(peer, State::kGone);
    worker.datagrams.on_route_changed(peer);
    if (!peer.lost && !worker.closing && peer.attended && peer.attended->next_secret != 0)
        reopen(worker, peer);
    return true;
}

// Messages for a process that has finalized are for its next session, if it starts one.
Time await_return(Worker& worker, Peer& peer, Time now) {
    if (peer.sender.idle()) return kNever;
    const bool wanted = !worker.closing && !(peer.released && peer.users == 0);
    if (wanted && !has_waited(peer, now, worker.timeouts.reconnect)) {
        look_for_new_card(worker, peer, now);
        return now + worker.timeouts.watch;
    }
    if (wanted) {
        worker.process.host.log.report(
            "finalized",
            fmt::format("messages between {} were dropped: the peer had finalized, and "
                        "has not started again within btl_openib_reconnect_timeout.",
                        worker.name_both_ends(peer, nullptr)));
    }
    peer.sender.drop_all(false);
    return kNever;
}

}  // namespace

Time part(Worker& worker, Peer& peer, Time now) {
    if (peer.open()) {
        peer.sender.drop_dispensable();
        if (!may_say_goodbye(worker, peer, now))
            return now + (peer.has_work() ? worker.timeouts.ping : kNextLook);
        start_leaving(worker, peer);
    }
    hang_up(worker, peer);
    if (peer.state == State::kLeaving) {
        if (const Time due = exchange_goodbyes(worker, peer, now); due != kNever) return due;
        plan_farewell(worker, peer);
        worker.peers.set_state(peer, State::kClosing);
    }
    if (peer.state == State::kClosing) {
        for (const auto& link : peer.links) link->fail({Cause::kClosed});
        const Time due = tear_down_links(worker, peer, now);
        if (!finish_closing(worker, peer)) return std::min(due, now + worker.timeouts.ping);
    }
    return peer.open() ? kNever : await_return(worker, peer, now);
}

// Windows are freed collectively, so nobody waits for a background message.
bool lacks_last_messages(const Worker& worker, const Peer& peer) {
    return !shares_a_fence(worker, peer) && peer.sender.has_foreground();
}

void on_peer_closing(Peer& peer) {
    peer.is_closing = true;
    peer.receiver.pausing = false;
}

void send_handshake_goodbye(Worker& worker, ProcessName process, uint64_t secret, const Path& path,
                            uint64_t link_id) {
    const Peer* peer = worker.peers.find(process);
    const bool is_known = peer && peer->contact.secret == secret;
    worker.connector.say_goodbye(process, secret, path, link_id,
                                 is_known ? peer->receiver.next() : kFirstSequence);
}

// The peer may have started again before we read its goodbye, so what it has not received counts as
// sent after that.
void on_goodbye(Worker& worker, Peer& peer, uint32_t received) {
    if (std::exchange(peer.heard_goodbye, true) || peer.lost) return;
    peer.sender.merge_ack(received);
    peer.sender.sift_backlog();
    if (peer.open()) start_leaving(worker, peer);
    worker.work.add_urgent(peer);
}

void on_restart(Worker& worker, Peer& peer, uint64_t secret) {
    hang_up(worker, peer);
    peer.connection().next_secret = secret;
    worker.peers.set_state(peer, State::kClosing);
    if (!finish_closing(worker, peer)) worker.work.add_urgent(peer);
}

// Its last delivery may still be running, outside the lock.
Time time_to_forget(const Worker& worker, const Peer& peer, Time now) {
    // The numbers of software atomics would be lost with it.
    const bool keeps_numbers =
        peer.open() && peer.transfers && peer.transfers->software.has_been_used();
    if (!peer.released || peer.users != 0 || peer.name.job == worker.process.name.job ||
        peer.lost || peer.attended || keeps_numbers || worker.closing)
        return kNever;
    const bool is_referred_to = peer.is_waiting() || peer.waits_for_port ||
                                worker.inbound.has_paused() || worker.mailbox.may_refer_to(peer) ||
                                worker.deliveries != 0 || worker.in_background_call ||
                                peer.receiver.has_fragments();
    if (is_referred_to) return now + worker.timeouts.watch;
    const bool has_endpoint = __atomic_load_n(&peer.mtl_data, __ATOMIC_ACQUIRE);
    return has_endpoint ? kNever : peer.wanted_at + worker.timeouts.attempt;
}

}  // namespace openib
