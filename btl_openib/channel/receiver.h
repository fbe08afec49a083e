// Puts one peer's fragments, from its ring and from its sends, back in order, each exactly once.
#pragma once

#include <map>

#include "btl_openib/base/bytes.h"
#include "btl_openib/channel/resources.h"

namespace openib {

class Receiver {
public:
    // `peer` marks the messages that go to the mailbox.
    Receiver(Mailbox& mailbox, void* peer) : mailbox_(mailbox), peer_(peer) {}
    Receiver(const Receiver&) = delete;
    Receiver& operator=(const Receiver&) = delete;
    ~Receiver() { close(); }

    // Copies the next message out of the ring, if all of it has landed. Checking the copy, not the
    // slot, frees the slot at once and leaves no gap between the check and the use.
    [[gnu::always_inline]] bool take_from_ring(Slot& copy) {
        constexpr size_t kShortCopy = 48;
        Slot* slot = slot_;
        const size_t length = std::atomic_ref(slot->header.length).load(std::memory_order_acquire);
        if (is_short(length)) [[likely]] {
            std::memcpy(&copy, slot, kShortCopy);
        } else if (length - sizeof(SlotHeader) <= kRingPayload) {
            std::memcpy(&copy, slot, length);
        } else {
            return false;
        }
        std::atomic_signal_fence(std::memory_order_seq_cst);  // or the compiler may hash the slot
        if (hash_of(copy, length, seed_, next_) != copy.header.hash) [[unlikely]]
            return false;
        slot->header.length = 0;
        ++next_;
        slot_ = slot + 1 == ring_end_ ? ring_begin_ : slot + 1;
        return true;
    }

    // After take_from_ring: it is time for settle().
    bool needs_settling() const { return next_ == settle_at_; }
    // Passes on fragments that came early. False if one of them was malformed.
    bool settle();

    // Moves all that the ring holds to the mailbox, and gives the last acknowledgement in it.
    std::optional<uint32_t> absorb_ring();

    enum class Verdict { kDeliver, kAbsorbed, kMalformed };
    // Takes a numbered fragment from a send. With `direct`, the caller can deliver a whole message
    // from where it lies; otherwise it is copied to the mailbox.
    Verdict accept(const FragmentHeader& header, ByteView payload, bool direct);

    bool is_early(uint32_t sequence) const { return !reached(next_, sequence); }
    bool is_repeat(uint32_t sequence) const { return !reached(sequence, next_); }

    // For each outgoing fragment.
    uint32_t acknowledge() { return acknowledged_ = next_; }
    uint32_t last_acknowledged() const { return acknowledged_; }
    bool owes_ack() const { return next_ - acknowledged_ >= ack_interval_; }

    bool has_ring() const { return ring_ != nullptr; }
    // Throws if the memory cannot be registered.
    void create_ring(RegistrationCache& cache, uint32_t slots);
    RingOffer ring_offer() const;
    uint32_t small_messages = 0;  // received by send; enough of them earn a ring

    // Frees the ring, and forgets partial messages. No link to the peer may be left.
    void close();

private:
    void advance();
    bool pass_on(const FragmentHeader& header, ByteView payload);
    bool add_segment(const FragmentHeader& header, ByteView payload);
    bool split_batch(ByteView payload);

    static Slot no_ring_;

    Slot* slot_ = &no_ring_;  // of message next_
    uint32_t next_ = kFirstSequence;
    uint32_t settle_at_ = kFirstSequence;
    uint32_t acknowledged_ = kFirstSequence;
    uint32_t ack_interval_ = kWindow / 4;
    uint64_t seed_ = 0;
    Slot* ring_begin_ = nullptr;
    Slot* ring_end_ = nullptr;

    Mailbox& mailbox_;
    void* peer_;
    bool malformed_ = false;
    std::unique_ptr<Slab> ring_;
    std::map<uint32_t, Bytes> early_;  // header and payload, by sequence number
    Buffer* assembly_ = nullptr;       // its `sequence` counts the bytes so far
};

}  // namespace openib
