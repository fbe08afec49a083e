#include "btl_openib/match/protocol.h"

#include <utility>

namespace openib::match {
namespace {

constexpr size_t kHeapOverhead = 24;
static_assert(sizeof(Message) + kHeapOverhead <= kEagerOverhead);

// What an alias becomes once its context is closed. No receive asks for it.
constexpr uint32_t kClosedContext = UINT32_MAX;

std::byte* data_of(Message& message) { return reinterpret_cast<std::byte*>(&message + 1); }

constexpr size_t kEntriesLookedAtPerCall = 1024;

template <class Kind>
Kind& new_message(Endpoint& from, Opcode opcode, const Envelope& envelope, SendId id, size_t size,
                  size_t data_size) {
    auto& message = *new (::operator new(sizeof(Kind) + data_size)) Kind;
    message.envelope = envelope;
    message.opcode = opcode;
    message.claimed = false;
    message.id = id;
    message.size = size;
    message.endpoint = &from;
    message.number = 0;
    return message;
}

}  // namespace

Protocol::Protocol(const Limits& limits, Packer packer, const bool& threaded)
    : background(limits.background_bytes), lock_(threaded), limits_(limits), packer_(packer) {}

Protocol::~Protocol() {
    for (UnexpectedMessages* messages : {&unexpected_, &claimed_}) {
        while (!messages->empty()) {
            UnexpectedEntry& message = *messages->begin();
            messages->remove(message);
            ::operator delete(&message);
        }
    }
}

void Protocol::unshare() {
    finished_.plain.append(finished_.locked);
    lock_.set_shared(false);
}

Request* Protocol::take_finished() {
    Request* request = finished_.locked.pop();
    if (!request) request = finished_.plain.pop();
    if (request && request->is_receive) background.on_finished(static_cast<Receive&>(*request));
    return request;
}

bool Protocol::send(Endpoint& to, const Envelope& envelope, Send& send, bool synchronous,
                    bool wakes) {
    send.is_receive = false;
    send.outcome = Outcome::kDone;
    send.sent = 0;
    send.id = 0;
    if (&to == &self_) return send_to_self(envelope, send, synchronous);
    const size_t size = send.data.size;
    if (size > to.eager_limit || !UnexpectedBudget::spend(to, size)) {
        return !rendezvous_sender_.start(to, envelope, send, synchronous,
                                         wakes && moves_in_background(size));
    }
    if (synchronous) return !rendezvous_sender_.start_eager_synchronous(to, envelope, send);
    send.protocol = this;
    static_cast<Completion&>(send) = {on_local_completion};
    const Payload payload{send.data, send.sent, packer_};
    const auto sent = to.send(Opcode::kEager, bytes_of(envelope), &payload, size, &send);
    if (sent != Endpoint::Sent::kLost) return sent == Endpoint::Sent::kDone;
    send.outcome = Outcome::kPeerLost;
    return true;
}

// No budget applies: the process that a full one would stop is the only one that could empty it.
bool Protocol::send_to_self(const Envelope& sent, Send& send, bool synchronous) {
    const Envelope envelope{sent.context & ~kAliasBit, sent.source, sent.tag};
    if (Receive* receive = posted_.take(envelope)) {
        finish_from_self(send, *receive, envelope);
        return true;
    }
    const size_t size = send.data.size;
    if (synchronous || size > self_.eager_limit) {
        const SendId id = rendezvous_sender_.hold(self_, send);
        keep(new_message<Message>(self_, Opcode::kSynchronous, envelope, id, size, 0));
        return false;
    }
    auto& message = new_message<Message>(self_, Opcode::kEager, envelope, 0, size, size);
    Payload{send.data, send.sent, packer_}.take(data_of(message), size);
    keep(message);
    return true;
}

void Protocol::finish_from_self(Send& send, Receive& receive, const Envelope& envelope) {
    receive.envelope = envelope;
    lock_.without([&] { copy_within_process(send, receive, packer_); });
    finished_.plain.push(&receive);
}

void Protocol::on_local_completion(Completion& completion) {
    auto& send = static_cast<Send&>(completion);
    Protocol& self = *send.protocol;
    const auto guard = self.guard();
    if (completion.failed) send.outcome = Outcome::kPeerLost;
    self.finished_.plain.push(&send);
}

void Protocol::receive(Receive& receive) {
    Message* message = probe(receive.envelope);
    if (!message) return post(receive);
    unexpected_.remove(*message);
    accept(*message, receive);
}

void Protocol::cancel(Receive& receive) {
    if (!receive.linked()) return;
    posted_.remove(receive);
    receive.outcome = Outcome::kCancelled;
    receive.data.size = 0;
    finished_.plain.push(&receive);
}

void Protocol::cancel(const Send& send) {
    if (rendezvous_sender_.awaited_by(send) != &self_) return rendezvous_sender_.cancel(send);
    awaited_.start({&unexpected_, &claimed_});
    Message* message = awaited_.find(self_, send.id);
    if (message && message->claimed) return;
    if (message) discard(*message);
    Send& cancelled = rendezvous_sender_.take_back(send.id);
    cancelled.outcome = Outcome::kCancelled;
    finished_.plain.push(&cancelled);
}

void Protocol::claim(Message& message) {
    unexpected_.remove(message);
    claimed_.add(message);
    message.claimed = true;
}

void Protocol::receive_claimed(Message& message, Receive& receive) {
    claimed_.remove(message);
    accept(message, receive);
}

void Protocol::announce(Endpoint& to, const ContextName& name) {
    to.send_control(Opcode::kAlias, Alias{name, context_named(name) | kAliasBit});
}

void Protocol::close_context(uint32_t context) {
    while (UnexpectedEntry* entry = unexpected_.find_in(context)) {
        auto& message = static_cast<Message&>(*entry);
        // With credit its send would have ended without a receive, so it ends now.
        if (const auto* announced = as_announced(message); announced && announced->is_blocked())
            message.endpoint->send_control(Opcode::kFin, message.id);
        discard(message);
    }
    named_contexts_.close(context);
    buffer_admitted();
}

unsigned Protocol::on_polling(Time now) {
    const unsigned allowed = loans_.on_polling(now);
    buffer_admitted();
    return allowed;
}

EndpointSet Protocol::endpoints_in_use() {
    EndpointSet in_use;
    size_t entries = 0;
    for (UnexpectedMessages* messages : {&unexpected_, &claimed_}) {
        for (UnexpectedEntry& message : *messages) {
            in_use.insert(static_cast<Message&>(message).endpoint);
            ++entries;
        }
    }
    entries += named_contexts_.add_endpoints_in_use(in_use);
    entries += rendezvous_sender_.add_endpoints_in_use(in_use);
    entries += rendezvous_receiver_.add_endpoints_in_use(in_use);
    calls_until_look_ = entries / kEntriesLookedAtPerCall;
    return in_use;
}

std::optional<EndpointSet> Protocol::endpoints_in_use_if_due() {
    if (calls_until_look_ == 0) return endpoints_in_use();
    --calls_until_look_;
    return std::nullopt;
}

// For a buffer that is too small or not contiguous.
void Protocol::store_unusual(Receive& receive, ByteView data) const {
    receive.fit(data.size());
    receive.store(0, data, packer_);
}

// After the match, whose answer the sender can work on meanwhile.
void Protocol::store_head(Endpoint& from, Receive& receive, ByteView head) {
    if (head.empty()) return;
    receive.store(0, head, packer_);
    consumed(from, head.size());
}

void Protocol::accept(Message& message, Receive& receive) {
    Endpoint& from = *message.endpoint;
    receive.is_receive = true;
    receive.mark_unlinked();
    awaited_.remove(message);
    const bool any_debtors = loans_.any();
    if (any_debtors) [[unlikely]]
        loans_.on_leaving(message);
    if (const AnnouncedMessage* announced = as_announced(message)) {
        receive.envelope = message.envelope;
        rendezvous_receiver_.match(*announced->rendezvous, receive);
        store_head(from, receive, announced->head());
    } else if (message.opcode == Opcode::kSynchronous && &from == &self_) {
        Send& send = rendezvous_sender_.take_back(message.id);
        finish_from_self(send, receive, message.envelope);
        finished_.plain.push(&send);
    } else {
        if (message.opcode == Opcode::kSynchronous) from.send_control(Opcode::kFin, message.id);
        finish_eager(from, receive, message.envelope, {data_of(message), message.size});
    }
    ::operator delete(&message);
    if (any_debtors) [[unlikely]]
        buffer_admitted();
}

bool Protocol::deliver_other(Endpoint& from, Opcode opcode, ByteView bytes) {
    switch (opcode) {
        case Opcode::kSynchronous:
            return deliver_synchronous(from, bytes);
        case Opcode::kReadyToSend:
            return deliver_ready_to_send(from, bytes);
        case Opcode::kExtent:
            return rendezvous_receiver_.deliver_extent(from, bytes);
        case Opcode::kData:
            return rendezvous_receiver_.deliver_data(from, bytes);
        case Opcode::kClearToSend:
            return rendezvous_sender_.deliver_clear_to_send(from, bytes);
        case Opcode::kFin:
            return rendezvous_sender_.deliver_fin(from, bytes);
        case Opcode::kCredit:
            return UnexpectedBudget::deliver_credit(from, bytes);
        case Opcode::kCancel:
            return deliver_cancel(from, bytes);
        case Opcode::kCancelled:
            return rendezvous_sender_.deliver_cancelled(from, bytes);
        case Opcode::kAlias: {
            const auto alias = read_plain<Alias>(bytes);
            if (alias) named_contexts_.add_alias(from, alias->context, alias->name);
            return alias.has_value();
        }
        default:
            return false;
    }
}

Protocol::Delivery Protocol::deliver_in_background(Endpoint& from, uint8_t opcode, ByteView bytes) {
    // Among threads, nobody looks for what has finished here once the last such receive is taken.
    if (!background.any()) return Delivery::kHeld;
    const auto as_usual = [&] {
        return deliver(from, opcode, bytes) ? Delivery::kDone : Delivery::kMalformed;
    };
    const auto kind = static_cast<Opcode>(opcode);
    if (kind == Opcode::kExtent || kind == Opcode::kAlias) return as_usual();
    // The sender's later kData is for the same message, and so gets the same answer.
    if (kind == Opcode::kData)
        return rendezvous_receiver_.stores_data_plainly(from) ? as_usual() : Delivery::kLeft;
    if (kind == Opcode::kReadyToSend) {
        auto ready = read_plain<ReadyToSend>(bytes);
        if (!ready || !translate(from, ready->envelope)) return Delivery::kMalformed;
        if (ready->flags != ReadyToSend::kHasHead)
            return ready->flags != 0 ? Delivery::kHeld : as_usual();
        const Receive* receive = posted_.peek(ready->envelope);
        return receive && receive->data.layout ? Delivery::kHeld : as_usual();
    }
    // It must not be passed by a later send with the same id.
    if (kind == Opcode::kCancel) return Delivery::kHeld;
    if (kind != Opcode::kEager && kind != Opcode::kSynchronous) return Delivery::kLeft;

    const size_t header = kind == Opcode::kEager ? sizeof(Envelope) : sizeof(SynchronousHeader);
    auto envelope = read_plain<Envelope>(bytes);
    if (bytes.size() < header || !translate(from, *envelope)) return Delivery::kMalformed;
    Receive* receive = posted_.peek(*envelope);
    if (!receive) return as_usual();
    if (receive->data.layout) return Delivery::kHeld;
    posted_.remove(*receive);
    if (kind == Opcode::kSynchronous)
        from.send_control(Opcode::kFin, read_plain<SynchronousHeader>(bytes)->id);
    finish_eager(from, *receive, *envelope, bytes.subspan(header), &Finished::locked);
    return Delivery::kDone;
}

bool Protocol::deliver_unmatched(Endpoint& from, ByteView bytes) {
    Envelope envelope = *read_plain<Envelope>(bytes);
    const ByteView data = bytes.subspan(sizeof envelope);
    if (envelope.source < 0 || envelope.tag == kAnyTag) return false;
    if (envelope.context > kMaxCommonContext) [[unlikely]] {
        if (!translate(from, envelope)) return false;
        if (envelope.context == kClosedContext) {
            consumed(from, data.size());
            return true;
        }
        if (Receive* receive = posted_.take(envelope)) {
            finish_eager(from, *receive, envelope, data);
            return true;
        }
    }
    keep_eager(from, Opcode::kEager, envelope, 0, data);
    return true;
}

bool Protocol::deliver_synchronous(Endpoint& from, ByteView bytes) {
    auto header = read_plain<SynchronousHeader>(bytes);
    if (!header || !translate(from, header->envelope)) return false;
    const ByteView data = bytes.subspan(sizeof *header);
    if (Receive* receive = posted_.take(header->envelope)) {
        from.send_control(Opcode::kFin, header->id);
        finish_eager(from, *receive, header->envelope, data);
    } else if (header->envelope.context == kClosedContext) {
        consumed(from, data.size());
    } else {
        keep_eager(from, Opcode::kSynchronous, header->envelope, header->id, data);
    }
    return true;
}

bool Protocol::deliver_ready_to_send(Endpoint& from, ByteView bytes) {
    auto ready = read_plain<ReadyToSend>(bytes);
    if (!ready || !translate(from, ready->envelope)) return false;
    const ByteView rest = bytes.subspan(sizeof *ready);
    const ByteView head = ready->flags & ReadyToSend::kHasHead ? rest : ByteView();
    auto* rendezvous = rendezvous_receiver_.open(from, *ready, rest);
    if (!rendezvous) return false;
    background.on_announced(ready->size);
    if (ready->flags & ReadyToSend::kLacksCredit) budget_.grant(from);

    if (Receive* receive = posted_.take(ready->envelope)) {
        receive->envelope = ready->envelope;
        rendezvous_receiver_.match(*rendezvous, *receive);
        store_head(from, *receive, head);
    } else if (ready->envelope.context == kClosedContext) {
        if (ready->flags & ReadyToSend::kMayBuffer) from.send_control(Opcode::kFin, ready->id);
        rendezvous_receiver_.abandon(*rendezvous);
        if (!head.empty()) consumed(from, head.size());
    } else {
        keep_announced(from, *ready, *rendezvous, head);
    }
    return true;
}

// A message that is nowhere has been dropped with its context, or has had its kFin.
bool Protocol::deliver_cancel(Endpoint& from, ByteView bytes) {
    const auto cancel = read_plain<Cancel>(bytes);
    if (!cancel) return false;
    awaited_.start({&unexpected_, &claimed_});
    Message* message = awaited_.find(from, cancel->id);
    if (message ? message->claimed : rendezvous_receiver_.is_fetching(from, cancel->id))
        return true;
    from.send_control(Opcode::kCancelled, *cancel);
    if (message) discard(*message);
    buffer_admitted();
    return true;
}

// Makes the context one of ours. False for an envelope that no send can have.
bool Protocol::translate(const Endpoint& from, Envelope& envelope) const {
    if (envelope.source < 0 || envelope.tag == kAnyTag) return false;
    if (envelope.context <= kMaxCommonContext) return true;
    if (!(envelope.context & kAliasBit)) return false;
    envelope.context = named_contexts_.resolve(from, envelope.context).value_or(kClosedContext);
    return true;
}

void Protocol::keep_eager(Endpoint& from, Opcode opcode, const Envelope& envelope, SendId id,
                          ByteView data) {
    auto& message = new_message<Message>(from, opcode, envelope, id, data.size(), data.size());
    copy_short(data_of(message), data.data(), data.size());
    keep(message);
}

void Protocol::keep(Message& message) {
    unexpected_.add(message);
    awaited_.add(message);
    if (loans_.any()) [[unlikely]]
        loans_.on_kept(message);
}

// Only an application thread passes a message that may be buffered. Making room for it can send
// on any endpoint, shared memory included, which the background thread must not touch.
void Protocol::keep_announced(Endpoint& from, const ReadyToSend& ready,
                              RendezvousReceive& rendezvous, ByteView head) {
    auto& message = new_message<AnnouncedMessage>(from, Opcode::kReadyToSend, ready.envelope,
                                                  ready.id, ready.size, head.size());
    message.head_size = head.size();
    copy_bytes(head, reinterpret_cast<std::byte*>(&message + 1));
    message.rendezvous = &rendezvous;
    message.may_buffer = ready.flags & ReadyToSend::kMayBuffer;
    message.buffered = false;
    unexpected_.add(message);
    awaited_.add(message);
    if (message.may_buffer) {
        loans_.block(message);
        buffer_admitted();
        if (loans_.any_blocked() && limits_.on_exhausted) limits_.on_exhausted();
    } else if (loans_.any()) {
        loans_.on_kept(message);
    }
}

// Keeps the lock.
void Protocol::discard(Message& message) {
    unexpected_.remove(message);
    awaited_.remove(message);
    if (loans_.any()) loans_.on_leaving(message);
    if (const AnnouncedMessage* announced = as_announced(message)) {
        rendezvous_receiver_.abandon(*announced->rendezvous);
        if (announced->head_size != 0) consumed(*message.endpoint, announced->head_size);
    } else {
        consumed(*message.endpoint, message.size);
    }
    ::operator delete(&message);
}

void Protocol::buffer_admitted() {
    while (AnnouncedMessage* message = loans_.admit()) {
        awaited_.remove(*message);
        message->buffered = true;
        rendezvous_receiver_.buffer(*message->rendezvous);
    }
}

}  // namespace openib::match
