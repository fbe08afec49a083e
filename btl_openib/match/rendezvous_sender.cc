#include "btl_openib/match/rendezvous_sender.h"

#include <algorithm>
#include <utility>

namespace openib::match {
namespace {

// A kReadyToSend message, or from `extent` on a kExtent one.
struct Announcement {
    ReadyToSend ready;
    ExtentHeader extent;
    std::array<std::byte, kMaxKeySize> key;
};

uint64_t flags_for(const Endpoint& to, size_t size, bool synchronous) {
    if (size > to.eager_limit) return 0;
    return ReadyToSend::kLacksCredit | (synchronous ? 0 : ReadyToSend::kMayBuffer);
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
        } else {
            message.extent = {id, 0, 0};
            key.size = 0;
        }
        const bool first = announced == 0;
        const ByteView bytes = bytes_of(message)
                                   .first(offsetof(Announcement, key) + key.size)
                                   .subspan(first ? 0 : sizeof(ReadyToSend));
        if (to.send(first ? Opcode::kReadyToSend : Opcode::kExtent, bytes, nullptr, 0, nullptr) ==
            Endpoint::Sent::kLost) {
            remove(id);
            return false;
        }
        announced += message.extent.size;
        const bool last = message.extent.size == 0 || announced == data.size;
        if (wakes && announced != 0 && (first || last)) to.wake();
    } while (message.extent.size != 0 && announced < data.size);
    pending_[id].state = State::kAnnounced;
    return true;
}

bool RendezvousSender::start_eager_synchronous(Endpoint& to, const Envelope& envelope, Send& send) {
    const SynchronousHeader header{envelope, add(State::kEagerSynchronous, to, send)};
    const Payload payload{send.data, send.sent, packer_};
    const bool lost = to.send(Opcode::kSynchronous, bytes_of(header), &payload, send.data.size,
                              nullptr) == Endpoint::Sent::kLost;
    if (lost) remove(header.id);
    return !lost;
}

// The last fragment may go past `until`: a packer cannot stop within an element.
bool RendezvousSender::deliver_clear_to_send(Endpoint& from, ByteView bytes) {
    const auto wanted = read_plain<ClearToSend>(bytes);
    const Pending* pending = wanted ? find(from, wanted->id) : nullptr;
    if (!pending || pending->state != State::kAnnounced) return false;
    Send& send = *pending->send;
    if (wanted->from > wanted->until || wanted->until > send.data.size) return false;
    if (wanted->from > send.sent) {
        if (!send.data.is_contiguous()) return false;
        send.sent = wanted->from;
    }
    const Payload payload{send.data, send.sent, packer_};
    while (send.sent < wanted->until) {
        const size_t size = std::min<size_t>(from.fragment_size, send.data.size - send.sent);
        if (from.send(Opcode::kData, {}, &payload, size, nullptr) == Endpoint::Sent::kLost) {
            send.outcome = Outcome::kPeerLost;
            finished_.push(&remove(wanted->id));
            break;
        }
    }
    return true;
}

bool RendezvousSender::deliver_fin(Endpoint& from, ByteView bytes) {
    const auto id = read_plain<SendId>(bytes);
    const Pending* pending = id ? find(from, *id) : nullptr;
    if (!pending || pending->state == State::kAnnouncing) return false;
    finished_.push(&remove(*id));
    return true;
}

void RendezvousSender::cancel(const Send& send) {
    if (send.id >= pending_.size()) return;
    Pending& pending = pending_[send.id];
    if (pending.state == State::kFree || pending.send != &send || pending.ticket != 0) return;
    pending.ticket = ++last_ticket_;
    pending.endpoint->send_control(Opcode::kCancel, Cancel{send.id, pending.ticket});
}

// If the message had been received, its kFin came first.
bool RendezvousSender::deliver_cancelled(Endpoint& from, ByteView bytes) {
    const auto cancel = read_plain<Cancel>(bytes);
    if (!cancel || cancel->ticket == 0) return false;
    const Pending* pending = find(from, cancel->id);
    if (!pending || pending->ticket != cancel->ticket) return true;
    pending->send->outcome = Outcome::kCancelled;
    finished_.push(&remove(cancel->id));
    return true;
}

size_t RendezvousSender::add_endpoints_in_use(EndpointSet& in_use) const {
    for (const Pending& pending : pending_) {
        if (pending.endpoint) in_use.insert(pending.endpoint);
    }
    return pending_.size();
}

SendId RendezvousSender::add(State state, Endpoint& to, Send& send) {
    if (free_ids_.empty()) {
        free_ids_.push_back(pending_.size());
        pending_.emplace_back();
    }
    const SendId id = send.id = free_ids_.back();
    free_ids_.pop_back();
    pending_[id].state = state;
    pending_[id].send = &send;
    pending_[id].endpoint = &to;
    return id;
}

RendezvousSender::Pending* RendezvousSender::find(const Endpoint& from, uint64_t id) {
    if (id >= pending_.size()) return nullptr;
    Pending& pending = pending_[id];
    return pending.state != State::kFree && pending.endpoint == &from ? &pending : nullptr;
}

// The entry keeps its endpoint in use until the memory has been withdrawn.
Send& RendezvousSender::remove(SendId id) {
    pending_[id].state = State::kFree;
    if (!pending_[id].exposed.empty()) {
        Endpoint& endpoint = *pending_[id].endpoint;
        std::vector<void*> exposed = std::move(pending_[id].exposed);
        lock_.without([&] {
            for (void* handle : exposed) endpoint.withdraw(handle);
        });
        exposed.clear();
        pending_[id].exposed = std::move(exposed);  // spares the next send an allocation
    }
    pending_[id].endpoint = nullptr;
    pending_[id].ticket = 0;
    free_ids_.push_back(id);
    return *pending_[id].send;
}

}  // namespace openib::match
