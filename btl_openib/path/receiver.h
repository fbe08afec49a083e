// Puts one peer's fragments, from its ring, its sends and its datagrams, back in order, each
// exactly once.
#pragma once

#include <algorithm>
#include <array>
#include <map>

#include "btl_openib/base/bytes.h"
#include "btl_openib/path/mailbox.h"
#include "btl_openib/path/wire.h"

namespace openib {

class Receiver {
public:
    // Where messages go that are not delivered on the spot.
    struct Inbox {
        Mailbox& mailbox;
        Peer& sender;
    };

    Receiver() = default;
    Receiver(const Receiver&) = delete;
    Receiver& operator=(const Receiver&) = delete;

    // Copies the next message out of the ring, if all of it has landed.
    [[gnu::always_inline]] bool take_from_ring(SmallMessage& copy) {
        const size_t length = length_in_ring();
        if (!is_short(length)) return length != 0 && take_any_from_ring(copy, length);
        if (!copy_if_landed(copy, length)) [[unlikely]]
            return false;
        free_slot(length);
        return true;
    }

    // Its steps, for a message whose length is_short().
    [[gnu::always_inline]] size_t length_in_ring() const {
        return std::atomic_ref(slot_->header.length).load(std::memory_order_acquire);
    }
    template <class Message>
    [[gnu::always_inline]] bool copy_if_landed(Message& copy, size_t length) const {
        if (stamped_ && !has_stamp(*slot_, length, seed_ + next_)) return false;
        std::memcpy(&copy, slot_, sizeof(ShortMessage));
        asm("" : "+m"(copy));  // or the slot may be read again
        return stamped_ || hash_of(copy, length, seed_, next_) == copy.header.hash;
    }
    [[gnu::always_inline]] void free_slot(size_t length) {
        if (stamped_) put_stamp(*slot_, length, 0);
        slot_->header.length = 0;
        ++next_;
        if (++slot_ == ring_end_) [[unlikely]]
            slot_ = ring_begin_;
    }

    // The next message where it lies, if all of it has landed; otherwise null. It cannot change
    // until it has been acknowledged, which free_slots() allows.
    [[gnu::always_inline]] const Slot* landed_in_ring(size_t length) const {
        if (!is_possible(length) ||
            !(stamped_ ? has_stamp(*slot_, length, seed_ + next_)
                       : hash_of(*slot_, length, seed_, next_) == slot_->header.hash)) [[unlikely]]
            return nullptr;
        std::atomic_signal_fence(std::memory_order_seq_cst);  // no earlier read may be reused
        return slot_;
    }
    [[gnu::always_inline]] void free_slots(size_t length) {
        Slot* slot = slot_;
        // A stamp that stayed would be right again after 2^32 numbers.
        if (stamped_) put_stamp(*slot, length, 0);
        for (size_t freed = 0; freed < length; freed += kRingSlotSize, ++next_)
            slot++->header.length = 0;
        slot_ = slot < ring_end_ ? slot : ring_begin_ + (slot - ring_end_);
    }

    // In place of accept(), for a whole message that is next and waits for nothing.
    bool is_next(uint32_t sequence) const { return sequence == next_ && !partial_ && !malformed_; }
    [[gnu::always_inline]] void advance() {
        ++next_;
        if (has_ring() && ++slot_ == ring_end_) slot_ = ring_begin_;
    }

    // After a message has been taken: an acknowledgement may be due, or early fragments may be
    // next.
    bool at_checkpoint() const { return reached(next_, checkpoint_); }
    bool checkpoint_is_next() const { return reached(next_ + 1, checkpoint_); }
    // Passes on fragments that came early, and sets the next checkpoint. False if one was
    // malformed.
    bool catch_up(Inbox inbox);

    // Moves all that the ring holds to the mailbox, and gives the last acknowledgement in it.
    std::optional<uint32_t> absorb_ring(Inbox inbox);

    enum class Verdict { kDeliver, kAbsorbed, kMalformed };
    // Takes a numbered fragment. With `direct`, the caller can deliver a whole message from where
    // it lies; otherwise it is copied to the mailbox.
    Verdict accept(Inbox inbox, const FragmentHeader& header, ByteView payload, bool direct);

    uint32_t next() const { return next_; }
    bool is_early(uint32_t sequence) const { return !reached(next_, sequence); }
    bool is_repeat(uint32_t sequence) const { return !reached(sequence, next_); }
    bool has_fragments() const { return partial_ != nullptr; }

    // For each outgoing fragment.
    uint32_t acknowledge() { return acknowledged_ = next_; }
    void stamp(FragmentHeader& header) {
        header.ack = acknowledge();
        header.flags =
            (header.flags & ~FragmentHeader::kPause) | (pausing ? FragmentHeader::kPause : 0);
    }
    uint32_t unacknowledged() const { return next_ - acknowledged_; }
    bool owes_ack() const { return unacknowledged() >= ack_interval_; }

    // The slots and their spares must be zeroed, and last until detach_ring().
    void attach_ring(Inbox inbox, std::span<Slot> slots, uint64_t seed, bool stamped);
    void detach_ring();
    bool has_ring() const { return ring_begin_ != nullptr; }
    // Without the lock.
    bool seems_to_have_ring() const { return __atomic_load_n(&ring_begin_, __ATOMIC_RELAXED); }

    // Forgets partial messages, and expects this number next. There must be no ring.
    void restart(Mailbox& mailbox, uint32_t next);

    bool pausing = false;  // the peer is asked to hold its messages

    static status::Entries status();

private:
    struct Assembly {
        Buffer* message = nullptr;
        uint32_t filled = 0;
    };

    // What waits for other fragments.
    struct Partial {
        Partial() = default;
        Partial(const Partial&) = delete;
        Partial& operator=(const Partial&) = delete;
        ~Partial() {
            for (const Assembly& assembly : assemblies) {
                if (assembly.message) release(assembly.message);
            }
        }

        Assembly& assembly_for(uint8_t tag) { return assemblies[is_background(tag) ? 1 : 0]; }
        bool empty() const {
            return early.empty() && std::ranges::none_of(assemblies, &Assembly::message);
        }

        std::map<uint32_t, Bytes> early;  // header and payload, by sequence number
        // The segments of a foreground and a background message can alternate.
        std::array<Assembly, 2> assemblies;
    };

    static constexpr uint8_t kAckInterval = kWindow / 4;

    Partial& partial();
    bool is_possible(size_t length) const {
        return length >= sizeof(SlotHeader) && length <= longest_span_ * kRingSlotSize;
    }
    bool take_any_from_ring(SmallMessage& copy, size_t length);
    bool pass_on(Inbox inbox, const FragmentHeader& header, ByteView payload);
    bool add_segment(Inbox inbox, const FragmentHeader& header, ByteView payload);
    static bool split_batch(Inbox inbox, ByteView payload);

    static Slot no_ring_;

    bool malformed_ = false;
    bool stamped_ = false;
    uint8_t longest_span_ = 0;
    uint8_t ack_interval_ = kAckInterval;
    uint32_t next_ = kFirstSequence;
    uint32_t checkpoint_ = kFirstSequence;
    uint32_t acknowledged_ = kFirstSequence;
    Slot* slot_ = &no_ring_;  // of message next_
    uint64_t seed_ = 0;
    Slot* ring_begin_ = nullptr;
    Slot* ring_end_ = nullptr;
    std::unique_ptr<Partial> partial_;
};

}  // namespace openib
