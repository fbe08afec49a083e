#include "btl_openib/engine/admission.h"

#include "btl_openib/engine/cards.h"
#include "btl_openib/engine/closing.h"
#include "btl_openib/engine/dialling.h"
#include "btl_openib/engine/stopped_peers.h"
#include "btl_openib/engine/worker.h"

namespace openib {
namespace {

OpenDial* dial_with_id(Peer* peer, uint64_t id) {
    if (!peer || !peer->attended) return nullptr;
    const auto found = std::ranges::find(peer->attended->dials, id, &OpenDial::id);
    return found == peer->attended->dials.end() ? nullptr : &*found;
}

}  // namespace

LinkOwner::Verdict Admission::admit(const Handshake& request, const Path& path, LinkSlot* slot) {
    const std::lock_guard hold(worker_.lock);
    Peer& peer = worker_.peers.named(request.from);
    worker_.work.add(peer);
    if (!recognise(worker_, peer, request.reply_secret) || !peer.open()) {
        if (worker_.closing)
            send_handshake_goodbye(worker_, request.from, request.reply_secret, path,
                                   request.link_id);
        return Verdict::kIgnored;
    }
    if (!slot) return Verdict::kAdmitted;
    LinkSlots& slots = worker_.slots;
    if (!peer.is_self && request.optional && slots.spare() == 0) return Verdict::kNoRoom;
    if (!peer.is_self && !slots.may_accept()) {
        worker_.parking.note_demand(peer, Clock::now());
        return Verdict::kLater;
    }
    *slot = peer.is_self ? LinkSlots::uncounted() : slots.take(false);
    return Verdict::kAdmitted;
}

bool Admission::adopt(const Handshake& heard, const LinkTerms& terms, uint64_t attempt_id,
                      const std::shared_ptr<QueuePair>& queue_pair) {
    const std::lock_guard hold(worker_.lock);
    Peer& peer = worker_.peers.named(heard.from);
    worker_.work.add_urgent(peer);
    const OpenDial* dial = dial_with_id(&peer, attempt_id);
    if (dial) end_dial(worker_, peer, *dial, nullptr);
    if ((terms.initiator && !dial) || heard.reply_secret != peer.contact.secret || !peer.open())
        return false;
    if (peer.links.empty()) {
        worker_.linked.push_back(&peer);
        worker_.counters.linked_peers += !peer.is_self;
    }
    peer.links.push_back(std::make_unique<Link>(worker_.link_context, peer, queue_pair, terms));
    peer.connection().active_at = Clock::now();
    worker_.in_use = true;
    worker_.pump(peer);
    return true;
}

void Admission::on_attempt_news(ProcessName name, uint64_t id, AttemptNews news) {
    const std::lock_guard hold(worker_.lock);
    Peer* peer = worker_.peers.find(name);
    OpenDial* dial = dial_with_id(peer, id);
    if (!dial) return;
    dial->news_at = Clock::now();
    dial->turn = news == AttemptNews::kAsked  ? OpenDial::Turn::kPeers
                 : news == AttemptNews::kBusy ? OpenDial::Turn::kPeerIsBusy
                                              : OpenDial::Turn::kOurs;
    if (news == AttemptNews::kAsked) {
        worker_.work.add(*peer);
    } else if (dial->path.carrier ==
               CarrierKind::kDatagram) {  // the others go another way than data
        worker_.hosts.note_verdict(peer->contact, dial->path, true);
    }
}

void Admission::on_request_repeated(ProcessName name) {
    const std::lock_guard hold(worker_.lock);
    const Peer* peer = worker_.peers.find(name);
    if (peer && peer->attended) peer->attended->asked_again_at = Clock::now();
}

void Admission::on_failure(ProcessName name, uint64_t id, const Failure& failure) {
    const std::lock_guard hold(worker_.lock);
    Peer* peer = worker_.peers.find(name);
    if (!peer) return;
    worker_.inbound.absorb();  // a goodbye, a kEvict or a better cause may lie there
    if (const OpenDial* dial = dial_with_id(peer, id)) end_dial(worker_, *peer, *dial, &failure);
    for (const auto& link : peer->links) {
        if (link->id() == id) link->fail(failure);
    }
    worker_.work.add_urgent(*peer);
}

bool Admission::has_link(ProcessName name, uint64_t id) {
    const std::lock_guard hold(worker_.lock);
    const Peer* peer = worker_.peers.find(name);
    return peer && std::ranges::find(peer->links, id, &Link::id) != peer->links.end();
}

void Admission::on_goodbye(ProcessName name, uint64_t secret, uint32_t received) {
    const std::lock_guard hold(worker_.lock);
    Peer* peer = worker_.peers.find(name);
    if (!peer || peer->contact.secret != secret) return;
    worker_.inbound.absorb();
    openib::on_goodbye(worker_, *peer, received);
}

void Admission::on_limit() {
    const std::lock_guard hold(worker_.lock);
    worker_.slots.on_limit(Clock::now());
}

void Admission::on_forbidden(ProcessName name) {
    const std::lock_guard hold(worker_.lock);
    worker_.link_context.verbs_are_forbidden = true;
    if (Peer* peer = worker_.peers.find(name)) worker_.work.add_urgent(*peer);
}

void Admission::on_present(ProcessName name, bool is_echo) {
    const std::lock_guard hold(worker_.lock);
    if (Peer* peer = worker_.peers.find(name)) on_roll_call_answer(*peer, is_echo);
}

void Admission::on_liveness(const Handshake& message, const Path& path) {
    using Step = Handshake::Step;
    const std::lock_guard hold(worker_.lock);
    if (message.step == Step::kAlive) return worker_.heartbeats.on_answer(message);
    if (message.step == Step::kDetach)
        return worker_.farewells.forget(message.from, message.reply_secret);
    const bool is_heartbeat = message.step == Step::kHeartbeat;
    if (is_heartbeat) worker_.farewells.owe(message.from, message.reply_secret, path);
    worker_.connector.tell(is_heartbeat ? Step::kAlive : Step::kDetach, message.from,
                           message.reply_secret, path, worker_.config.wait_for_stopped ? 0 : 1);
}

void Admission::send_datagram(const Path& path, ByteView bytes) {
    const std::lock_guard hold(worker_.lock);
    worker_.datagrams.send_handshake(path, bytes);
}

}  // namespace openib
