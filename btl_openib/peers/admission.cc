#include "btl_openib/peers/admission.h"

namespace openib {

LinkOwner::Verdict Admission::admit(const Handshake& request, const Path& path, LinkSlot* slot) {
    const std::lock_guard hold(lock_);
    PeerRecord& peer = to_.peers.named(request.from);
    to_.peers.look_soon(peer);
    if (!to_.cards.recognise(peer, request.reply_secret) || !peer.open()) {
        if (to_.peers.closing())
            to_.farewells.send(request.from, request.reply_secret, path, request.link_id);
        return Verdict::kIgnored;
    }
    if (!slot) return Verdict::kAdmitted;
    if (!peer.is_self && request.optional && to_.slots.spare() == 0) return Verdict::kNoRoom;
    if (!peer.is_self && !to_.slots.may_accept()) {
        to_.eviction.note_demand(peer, Clock::now());
        return Verdict::kLater;
    }
    *slot = peer.is_self ? LinkSlots::uncounted() : to_.slots.take(false);
    return Verdict::kAdmitted;
}

bool Admission::adopt(const Handshake& heard, const LinkTerms& terms, uint64_t attempt_id,
                      const std::shared_ptr<QueuePair>& queue_pair) {
    const std::lock_guard hold(lock_);
    const Time now = Clock::now();
    PeerRecord& peer = to_.peers.named(heard.from);
    to_.peers.look_now(peer);
    const bool was_ours = to_.attempts.end(peer, attempt_id, nullptr, now);
    if ((terms.initiator && !was_ours) || heard.reply_secret != peer.contact().secret ||
        !peer.open())
        return false;
    if (peer.links().empty()) to_.peers.on_first_link(peer);
    to_.eviction.on_new_link(peer, now);
    peer.channel.add_link(queue_pair, terms);
    return true;
}

void Admission::on_attempt_news(ProcessName name, uint64_t id, AttemptNews news) {
    const std::lock_guard hold(lock_);
    if (const PeerRecord* peer = to_.peers.find(name))
        to_.attempts.on_news(*peer, id, news, Clock::now());
}

void Admission::on_request_repeated(ProcessName name) {
    const std::lock_guard hold(lock_);
    if (const PeerRecord* peer = to_.peers.find(name))
        to_.liveness.on_request_repeated(*peer, Clock::now());
}

void Admission::on_failure(ProcessName name, uint64_t id, const Failure& failure) {
    const std::lock_guard hold(lock_);
    const PeerRecord* peer = to_.peers.find(name);
    if (!peer) return;
    catch_up_();  // a goodbye, a kEvict or a better cause may lie there
    to_.attempts.end(*peer, id, &failure, Clock::now());
    for (const auto& link : peer->links()) {
        if (link->id() == id) link->fail(failure);
    }
    to_.peers.look_now(*peer);
}

bool Admission::has_link(ProcessName name, uint64_t id) {
    const std::lock_guard hold(lock_);
    const PeerRecord* peer = to_.peers.find(name);
    return peer && std::ranges::count(peer->links(), id, &Link::id) != 0;
}

void Admission::on_goodbye(ProcessName name, uint64_t secret, uint32_t received) {
    const std::lock_guard hold(lock_);
    catch_up_();
    if (PeerRecord* peer = to_.peers.find(name)) to_.closer.on_goodbye(*peer, {received, secret});
}

void Admission::on_limit() {
    const std::lock_guard hold(lock_);
    to_.slots.on_limit(Clock::now());
}

void Admission::on_forbidden(ProcessName name) {
    const std::lock_guard hold(lock_);
    to_.peers.worker.domain().verbs_are_forbidden = true;
    if (const PeerRecord* peer = to_.peers.find(name)) to_.peers.look_now(*peer);
}

void Admission::on_present(ProcessName name, bool is_echo) {
    const std::lock_guard hold(lock_);
    if (const PeerRecord* peer = to_.peers.find(name)) to_.roll_call.on_answer(*peer, is_echo);
}

void Admission::on_liveness(const Handshake& message, const Path& path) {
    using Step = Handshake::Step;
    const std::lock_guard hold(lock_);
    if (message.step == Step::kAlive) return to_.heartbeats.on_answer(message, Clock::now());
    if (message.step == Step::kDetach)
        return to_.farewells.forget(message.from, message.reply_secret);
    const bool is_heartbeat = message.step == Step::kHeartbeat;
    if (is_heartbeat) to_.farewells.owe(message.from, message.reply_secret, path);
    to_.connector.tell(is_heartbeat ? Step::kAlive : Step::kDetach, message.from,
                       message.reply_secret, path,
                       to_.peers.process.config.wait_for_stopped ? 0 : 1);
}

void Admission::send_datagram(const Path& path, ByteView bytes) {
    const std::lock_guard hold(lock_);
    to_.peers.worker.send_handshake(path, bytes);
}

}  // namespace openib
