// Numbers one peer's outgoing messages, posts them, and keeps each until it is acknowledged.
//
// A message waits in the backlog until it can be posted. It then gets its number and moves to our
// mirror of the peer's ring, or to the list of kept fragments; replay posts from those again.
#pragma once

#include "btl_openib/channel/receiver.h"
#include "btl_openib/connect/link.h"

namespace openib {

// Stamps a fragment with the link's credits and posts it. `local_key` is needed unless it fits
// inline.
bool post_fragment(Link& link, std::byte* fragment, size_t size, uint32_t local_key, bool signal,
                   bool wake_peer);

class Sender {
public:
    // `acks` is the other direction, whose acknowledgements ride with our fragments.
    Sender(Resources& resources, Receiver& acks) : acks_(acks), resources_(resources) {}
    Sender(const Sender&) = delete;
    Sender& operator=(const Sender&) = delete;
    ~Sender() { close(false); }

    // The fast path: true if send_in_ring may be called for a message of this size.
    bool ring_is_open(size_t size) const {
        return size < ring_limit_ && link_->posted != link_->fast_until;
    }

    // False if the message was numbered but not posted, and pump() must see to it.
    template <class Fill>
    [[gnu::always_inline]] bool send_in_ring(uint8_t tag, size_t size, Counters& counters,
                                             Fill&& fill) {
        Ring& ring = *ring_;
        Slot& slot = ring.mirror[next_ & ring.mask];
        fill(slot.payload);
        seal(ring, slot, tag, size, counters);
        ring.aim_at(slot, size + sizeof(SlotHeader));
        Link& link = *link_;
        if (const int code = ibv_post_send(link.qp, &ring.request, &ring.refused)) [[unlikely]] {
            on_refused_write(code);
            return false;
        }
        ++link.posted;
        return true;
    }

    // A buffer whose payload_of() holds `size` bytes: a registered one if it may leave soon.
    Buffer* allocate(size_t size);
    // Takes a buffer with its size, tag and departure set. Call pump() next.
    void enqueue(Buffer* message);
    // The same for a message that can go in one send now, which it posts; false for any other.
    // Call pump() next only if blocked().
    bool post_at_once(Buffer* message);
    void pump();

    // `ack` comes from the wire; pump() checks it.
    void hear(uint32_t ack) { heard_ = ack; }
    void merge_ack(uint32_t ack);
    // An acknowledgement would free buffers or let messages go, so it is worth a pump().
    bool eager_for_acks() const { return eager_for_acks_; }

    // False for a malformed offer.
    bool accept_ring(const RingOffer& offer);

    Link* link() const { return link_; }
    // Posts all that is unacknowledged again. The old link must be fenced at both ends.
    void bind(Link& link);
    void unbind();
    // Drops everything. Waiting messages depart as failed, or as sent.
    void close(bool failed);

    bool blocked() const { return !backlog_.empty() || unposted_ != 0; }
    bool congested() const { return backlog_bytes_ > kMostQuietBacklog; }
    bool idle() const { return backlog_.empty() && acknowledged_ == next_; }
    bool keeps_buffers() const { return !kept_.empty(); }
    uint32_t acknowledged() const { return acknowledged_; }
    // True once for each point that the acknowledgements have got to, so that we ask only once.
    bool first_wait() { return std::exchange(waited_at_, acknowledged_) != acknowledged_; }
    void forget_waiting() { waited_at_ = acknowledged_ - 1; }
    // So much is unacknowledged that an acknowledgement may well be lying unread.
    bool far_ahead() const { return next_ - acknowledged_ >= kWindow / 8; }

private:
    // Up to this much is taken from the application without holding it back.
    static constexpr size_t kMostQuietBacklog = size_t{256} << 10;

    struct Ring {
        Ring(RegistrationCache& cache, const RingOffer& offer);

        void aim_at(const Slot& slot, size_t length) {
            segment.addr = reinterpret_cast<uintptr_t>(&slot);
            segment.length = length;
            request.wr.rdma.remote_addr = segment.addr + to_remote;
            request.send_flags = length <= max_inline ? IBV_SEND_INLINE : 0;
        }

        Slot* mirror = nullptr;
        uint32_t mask = 0;
        uint32_t max_inline = 0;
        uint64_t seed = 0;
        uint64_t to_remote = 0;
        ibv_sge segment{};
        ibv_send_wr* refused = nullptr;
        ibv_send_wr request{};
        KeyPerDevice remote_keys{};
        Slab slab;
    };

    [[gnu::always_inline]] void seal(const Ring& ring, Slot& slot, uint8_t tag, size_t size,
                                     Counters& counters) {
        slot.header.ack = acks_.acknowledge();
        slot.header.length = size + sizeof(SlotHeader);
        slot.header.tag = tag;
        slot.header.hash = hash_of(slot, size + sizeof(SlotHeader), ring.seed, next_++);
        ++counters.ring_messages;
        counters.ring_bytes += size;
    }

    void on_refused_write(int code);
    void release_acknowledged();
    bool admit();
    bool admit_batch(size_t room);
    bool admit_copy(size_t room);
    void keep(Buffer* fragment, Kind kind, uint8_t tag, uint32_t total);
    Buffer* leave_backlog();
    bool post_next();
    void point_ring_at_link();
    void open_fast_path();

    // Hot fields first.
    size_t ring_limit_ = 0;  // one more than the largest message for the fast path; 0 closes it
    Link* link_ = nullptr;
    std::unique_ptr<Ring> ring_;
    Receiver& acks_;
    uint32_t next_ = kFirstSequence;
    uint32_t heard_ = kFirstSequence;
    bool eager_for_acks_ = false;

    enum class Replay : uint8_t { kNone, kPosting, kInFlight };
    Replay replay_ = Replay::kNone;
    bool stalled_ = false;
    uint32_t acknowledged_ = kFirstSequence;
    uint32_t waited_at_ = kFirstSequence - 1;
    uint32_t released_ = kFirstSequence;  // copies before this number are gone
    uint32_t unposted_ = 0;               // the last so many numbers are not on the link yet
    uint32_t replay_end_ = 0;             // the link's request that ends the replay
    uint32_t segmented_ = 0;              // bytes of the oldest waiting message that have left
    size_t kept_since_asking_ = 0;
    size_t backlog_bytes_ = 0;
    Resources& resources_;
    Queue<Buffer> backlog_;
    Queue<Buffer> kept_;
    Buffer* first_unposted_ = nullptr;  // in kept_
};

}  // namespace openib
