// The sender's side of the protocol.
#include <algorithm>

#include "btl_openib/match/protocol.h"

namespace openib::match {
namespace {

// An offer and its first extent, or from `extent` on a further one.
struct OfferMessage {
    Offer offer;
    ExtentHeader extent;
    std::array<std::byte, kMaxKeySize> key;
};

}  // namespace

bool Protocol::send(Route& route, const Envelope& envelope, Send& send, bool synchronous) {
    send.is_receive = false;
    send.outcome = Outcome::kDone;
    send.route = &route;
    send.sent = 0;
    const size_t size = send.data.size;
    if (size > route.eager_limit || !spend_credit(route, size)) return offer(route, envelope, send);

    const Source source{send.data, send.sent, packer_};
    Route::Sent sent;
    if (synchronous) {
        const SynchronousHeader header{envelope, issue_ticket(send, false)};
        sent = route.send(Kind::kSynchronous, bytes_of(header), &source, size, nullptr);
        if (sent != Route::Sent::kLost) return false;
        retire(header.ticket);
    } else {
        static_cast<Completion&>(send) = {on_departure};
        sent = route.send(Kind::kEager, bytes_of(envelope), &source, size, &send);
    }
    if (sent == Route::Sent::kLost) send.outcome = Outcome::kPeerLost;
    return sent != Route::Sent::kHeldBack;
}

void Protocol::on_departure(Completion& departure) {
    auto& send = static_cast<Send&>(departure);
    Protocol& protocol = send.route->protocol;
    const auto guard = protocol.guard();
    if (departure.failed) send.outcome = Outcome::kPeerLost;
    protocol.finished_.push(&send);
}

// Each extent is announced as soon as it is registered, so the peer reads while we register the
// next. All go now, so that the peer can finish while this process computes.
bool Protocol::offer(Route& route, const Envelope& envelope, Send& send) {
    const Data& data = send.data;
    OfferMessage message{};
    message.offer = {envelope, issue_ticket(send, true), data.size, data.size <= route.eager_limit};
    size_t offered = 0;
    do {
        const size_t left = data.size - offered;
        size_t size = std::clamp(offered, limits_.first_extent, limits_.largest_extent);
        if (left < size + size / 2) size = left;
        Key key;
        void* handle = nullptr;
        if (data.layout || size == 0 || !route.expose(data.bytes + offered, size, key, handle)) {
            message.extent = {};
            key.size = 0;
        } else {
            message.extent = {reinterpret_cast<uintptr_t>(data.bytes + offered), size};
            message.key = key.bytes;
            if (handle) waiting_[message.offer.ticket].exposed.push_back(handle);
        }
        const ByteView whole = bytes_of(message).first(offsetof(OfferMessage, key) + key.size);
        const auto sent = offered == 0 ? route.send(Kind::kOffer, whole, nullptr, 0, nullptr)
                                       : route.send(Kind::kExtent, whole.subspan(sizeof(Offer)),
                                                    nullptr, 0, nullptr);
        if (sent == Route::Sent::kLost) {
            retire(message.offer.ticket);
            send.outcome = Outcome::kPeerLost;
            return true;
        }
        offered += message.extent.size;
    } while (message.extent.size != 0 && offered < data.size);
    return false;
}

// The last fragment may go past `until`: a packer cannot stop within an element.
bool Protocol::deliver_pull(Route& route, const Pull& pull) {
    const Waiting* waiting = waiting_for(route, pull.ticket);
    if (!waiting || !waiting->offered) return false;
    Send& send = *waiting->send;
    if (pull.from > pull.until || pull.until > send.data.size) return false;
    if (pull.from > send.sent) {
        if (send.data.layout) return false;
        send.sent = pull.from;
    }
    const Source source{send.data, send.sent, packer_};
    while (send.sent < pull.until) {
        const size_t size = std::min(route.fragment_size, send.data.size - send.sent);
        if (route.send(Kind::kData, {}, &source, size, nullptr) == Route::Sent::kLost) {
            retire(pull.ticket);
            send.outcome = Outcome::kPeerLost;
            finished_.push(&send);
            break;
        }
    }
    return true;
}

bool Protocol::deliver_done(Route& route, Ticket ticket) {
    const Waiting* waiting = waiting_for(route, ticket);
    if (!waiting) return false;
    finished_.push(waiting->send);
    retire(ticket);
    return true;
}

Ticket Protocol::issue_ticket(Send& send, bool offered) {
    if (free_tickets_.empty()) {
        free_tickets_.push_back(waiting_.size());
        waiting_.emplace_back();
    }
    const Ticket ticket = free_tickets_.back();
    free_tickets_.pop_back();
    waiting_[ticket].send = &send;
    waiting_[ticket].offered = offered;
    return ticket;
}

Protocol::Waiting* Protocol::waiting_for(const Route& route, uint64_t ticket) {
    if (ticket >= waiting_.size()) return nullptr;
    Waiting& waiting = waiting_[ticket];
    return waiting.send && waiting.send->route == &route ? &waiting : nullptr;
}

void Protocol::retire(Ticket ticket) {
    Waiting& waiting = waiting_[ticket];
    for (void* handle : waiting.exposed) waiting.send->route->withdraw(handle);
    waiting.exposed.clear();
    waiting.send = nullptr;
    free_tickets_.push_back(ticket);
}

}  // namespace openib::match
