// Matching, eager messages and the budget. The rendezvous is in sending.cc and receiving.cc.
#include "btl_openib/match/protocol.h"

#include <algorithm>

#include "btl_openib/match/inflow.h"

namespace openib::match {
namespace {

constexpr size_t kLeastCredit = size_t{64} << 10;
constexpr int64_t kBusySendersCredit = int64_t{4} << 20;
constexpr int64_t kLongestRefundInterval = int64_t{1} << 20;
constexpr uint64_t kMostCredit = uint64_t{1} << 60;

constexpr size_t kHeapOverhead = 24;
static_assert(sizeof(Message) + kHeapOverhead <= kEagerOverhead);

std::byte* data_of(Message& message) { return reinterpret_cast<std::byte*>(&message + 1); }

}  // namespace

Route::Route(Protocol& protocol, size_t eager_limit, size_t fragment_size)
    : credit(protocol.first_credit()),
      until_refund(protocol.refund_interval()),
      protocol(protocol),
      eager_limit(eager_limit),
      fragment_size(fragment_size) {}

// Half of the budget is shared out evenly. The other half goes to the first senders that run dry.
Protocol::Protocol(const Limits& limits, Packer packer, const bool& threaded)
    : threaded_(threaded),
      limits_(limits),
      packer_(packer),
      first_credit_(static_cast<int64_t>(
          std::max(limits.unexpected_bytes / 2 / limits.job_size, kLeastCredit))),
      refund_interval_(std::min(first_credit_ / 4, kLongestRefundInterval)),
      spare_credit_(static_cast<int64_t>(limits.unexpected_bytes / 2)) {
    inflows_.make_empty_list();
}

Protocol::~Protocol() {
    for (UnexpectedMessages* messages : {&unexpected_, &claimed_}) {
        while (Arrival* message = messages->first()) {
            messages->remove(*message);
            ::operator delete(message);
        }
    }
    while (inflows_.next != &inflows_) drop(static_cast<Inflow&>(*inflows_.next));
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
    finished_.push(&receive);
}

void Protocol::claim(Message& message) {
    unexpected_.remove(message);
    claimed_.add(message);
}

void Protocol::receive_claimed(Message& message, Receive& receive) {
    claimed_.remove(message);
    accept(message, receive);
}

uint32_t Protocol::context_named(const ContextName& name) {
    const auto next = static_cast<uint32_t>(kFirstNamedContext + named_contexts_.size());
    return named_contexts_.try_emplace(name, next).first->second;
}

void Protocol::announce(Route& route, const ContextName& name) {
    send_control(route, Kind::kAlias, Alias{name, context_named(name) | kAliasBit});
}

void Protocol::close_context(uint32_t context) {
    for (Arrival* next = unexpected_.first(); next;) {
        auto& message = static_cast<Message&>(*std::exchange(next, unexpected_.after(*next)));
        if (message.envelope.context != context) continue;
        Route& route = *message.route;
        if (message.kind != Kind::kOffer) {
            consumed(route, message.size);
        } else if (route.open_offer_ != message.inflow) {
            drop(*message.inflow);
        }
        unexpected_.remove(message);
        ::operator delete(&message);
    }
}

void Protocol::fit(Receive& receive, size_t size) {
    receive.outcome = size > receive.data.size ? Outcome::kTruncated : Outcome::kDone;
    receive.data.size = std::min(size, receive.data.size);
}

// Drops what lies beyond the buffer.
void Protocol::store(Receive& receive, size_t offset, ByteView data) const {
    const size_t size = std::min(data.size(), receive.data.size - offset);
    if (size == 0) return;
    if (receive.data.layout) {
        packer_.unpack(receive.data.layout, data.data(), size);
    } else {
        copy_long(receive.data.bytes + offset, data.data(), size);
    }
}

void Protocol::accept(Message& message, Receive& receive) {
    Route& route = *message.route;
    receive.is_receive = true;
    receive.Hook::next = nullptr;
    if (message.kind == Kind::kOffer) {
        receive.envelope = message.envelope;
        begin(*message.inflow, receive);
    } else {
        if (message.kind == Kind::kSynchronous) send_control(route, Kind::kDone, message.ticket);
        finish_eager(route, receive, message.envelope, {data_of(message), message.size});
    }
    ::operator delete(&message);
}

bool Protocol::deliver_other(Route& route, Kind kind, ByteView bytes) {
    switch (kind) {
        case Kind::kSynchronous:
            return deliver_synchronous(route, bytes);
        case Kind::kOffer:
            return deliver_offer(route, bytes);
        case Kind::kExtent:
            return deliver_extent(route, bytes);
        case Kind::kData:
            return deliver_data(route, bytes);
        case Kind::kPull: {
            const auto pull = read_plain<Pull>(bytes);
            return pull && deliver_pull(route, *pull);
        }
        case Kind::kDone: {
            const auto ticket = read_plain<Ticket>(bytes);
            return ticket && deliver_done(route, *ticket);
        }
        case Kind::kCredit: {
            const auto credit = read_plain<uint64_t>(bytes);
            if (!credit || *credit > kMostCredit - route.credit) return false;
            route.credit += static_cast<int64_t>(*credit);
            return true;
        }
        case Kind::kAlias: {
            const auto alias = read_plain<Alias>(bytes);
            if (alias) route.aliases_[alias->context] = context_named(alias->name);
            return alias.has_value();
        }
        default:
            return false;
    }
}

bool Protocol::deliver_unmatched(Route& route, ByteView bytes) {
    Envelope envelope = *read_plain<Envelope>(bytes);
    const ByteView data = bytes.subspan(sizeof envelope);
    const bool aliased = envelope.context & kAliasBit;
    if (!translate(route, envelope)) return false;
    if (Receive* receive = aliased ? posted_.take(envelope) : nullptr) {
        finish_eager(route, *receive, envelope, data);
    } else {
        keep(route, Kind::kEager, envelope, data);
    }
    return true;
}

bool Protocol::deliver_synchronous(Route& route, ByteView bytes) {
    auto header = read_plain<SynchronousHeader>(bytes);
    if (!header || !translate(route, header->envelope)) return false;
    const ByteView data = bytes.subspan(sizeof *header);
    if (Receive* receive = posted_.take(header->envelope)) {
        send_control(route, Kind::kDone, header->ticket);
        finish_eager(route, *receive, header->envelope, data);
    } else {
        keep(route, Kind::kSynchronous, header->envelope, data).ticket = header->ticket;
    }
    return true;
}

// Makes the context one of ours. False for an envelope that no send can have.
bool Protocol::translate(const Route& route, Envelope& envelope) {
    if (envelope.source < 0 || envelope.tag == kAnyTag) return false;
    if (envelope.context <= kMaxCommonContext) return true;
    const auto found = route.aliases_.find(envelope.context);
    if (found == route.aliases_.end()) return false;
    envelope.context = found->second;
    return true;
}

Message& Protocol::keep(Route& route, Kind kind, const Envelope& envelope, ByteView data) {
    auto& message = *new (::operator new(sizeof(Message) + data.size())) Message;
    message.envelope = envelope;
    message.kind = kind;
    message.size = data.size();
    message.route = &route;
    copy_short(data_of(message), data.data(), data.size());
    unexpected_.add(message);
    return message;
}

void Protocol::refund(Route& route, int64_t extra) {
    const int64_t owed = refund_interval_ - std::exchange(route.until_refund, refund_interval_);
    if (owed + extra != 0) send_control(route, Kind::kCredit, static_cast<uint64_t>(owed + extra));
}

// Also returns what is owed, which a sender with a smaller budget than ours would wait for in vain.
void Protocol::top_up(Route& route) {
    const int64_t wanted = std::exchange(route.topped_up_, true) ? 0 : kBusySendersCredit;
    const int64_t extra = std::clamp<int64_t>(wanted - first_credit_, 0, spare_credit_);
    spare_credit_ -= extra;
    refund(route, extra);
}

}  // namespace openib::match
