#include "btl_openib/match/rendezvous_sender.h"

#include <algorithm>
#include <utility>

#include "btl_openib/match/budget.h"

namespace openib::match {
namespace {

// With less room than this, a packer might not fit one element.
constexpr size_t kLeastPacked = 4096;
// While more endpoints than this are pulling, only one fragment waits packed for each. None waits
// for another's turn, which a receiver that computes could keep for good.
constexpr size_t kMostPackedAhead = 64;

// A kReadyToSend message, or from `extent` on a kExtent one.
struct Announcement {
    ReadyToSend ready;
    Loan extent;
    std::array<std::byte, kMaxKeySize> key;
};

uint64_t flags_for(const Endpoint& to, size_t size, bool synchronous) {
    if (size > to.eager_limit) return 0;
    return ReadyToSend::kLacksCredit | (synchronous ? 0 : ReadyToSend::kMayBuffer);
}

// How much of a message that must be pulled goes with its announcement, for the receiver to unpack
// while its answer travels. Like an eager message it takes credit, and is no longer than one.
size_t spend_on_head(Endpoint& to, size_t size) {
    constexpr size_t kLine = 64;
    const size_t room = std::min<size_t>(to.eager_limit, to.fragment_size);
    if (size <= to.eager_limit || room < 2 * kLine) return 0;
    const size_t head = (room + sizeof(SynchronousHeader) - sizeof(ReadyToSend)) & ~(kLine - 1);
    return UnexpectedBudget::spend(to, head) ? head : 0;
}

}  // namespace

// Each extent is announced as soon as it is registered, so the peer reads while we register the
// next. All go now, so that the peer can finish while this process computes.
bool RendezvousSender::start(Endpoint& to, const Envelope& envelope, Send& send, bool synchronous,
                             bool wakes) {
    const Data& data = send.data;
    const SendId id = add(State::kAnnouncing, to, send);
    Announcement message{};
    message.ready = {envelope, id, data.size, flags_for(to, data.size, synchronous)};
    size_t announced = 0;
    do {
        const std::byte* start = data.bytes + announced;
        // A GPU's memory is registered in large parts, or not at all.
        const size_t size =
            data.is_on_gpu() ? data.size - announced : limits_.extents.after(announced, data.size);
        Key key;
        void* handle = nullptr;
        const auto expose = data.is_on_gpu() ? &Endpoint::expose_gpu : &Endpoint::expose;
        if (data.is_contiguous() && size != 0 &&
            lock_.without([&] { return (to.*expose)(start, size, key, handle); })) {
            message.extent = {id, reinterpret_cast<uintptr_t>(start), size};
            message.key = key.bytes;
            if (handle) pending_[id].exposed.push_back(handle);
        } else if (const size_t head = announced == 0 ? spend_on_head(to, data.size) : 0) {
            return announce_with_head(to, message.ready, send, head);
        } else {
            message.extent = {id, 0, 0};
            key.size = 0;
        }
        const bool first = announced == 0;
        const ByteView bytes = bytes_of(message)
                                   .first(offsetof(Announcement, key) + key.size)
                                   .subspan(first ? 0 : sizeof(ReadyToSend));
        if (to.send(first ? Opcode::kReadyToSend : Opcode::kExtent, bytes, nullptr, 0, nullptr) ==
            Endpoint::Sent::kLost)
            return lose(id);
        announced += message.extent.size;
        const bool last = message.extent.size == 0 || announced == data.size;
        if (wakes && announced != 0 && (first || last))
            to.is_expected_to_poll(data.size) ? to.wake_soon() : to.wake();
    } while (message.extent.size != 0 && announced < data.size);
    pending_[id].state = State::kAnnounced;
    if (!pending_[id].ends) return true;
    remove(id);
    return false;
}

bool RendezvousSender::announce_with_head(Endpoint& to, ReadyToSend ready, Send& send,
                                          size_t head) {
    ready.flags |= ReadyToSend::kHasHead;
    const Payload payload{send.data, send.sent, packer_};
    if (to.send(Opcode::kReadyToSend, bytes_of(ready), &payload, head, nullptr) ==
        Endpoint::Sent::kLost)
        return lose(ready.id);
    to.credit += static_cast<int64_t>(head - send.sent);  // the packer may have stopped short
    pending_[ready.id].state = State::kAnnounced;
    return true;
}

bool RendezvousSender::start_eager_synchronous(Endpoint& to, const Envelope& envelope, Send& send) {
    const SynchronousHeader header{envelope, add(State::kEagerSynchronous, to, send)};
    const Payload payload{send.data, send.sent, packer_};
    const bool lost = to.send(Opcode::kSynchronous, bytes_of(header), &payload, send.data.size,
                              nullptr) == Endpoint::Sent::kLost;
    return lost ? lose(header.id) : true;
}

// Gives false, for its caller to return.
bool RendezvousSender::lose(SendId id) {
    remove(id).outcome = Outcome::kPeerLost;
    return false;
}

bool RendezvousSender::deliver_clear_to_send(Endpoint& from, ByteView bytes) {
    const auto wanted = read_plain<ClearToSend>(bytes);
    Pending* pending = wanted ? find(from, wanted->id) : nullptr;
    if (!pending) return false;
    Send& send = *pending->send;
    if (wanted->from >= wanted->until || wanted->until > send.data.size) return false;
    const bool is_first = pending->state == State::kAnnounced;
    if (is_first) {
        if (wanted->from < send.sent || (wanted->from > send.sent && !send.data.is_contiguous()))
            return false;
        send.sent = wanted->from;
    } else if (pending->state != State::kPushing || !pending->more ||
               wanted->from != pending->until) {
        return false;
    }
    pending->state = State::kPushing;
    pending->until = wanted->until;
    pending->more = wanted->flags & ClearToSend::kMore;
    pending->ends = wanted->flags & ClearToSend::kEnds;
    if (!pending->more) from.polls = (wanted->flags & kReceiverPolls) != 0;

    Pushes& pushes = pushes_[&from];
    if (is_first) pushes.sends.push(&send);
    if (!std::exchange(pushes.starved, false)) return true;
    pushes.run = on_room;
    pushes.owner = this;
    pushes.endpoint = &from;
    push(pushes);
    return true;
}

// The endpoint sets the pace, so as much is under way as its link takes, and little waits packed.
// The last fragment may go past `until`: a packer cannot stop within an element.
void RendezvousSender::push(Pushes& pushes) {
    Endpoint& to = *pushes.endpoint;
    while (auto* send = static_cast<Send*>(pushes.sends.front())) {
        Pending& pending = pending_[send->id];
        const Payload payload{send->data, send->sent, packer_};
        while ((send->sent < pending.until || pending.more) && !pushes.failed) {
            const size_t left = (pending.more ? pending.until : send->data.size) - send->sent;
            if (pending.more && left < kLeastPacked) {
                pushes.starved = true;
                return;
            }
            const size_t size = std::min<size_t>(to.fragment_size, left);
            const Endpoint::Sent sent = to.send_data(payload, size, pushes);
            if (sent == Endpoint::Sent::kHeldBack) return;
            pushes.failed = sent == Endpoint::Sent::kLost;
            if (!pushes.failed && pushes_.size() > kMostPackedAhead &&
                to.hold_back_if_waiting(pushes))
                return;
        }
        pushes.sends.pop();
        pending.state = State::kPushed;
        if (pushes.failed) send->outcome = Outcome::kPeerLost;
        if (pending.ends || pushes.failed) finished_.push(&remove(send->id));
    }
    pushes_.erase(&to);
}

void RendezvousSender::on_room(Completion& completion) {
    auto& pushes = static_cast<Pushes&>(completion);
    RendezvousSender& self = *pushes.owner;
    const auto guard = self.lock_.guard();
    self.push(pushes);
}

bool RendezvousSender::deliver_fin(Endpoint& from, ByteView bytes) {
    const auto id = read_plain<SendId>(bytes);
    Pending* pending = id ? find(from, *id) : nullptr;
    if (!pending) return false;
    if (const auto fin = read_plain<Fin>(bytes)) from.polls = (fin->flags & kReceiverPolls) != 0;
    // Its context was closed after the first extent, and the receiver still expects the others. Or
    // all has arrived, but the endpoint has yet to say that it has left.
    if (pending->state == State::kAnnouncing || pending->state == State::kPushing)
        return !std::exchange(pending->ends, true);
    finished_.push(&remove(*id));
    return true;
}

const Endpoint* RendezvousSender::awaited_by(const Send& send) const {
    if (send.id >= pending_.size()) return nullptr;
    const auto& pending = pending_[send.id];
    return pending.state != State::kFree && pending.send == &send ? pending.borrower : nullptr;
}

// Once its data has been asked for, it is too late.
void RendezvousSender::cancel(const Send& send) {
    if (!awaited_by(send)) return;
    Pending& pending = pending_[send.id];
    if (pending.state >= State::kPushing || pending.ticket != 0) return;
    pending.ticket = ++last_ticket_;
    pending.asked = false;
    ask_to_cancel(send.id);
}

// The engine would count a message to a process that has finalized as lost.
void RendezvousSender::ask_to_cancel(SendId id) {
    auto& pending = pending_[id];
    if (pending.asked || pending.borrower->presence() != Presence::kPresent) return;
    pending.asked = true;
    pending.borrower->send_control(Opcode::kCancel, Cancel{id, pending.ticket});
}

bool RendezvousSender::settle_cancels() {
    bool any_open = false;
    for (SendId id = 0; id < pending_.size(); ++id) {
        const auto& pending = pending_[id];
        if (pending.ticket == 0 || pending.state == State::kFree ||
            pending.state >= State::kPushing)
            continue;
        if (pending.borrower->presence() == Presence::kLeft) {
            pending.send->outcome = Outcome::kCancelled;
            finished_.push(&remove(id));
        } else {
            ask_to_cancel(id);
            any_open = true;
        }
    }
    return any_open;
}

// If the message had been received, its kFin came first.
bool RendezvousSender::deliver_cancelled(Endpoint& from, ByteView bytes) {
    const auto cancel = read_plain<Cancel>(bytes);
    if (!cancel || cancel->ticket == 0) return false;
    const Pending* pending = find(from, cancel->id);
    if (!pending || pending->ticket != cancel->ticket) return true;
    if (pending->state >= State::kPushing) return false;
    pending->send->outcome = Outcome::kCancelled;
    finished_.push(&remove(cancel->id));
    return true;
}

size_t RendezvousSender::add_endpoints_in_use(EndpointSet& in_use) const {
    for (const auto& pending : pending_.entries()) {
        if (pending.borrower) in_use.insert(pending.borrower);
    }
    return pending_.size();
}

SendId RendezvousSender::add(State state, Endpoint& to, Send& send) {
    const SendId id = send.id = pending_.open(to);
    pending_[id].state = state;
    pending_[id].ends = false;
    pending_[id].send = &send;
    return id;
}

RendezvousSender::Pending* RendezvousSender::find(const Endpoint& from, uint64_t id) {
    Pending* pending = pending_.find(from, id);
    return pending && pending->state != State::kFree ? pending : nullptr;
}

// The entry keeps its endpoint in use until the memory has been withdrawn.
Send& RendezvousSender::remove(SendId id) {
    pending_[id].state = State::kFree;
    if (!pending_[id].exposed.empty()) {
        Endpoint& endpoint = *pending_[id].borrower;
        std::vector<void*> exposed = std::move(pending_[id].exposed);
        lock_.without([&] {
            for (void* handle : exposed) endpoint.withdraw(handle);
        });
        exposed.clear();
        pending_[id].exposed = std::move(exposed);  // spares the next send an allocation
    }
    pending_[id].ticket = 0;
    pending_.close(id);
    return *pending_[id].send;
}

}  // namespace openib::match
