// Numbers one peer's outgoing messages, posts them, and keeps each until it is acknowledged.
//
// A message waits in the backlog until it can be posted. It then gets its number and moves to our
// mirror of the peer's ring, or to the list of kept fragments. While none waits, one way is open,
// the ring or the short slots, and a small message is written straight into its slot there. When
// the sender changes from one link to another, or from datagrams to a link, it posts copies of all
// that is unacknowledged.
#pragma once

#include <optional>

#include "btl_openib/path/backlog.h"
#include "btl_openib/path/receiver.h"
#include "btl_openib/path/send_resources.h"

namespace openib {

class Sender {
public:
    // `acks` is the other direction, whose acknowledgements ride with our fragments.
    Sender(SendResources& resources, Receiver& acks) : acks_(acks), resources_(resources) {}
    Sender(const Sender&) = delete;
    Sender& operator=(const Sender&) = delete;
    ~Sender();

    // The fast path: true if send_in_ring may be called for a message of this size.
    bool ring_is_open(size_t size) const { return size < ring_limit_ && link_->may_write_ring(); }

    // False if the message was numbered but not posted, and pump() must see to it.
    template <class Fill>
    [[gnu::always_inline]] bool send_in_ring(uint8_t tag, size_t size, Counters& counters,
                                             Fill&& fill) {
        const Mirror& mirror = *mirror_;
        Slot& slot = mirror.slots[next_ & mirror.mask];
        fill(slot.payload);
        seal(mirror, slot, tag, size, counters);
        ++next_;
        if (link_->write_ring(mirror.start_of(slot), size + sizeof(SlotHeader),
                              mirror.remote_address(slot))) [[likely]]
            return true;
        ++unposted_;
        close_fast_path();
        return false;
    }

    // The same two for a message that takes several slots.
    bool ring_is_open_for_span(size_t size) const {
        return ring_limit_ != 0 && size <= mirror_->longest &&
               link_->ring_allowance() >= span_of(size + sizeof(SlotHeader));
    }
    template <class Fill>
    [[gnu::always_inline]] bool send_span(uint8_t tag, size_t size, Counters& counters,
                                          Fill&& fill) {
        const bool posted = send_in_ring(tag, size, counters, fill);
        const uint32_t more = (size + sizeof(SlotHeader) - 1) / kRingSlotSize;
        next_ += more;
        posted ? link_->shorten_ring_allowance(more) : static_cast<void>(unposted_ += more);
        return posted;
    }

    // The fast path without a ring: where to write a short message, or null. One of the next two
    // must follow.
    [[gnu::always_inline]] std::byte* short_place(size_t size) {
        if (size >= short_limit_ || next_ - acknowledged_ >= short_window_ ||
            (link_ && !link_->may_send_short()))
            return nullptr;
        return (*shorts_)[next_].payload;
    }
    // Numbers it, for the caller to send as a datagram.
    [[gnu::always_inline]] ShortSlots::Slot& number_short(uint8_t tag, size_t size) {
        ShortSlots::Slot& slot = (*shorts_)[next_];
        const uint32_t sequence = next_++;
        shorts_->rail_bytes += size;
        slot.header = FragmentHeader{sequence, acks_.acknowledge(),        0, Kind::kMessage, 0,
                                     tag,      static_cast<uint32_t>(size)};
        if (acks_.pausing) [[unlikely]]
            slot.header.flags = FragmentHeader::kPause;
        return slot;
    }
    // Numbers it and sends it on the link. False if pump() must see to it.
    [[gnu::always_inline]] bool send_short(uint8_t tag, size_t size, Counters& counters) {
        ShortSlots::Slot& slot = number_short(tag, size);
        slot.header.granted = link_->credits().total_granted();
        ++counters.send_messages;
        std::atomic_signal_fence(std::memory_order_seq_cst);  // as in seal()
        counters.send_bytes += size;
        return link_->send_short(&slot, sizeof slot.header + size) || take_back_short();
    }
    // For datagrams: lets short messages go, so many at a time, until anything else happens.
    void open_short_way(uint8_t local_port, uint32_t window, size_t largest);
    bool has_short_slots() const { return shorts_ != nullptr; }
    // Moves what the short slots hold to the kept fragments, and frees them.
    void give_up_short_slots();

    // For any other message of up to kRingPayload bytes: where to write it, if it can leave now.
    // commit() must follow, and gives false if pump() must see to it.
    [[gnu::always_inline]] std::byte* reserve(size_t size) {
        if (ring_takes(size)) {
            const bool open =
                ring_limit_ != 0 && link_->ring_allowance() >= span_of(size + sizeof(SlotHeader));
            return open ? mirror_->slots[next_ & mirror_->mask].payload : nullptr;
        }
        if (!can_send_at_once(size) || size > resources_.pools.largest_payload()) return nullptr;
        BufferPool& pool = resources_.pools.for_payload(size);
        Buffer* buffer = resources_.reserved = pool.scarce() ? nullptr : pool.take_beyond_cap();
        return buffer ? payload_of(*buffer) : nullptr;
    }
    bool commit(uint8_t tag, size_t size);

    // A buffer whose payload_of() holds `size` bytes: a registered one if it may leave soon.
    Buffer* allocate(size_t size);
    // Takes a buffer with its size, tag and local completion set. Call pump() next.
    void enqueue(Buffer* message) { backlog_.push(message); }
    // The same for a message that can go in one send now, which it posts; false for any other.
    // Call pump() next only if blocked().
    bool post_at_once(Buffer* message);
    // Posts what the link can take.
    void pump();
    // In place of that, after a fragment has come by this link. False if pump() is needed.
    [[gnu::always_inline]] bool settle(const Link& link) {
        if (!eager_for_acks_) [[likely]]
            return true;
        if (link_ != &link || blocked() || mirror_) return false;
        release_acknowledged();
        eager_for_acks_ = !kept_.empty();
        return true;
    }
    // The next message then takes the slow path, which has the progress thread watch the link
    // again.
    void close_fast_path() { ring_limit_ = short_limit_ = 0; }

    // `ack` comes from the wire; pump() checks it.
    void hear(uint32_t ack) { heard_ = ack; }
    void merge_ack(uint32_t ack) {
        if (ack - acknowledged_ <= next_ - acknowledged_) acknowledged_ = ack;
    }
    // While paused, only background messages are numbered.
    void set_paused(bool paused) {
        paused_ = paused;
        if (paused) close_fast_path();
    }
    bool paused() const { return paused_; }
    // Paused, with no background message to get through.
    bool held() const { return paused_ && !backlog_.has_background() && kept_in_background() == 0; }
    // A foreground message has yet to be acknowledged. All in the ring count as such.
    bool has_foreground() const {
        return backlog_.has_foreground() || next_ - acknowledged_ > kept_in_background();
    }
    // An acknowledgement would free buffers or let messages go, so it is worth a pump().
    bool eager_for_acks() const { return eager_for_acks_; }

    // For datagrams, while there is no link. next_fragment() gives the next to send, of at most
    // `room` bytes unless it was numbered earlier, and note_sent() moves past it.
    Buffer* next_fragment(size_t room);
    void note_sent() {
        first_unposted_ = first_unposted_->next;
        --unposted_;
    }
    void release_acknowledged();
    void rewind();
    uint32_t in_flight() const { return next_ - unposted_ - released_; }
    size_t largest_kept() const;

    bool can_afford(const RingOffer& offer) const;
    void attach_ring(const RingOffer& offer, std::unique_ptr<Slab> slab);
    uint64_t ring_seed() const { return mirror_ ? mirror_->seed : 0; }
    // No more is written to the ring, and it is given up once all in it is acknowledged.
    void retire_ring();
    // The seed of a ring that has been given up, once; otherwise 0.
    uint64_t take_returned_ring() { return std::exchange(returned_ring_, 0); }

    Link* link() const { return link_; }
    void bind(Link& link);
    // The link must be fenced at both ends, or have nothing of ours in flight.
    void unbind();
    // Messages that were held back complete as failed, or as sent. There must be no link.
    void drop_all(bool failed);
    void drop_dispensable() { backlog_.drop_dispensable(); }
    // After the peer's goodbye, these leave what its next engine may want; see outlasts_goodbye().
    // Messages that were held back complete as sent. For the second there must be no link.
    void sift_backlog();
    void sift_numbered();
    // The same question for a message that is sent after the goodbye.
    bool keeps_for_restart(uint8_t tag) const {
        return tag != kDispensableTag && (tag != kCancelTag || !idle());
    }
    // Starts from this number, with what was never acknowledged numbered anew. False if that
    // cannot be done because a part of a message may have gone. There must be no link.
    bool restart(uint32_t next);

    bool blocked() const { return !backlog_.empty() || unposted_ != 0; }
    bool congested() const { return backlog_.bytes() > kMostQuietBacklog; }
    Buffer* latest_waiting() const { return backlog_.latest_foreground(); }
    bool all_acknowledged() const { return acknowledged_ == next_; }
    bool idle() const { return backlog_.empty() && all_acknowledged(); }
    bool keeps_buffers() const { return !kept_.empty(); }
    uint32_t acknowledged() const { return acknowledged_; }
    uint32_t next() const { return next_; }
    // Whether to ask for an acknowledgement: true once, until another has come.
    bool take_turn_to_solicit() {
        return std::exchange(solicited_at_, acknowledged_) != acknowledged_;
    }
    void allow_soliciting() { solicited_at_ = acknowledged_ - 1; }
    // So much is unacknowledged that an acknowledgement may well be lying unread.
    bool far_ahead() const { return next_ - acknowledged_ >= kWindow / 8; }

    static status::Entries status();

private:
    // Up to this much is taken from the application without holding it back.
    static constexpr size_t kMostQuietBacklog = size_t{256} << 10;

    struct Mirror {
        uint64_t remote_address(const Slot& slot) const {
            return reinterpret_cast<uintptr_t>(start_of(slot)) + to_remote;
        }
        const std::byte* start_of(const Slot& slot) const {
            return reinterpret_cast<const std::byte*>(&slot) + left_out;
        }
        // A false acknowledgement can leave a number in the middle of a message.
        uint32_t length_at(const Slot& slot) const {
            return std::clamp<uint32_t>(slot.header.length, sizeof(SlotHeader),
                                        sizeof(SlotHeader) + longest);
        }

        Slot* slots;
        uint32_t mask;
        uint64_t seed;
        uint64_t to_remote;
        size_t left_out;  // of a slot: its hash, if messages have stamps
        uint32_t remote_key;
        uint32_t longest;   // payload
        size_t ring_limit;  // while the fast path is open
        uint32_t end;       // once it is retiring, the first number that does not go through it
        bool retiring;
        std::unique_ptr<Slab> slab;
        std::optional<uint32_t> last_write{};  // a request of the link's, once all have been posted
    };

    [[gnu::always_inline]] void seal(const Mirror& mirror, Slot& slot, uint8_t tag, size_t size,
                                     Counters& counters) {
        slot.header.ack = acks_.acknowledge();
        slot.header.length = size + sizeof(SlotHeader);
        slot.header.tag = tag;
        if (mirror.left_out != 0) {
            put_stamp(slot, size + sizeof(SlotHeader), mirror.seed + next_);
        } else {
            slot.header.hash = hash_of(slot, size + sizeof(SlotHeader), mirror.seed, next_);
        }
        ++counters.ring_messages;
        // Keeps the compiler from adding to both counters with vector code, which is longer.
        std::atomic_signal_fence(std::memory_order_seq_cst);
        counters.ring_bytes += size;
    }

    bool ring_takes(size_t size) const {
        return mirror_ && size <= mirror_->longest && !mirror_->retiring;
    }
    bool can_send_at_once(size_t size) const {
        return link_ && !blocked() && !paused_ && size <= link_->remote().receive_payload &&
               next_ - released_ < kWindow && link_->takes_more_data() &&
               link_->credits().left() > Credits::kReserved;
    }
    void send_at_once(Buffer* message);
    bool post_from(Buffer& source, bool signal);
    uint32_t kept_in_background() const;
    Backlog::Line* admissible(bool foreground_may_go);
    bool admit_to_link();
    bool admit_to_ring(Backlog::Line& line);
    bool admit_batch(Backlog::Line& line, size_t room);
    bool admit_fragment(Backlog::Line& line, size_t room);
    Buffer* new_fragment(size_t size);
    void keep(Buffer* fragment, Kind kind, uint8_t tag, uint32_t total);
    Buffer* leave_backlog(Backlog::Line& line);
    bool post_next();
    bool post_fragment(Buffer& fragment);
    void open_fast_path();
    bool take_back_short();
    void move_to_heap();
    void renumber(uint32_t first);
    bool keeps_whole_messages(bool background) const;
    void finish_retiring();
    void drop_mirror();

    // Hot fields first.
    size_t ring_limit_ = 0;     // one more than the largest message for the fast path; 0 closes it
    uint32_t short_limit_ = 0;  // likewise for short_place(); only one of the two is open
    uint32_t short_window_ = 0;
    std::unique_ptr<ShortSlots> shorts_;  // never beside a mirror
    Link* link_ = nullptr;
    std::unique_ptr<Mirror> mirror_;
    Receiver& acks_;
    uint32_t next_ = kFirstSequence;
    uint32_t heard_ = kFirstSequence;
    bool eager_for_acks_ = false;

    bool stalled_ = false;
    bool paused_ = false;
    uint32_t acknowledged_ = kFirstSequence;
    uint32_t solicited_at_ = kFirstSequence - 1;
    uint32_t released_ = kFirstSequence;  // copies before this number are gone
    uint32_t unposted_ = 0;               // the last so many numbers have yet to be posted
    uint32_t kept_since_asking_ = 0;
    uint64_t returned_ring_ = 0;
    SendResources& resources_;
    Backlog backlog_;
    Queue<Buffer> kept_;
    Buffer* first_unposted_ = nullptr;  // in kept_
};

}  // namespace openib
