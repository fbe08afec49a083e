#include "btl_openib/channel/receiver.h"

namespace openib {

Slot Receiver::no_ring_{};

bool Receiver::settle() {
    while (!early_.empty()) {
        auto found = early_.extract(next_);
        if (!found) break;
        const ByteView fragment = found.mapped();
        advance();
        malformed_ = malformed_ || !pass_on(*read_plain<FragmentHeader>(fragment),
                                            fragment.subspan(sizeof(FragmentHeader)));
    }
    // Far enough ahead for an acknowledgement to be due, or at once while fragments are waiting.
    const uint32_t due = owes_ack() ? next_ + ack_interval_ : acknowledged_ + ack_interval_;
    settle_at_ = early_.empty() ? due : next_ + 1;
    return !malformed_;
}

std::optional<uint32_t> Receiver::absorb_ring() {
    std::optional<uint32_t> ack;
    for (Slot copy; take_from_ring(copy);) {
        mailbox_.post_copy(peer_, copy.header.tag,
                           {copy.payload, copy.header.length - sizeof(SlotHeader)});
        ack = copy.header.ack;
        settle();
    }
    return ack;
}

Receiver::Verdict Receiver::accept(const FragmentHeader& header, ByteView payload, bool direct) {
    const auto ahead = static_cast<int32_t>(header.sequence - next_);
    if (std::abs(int64_t{ahead}) > kWindow) return Verdict::kMalformed;
    if (ahead < 0) return Verdict::kAbsorbed;  // replayed, and we had it
    Verdict verdict = Verdict::kAbsorbed;
    if (ahead > 0) {
        Bytes& kept = early_[header.sequence];
        kept.resize(sizeof header + payload.size());
        std::memcpy(kept.data(), &header, sizeof header);
        std::ranges::copy(payload, kept.begin() + sizeof header);
    } else {
        advance();
        if (direct && header.kind == Kind::kMessage && !assembly_ && !mailbox_.has_messages() &&
            header.tag < kFirstBackgroundTag) {
            verdict = Verdict::kDeliver;
        } else if (!pass_on(header, payload)) {
            malformed_ = true;
        }
    }
    return settle() ? verdict : Verdict::kMalformed;
}

void Receiver::advance() {
    if (!early_.empty()) early_.erase(next_);
    ++next_;
    if (ring_ && ++slot_ == ring_end_) slot_ = ring_begin_;
}

bool Receiver::pass_on(const FragmentHeader& header, ByteView payload) {
    if (malformed_) return false;
    if (header.kind == Kind::kSegment) return add_segment(header, payload);
    if (assembly_) return false;
    if (header.kind == Kind::kBatch) return split_batch(payload);
    mailbox_.post_copy(peer_, header.tag, payload);
    return true;
}

bool Receiver::add_segment(const FragmentHeader& header, ByteView payload) {
    if (!assembly_) {
        if (header.total > kMaxMessageSize) return false;
        assembly_ = allocate_heap_buffer(header.total);
        assembly_->owner = peer_;
        assembly_->tag = header.tag;
        assembly_->size = header.total;
    }
    if (header.total != assembly_->size || payload.size() > assembly_->size - assembly_->sequence)
        return false;
    std::ranges::copy(payload, assembly_->data + assembly_->sequence);
    assembly_->sequence += payload.size();
    if (assembly_->sequence == assembly_->size) mailbox_.post(std::exchange(assembly_, nullptr));
    return true;
}

bool Receiver::split_batch(ByteView payload) {
    while (!payload.empty()) {
        const auto entry = read_plain<BatchEntry>(payload);
        if (!entry || batched_size(entry->size) > payload.size()) return false;
        mailbox_.post_copy(peer_, entry->tag, payload.subspan(sizeof(BatchEntry), entry->size));
        payload = payload.subspan(batched_size(entry->size));
    }
    return true;
}

void Receiver::create_ring(RegistrationCache& cache, uint32_t slots) {
    seed_ = random_word();
    ring_ = std::make_unique<Slab>(cache, slots * sizeof(Slot), kRemoteWrite);
    ring_begin_ = reinterpret_cast<Slot*>(ring_->data());
    ring_end_ = ring_begin_ + slots;
    slot_ = ring_begin_ + next_ % slots;
    ack_interval_ = slots / 2;
    settle();
}

RingOffer Receiver::ring_offer() const {
    return {reinterpret_cast<uintptr_t>(ring_begin_), seed_,
            static_cast<uint64_t>(ring_end_ - ring_begin_), ring_->remote_keys()};
}

void Receiver::close() {
    slot_ = &no_ring_;
    ring_.reset();
    early_.clear();
    if (assembly_) release(std::exchange(assembly_, nullptr));
}

}  // namespace openib
