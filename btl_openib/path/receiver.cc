#include "btl_openib/path/receiver.h"

namespace openib {

Slot Receiver::no_ring_{};

bool Receiver::take_any_from_ring(SmallMessage& copy, size_t length) {
    if (!landed_in_ring(length)) return false;
    std::memcpy(&copy, slot_, length);
    free_slots(length);
    return true;
}

bool Receiver::catch_up(Inbox inbox) {
    while (partial_) {
        auto& early = partial_->early;
        // The ring can bring a message of which a datagram has come early.
        for (uint32_t back = 1; back <= kLongestSpan; ++back) {
            if (const auto repeat = early.extract(next_ - back))
                inbox.mailbox.early_bytes -= repeat.mapped().size();
        }
        const auto found = early.extract(next_);
        if (!found) {
            if (partial_->empty()) partial_.reset();
            break;
        }
        const ByteView fragment = found.mapped();
        inbox.mailbox.early_bytes -= fragment.size();
        advance();
        malformed_ = malformed_ || !pass_on(inbox, *read_plain<FragmentHeader>(fragment),
                                            fragment.subspan(sizeof(FragmentHeader)));
    }
    const uint32_t ack_due = (owes_ack() ? next_ : acknowledged_) + ack_interval_;
    checkpoint_ = partial_ && !partial_->early.empty() ? next_ + 1 : ack_due;
    return !malformed_;
}

std::optional<uint32_t> Receiver::absorb_ring(Inbox inbox) {
    std::optional<uint32_t> ack;
    for (SmallMessage copy; take_from_ring(copy);) {
        inbox.mailbox.post_copy(inbox.sender, copy.header.tag, {copy.payload, copy.size()});
        ack = copy.header.ack;
        catch_up(inbox);
    }
    return ack;
}

Receiver::Verdict Receiver::accept(Inbox inbox, const FragmentHeader& header, ByteView payload,
                                   bool direct) {
    const auto ahead = static_cast<int32_t>(header.sequence - next_);
    if (ahead < 0) return Verdict::kAbsorbed;  // sent again, and we had it
    if (ahead > int32_t{kWindow}) return Verdict::kMalformed;
    Verdict verdict = Verdict::kAbsorbed;
    if (ahead > 0) {
        Bytes& kept = partial().early[header.sequence];
        inbox.mailbox.early_bytes += sizeof header + payload.size() - kept.size();
        kept.resize(sizeof header + payload.size());
        std::memcpy(kept.data(), &header, sizeof header);
        copy_bytes(payload, kept.data() + sizeof header);
    } else {
        advance();
        if (direct && header.kind == Kind::kMessage && !partial_ && !inbox.mailbox.has_messages() &&
            header.tag < kFirstBackgroundTag) {
            verdict = Verdict::kDeliver;
        } else if (!pass_on(inbox, header, payload)) {
            malformed_ = true;
        }
    }
    return catch_up(inbox) ? verdict : Verdict::kMalformed;
}

Receiver::Partial& Receiver::partial() {
    if (!partial_) partial_ = std::make_unique<Partial>();
    return *partial_;
}

bool Receiver::pass_on(Inbox inbox, const FragmentHeader& header, ByteView payload) {
    if (malformed_) return false;
    if (header.kind == Kind::kSegment) return add_segment(inbox, header, payload);
    if (partial_ && partial_->assembly_for(header.tag).message) return false;
    if (header.kind == Kind::kBatch) return split_batch(inbox, payload);
    inbox.mailbox.post_copy(inbox.sender, header.tag, payload);
    return true;
}

bool Receiver::add_segment(Inbox inbox, const FragmentHeader& header, ByteView payload) {
    Assembly& state = partial().assembly_for(header.tag);
    if (!state.message) {
        if (header.whole_size() > kMaxMessageSize) return false;
        state.message = allocate_heap_buffer(header.whole_size());
        state.message->sender = &inbox.sender;
        state.message->tag = header.tag;
        state.message->size = header.whole_size();
        state.filled = 0;
    }
    const uint32_t total = state.message->size;
    if (header.whole_size() != total || payload.size() > total - state.filled) return false;
    copy_bytes(payload, state.message->data + state.filled);
    state.filled += payload.size();
    if (state.filled == total) inbox.mailbox.post(std::exchange(state.message, nullptr));
    return true;
}

bool Receiver::split_batch(Inbox inbox, ByteView payload) {
    while (!payload.empty()) {
        const auto entry = read_plain<BatchEntry>(payload);
        if (!entry || batched_size(entry->size) > payload.size()) return false;
        inbox.mailbox.post_copy(inbox.sender, entry->tag,
                                payload.subspan(sizeof(BatchEntry), entry->size));
        payload = payload.subspan(batched_size(entry->size));
    }
    return true;
}

void Receiver::attach_ring(Inbox inbox, std::span<Slot> slots, uint64_t seed, bool stamped) {
    stamped_ = stamped;
    seed_ = seed;
    std::atomic_ref(ring_begin_).store(slots.data(), std::memory_order_relaxed);
    ring_end_ = ring_begin_ + slots.size();
    slot_ = ring_begin_ + next_ % slots.size();
    longest_span_ = longest_span(slots.size());
    ack_interval_ = slots.size() / 2;
    catch_up(inbox);
}

void Receiver::detach_ring() {
    slot_ = &no_ring_;
    std::atomic_ref(ring_begin_).store(ring_end_ = nullptr, std::memory_order_relaxed);
    ack_interval_ = kAckInterval;
}

void Receiver::restart(Mailbox& mailbox, uint32_t next) {
    if (partial_) {
        for (const auto& [sequence, fragment] : partial_->early)
            mailbox.early_bytes -= fragment.size();
    }
    partial_.reset();
    next_ = checkpoint_ = acknowledged_ = next;
    malformed_ = false;
}

}  // namespace openib
