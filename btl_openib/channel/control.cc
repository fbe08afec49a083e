#include "btl_openib/channel/control.h"

#include "btl_openib/channel/sender.h"

namespace openib {
namespace {

// Only a peer that asks far faster than it reads can reach this.
constexpr size_t kMostNotices = 64;

bool has_slot(const Link& link) { return link.free_slots() >= Link::kReservedSlots; }

bool is_greeted(const Link& link) { return link.ready() && !link.hello_due; }

// The last credit is for returning credits.
bool takes_notices(const Link& link) {
    return is_greeted(link) && link.credits() > 1 && has_slot(link);
}

}  // namespace

void Control::queue(Kind kind, ByteView body) {
    Notice notice{kind, static_cast<uint8_t>(body.size()), {}};
    std::ranges::copy(body, notice.body.begin());
    if (notices_.size() < kMostNotices && std::ranges::find(notices_, notice) == notices_.end())
        notices_.push_back(notice);
}

void Control::acknowledge(bool closing) {
    ack_due_ = true;
    peer_is_closing_ = peer_is_closing_ || closing;
}

void Control::solicit(bool closing) {
    soliciting_ = true;
    closing_ = closing;
}

void Control::pump() {
    refused_ = false;
    const bool owes_ack = ack_due_ || acks_.owes_ack();
    withholding_ = owes_ack && resources_.mailbox.overfull() && !peer_is_closing_;
    for (const auto& link : connection_.links) {
        if (link->hello_due && link->alive()) greet(*link);
    }
    while (!notices_.empty()) {
        Link* link = link_with_room();
        const Notice& notice = notices_.front();
        if (!link || !post(*link, notice.kind, {notice.body.data(), notice.size})) break;
        notices_.erase(notices_.begin());
    }
    if (soliciting_ || (owes_ack && !withholding_)) {
        if (Link* link = link_with_room()) post(*link, Kind::kAck, {});
    }
    for (const auto& link : connection_.links) {
        if (!link->owes_credits() || !is_greeted(*link) || link->credits() == 0) continue;
        if (!has_slot(*link) || !post(*link, Kind::kAck, {})) refused_ = true;
    }
}

void Control::greet(Link& link) {
    const Hello hello{
        .link_id = link.id,
        .probe_address = reinterpret_cast<uintptr_t>(resources_.probe.data()),
        .probe_key = resources_.probe.remote_keys()[link.device_index],
        .receive_payload = static_cast<uint32_t>(resources_.pools.largest_payload()),
        .max_transfer = link.port.max_message,
        .megabits = link.port.card.megabits,
        .device = link.device_index,
    };
    link.hello_due = !post(link, Kind::kHello, bytes_of(hello));
}

Link* Control::link_with_room() const {
    if (last_heard_on_ && takes_notices(*last_heard_on_)) return last_heard_on_;
    for (const auto& link : connection_.links) {
        if (takes_notices(*link)) return link.get();
    }
    return nullptr;
}

bool Control::post(Link& link, Kind kind, ByteView body) {
    alignas(FragmentHeader) std::array<std::byte, sizeof(FragmentHeader) + kLargestBody>
        inline_copy;
    const size_t size = sizeof(FragmentHeader) + body.size();
    Buffer* buffer = nullptr;
    if (size > link.max_inline) {
        buffer = resources_.pools.small().take_beyond_cap();
        refused_ = refused_ || !buffer;
        if (!buffer) return false;
    }
    std::byte* fragment = buffer ? buffer->data : inline_copy.data();
    const bool solicits = kind == Kind::kAck && soliciting_;
    FragmentHeader& header = *new (fragment) FragmentHeader;
    header.kind = kind;
    header.ack = withholding_ ? acks_.last_acknowledged() : acks_.acknowledge();
    header.flags = solicits ? FragmentHeader::kWantsAck : 0;
    header.total = solicits && closing_ ? 1 : 0;
    std::ranges::copy(body, fragment + sizeof header);

    const bool wake_peer =
        solicits || (kind != Kind::kAck && kind != Kind::kRingOffer && kind != Kind::kAtomicReply);
    const uint32_t key = buffer ? (*buffer->local_keys)[link.device_index] : 0;
    const bool posted =
        post_fragment(link, fragment, size, key, buffer || kind == Kind::kGoodbye, wake_peer);
    if (buffer) posted ? link.hold_until_sent(buffer) : release(buffer);
    if (!posted) {
        ack_due_ = refused_ = true;
        return false;
    }
    if (kind == Kind::kAck) {
        soliciting_ = false;
        ack_due_ = ack_due_ && withholding_;
    }
    return true;
}

void Control::forget(const Link& link) {
    if (last_heard_on_ == &link) last_heard_on_ = nullptr;
}

void Control::clear() {
    notices_ = {};
    ack_due_ = soliciting_ = withholding_ = refused_ = false;
}

}  // namespace openib
