#include "btl_openib/channel/sender.h"

namespace openib {
namespace {

// Asking for an acknowledgement after this many kept bytes bounds what a peer ties up.
constexpr size_t kKeptBytesPerAck = size_t{256} << 10;
constexpr size_t kLargestBatched = 1024;

FragmentHeader& header_of(std::byte* fragment) {
    return *reinterpret_cast<FragmentHeader*>(fragment);
}

}  // namespace

bool post_fragment(Link& link, std::byte* fragment, size_t size, uint32_t local_key, bool signal,
                   bool wake_peer) {
    header_of(fragment).granted = link.granted;
    ibv_sge segment{reinterpret_cast<uintptr_t>(fragment), static_cast<uint32_t>(size), local_key};
    ibv_send_wr request = make_request(IBV_WR_SEND, segment);
    if (size <= link.max_inline) request.send_flags |= IBV_SEND_INLINE;
    // A reserved credit must come back even if the peer is outside MPI.
    if (wake_peer || link.credits() <= Link::kReservedCredits)
        request.send_flags |= IBV_SEND_SOLICITED;
    if (!link.post(request, signal)) return false;
    ++link.sends;
    link.advertised = link.granted;
    return true;
}

Sender::Ring::Ring(RegistrationCache& cache, const RingOffer& offer)
    : mask(offer.slots - 1),
      seed(offer.seed),
      remote_keys(offer.keys),
      slab(cache, offer.slots * sizeof(Slot), 0) {
    mirror = reinterpret_cast<Slot*>(slab.data());
    to_remote = offer.address - reinterpret_cast<uintptr_t>(mirror);
    request.opcode = IBV_WR_RDMA_WRITE;
    request.sg_list = &segment;
    request.num_sge = 1;
}

Buffer* Sender::allocate(size_t size) {
    SendPools& pools = resources_.pools;
    if (link_ && backlog_.empty() && size <= pools.largest_payload()) {
        // The last quarter of a pool is for fragments that can be posted this moment.
        BufferPool& pool = pools.for_payload(size);
        if (Buffer* buffer = pool.scarce() ? nullptr : pool.take()) return buffer;
    }
    return allocate_heap_buffer(sizeof(FragmentHeader) + size);
}

void Sender::enqueue(Buffer* message) {
    backlog_.push(message);
    backlog_bytes_ += sizeof(Buffer) + message->size;
}

bool Sender::post_at_once(Buffer* message) {
    if (!link_ || blocked() || !message->pool || (ring_ && message->size <= kRingPayload) ||
        message->size > link_->remote_receive_payload || next_ - released_ >= kWindow ||
        !link_->has_room() || link_->credits() <= Link::kReservedCredits) {
        return false;
    }
    keep(message, Kind::kMessage, message->tag, 0);
    eager_for_acks_ = true;
    ring_limit_ = 0;
    if (post_next()) open_fast_path();
    return true;
}

void Sender::merge_ack(uint32_t ack) {
    if (ack - acknowledged_ <= next_ - acknowledged_) acknowledged_ = ack;
}

void Sender::pump() {
    merge_ack(heard_);
    heard_ = acknowledged_;
    ring_limit_ = 0;
    if (link_ && link_->ready()) {
        release_acknowledged();
        while (link_->has_room() && (unposted_ != 0 || admit()) && post_next()) continue;
        if (!blocked()) open_fast_path();
        if (blocked() && !stalled_) ++resources_.counters.credit_stalls;
        stalled_ = blocked();
    }
    eager_for_acks_ = blocked() || !kept_.empty();
}

void Sender::release_acknowledged() {
    // A replayed fragment can be acknowledged, for its first copy, before the adapter has read it.
    if (unposted_ != 0 || (replay_ != Replay::kNone && !reached(link_->completed, replay_end_)))
        return;
    replay_ = Replay::kNone;
    released_ = acknowledged_;
    while (!kept_.empty() && !reached(kept_.front()->sequence, released_)) release(kept_.pop());
    if (kept_.empty()) kept_since_asking_ = 0;
}

// Numbers the oldest waiting message, or a part of it, if it can be posted now.
bool Sender::admit() {
    Buffer* message = backlog_.front();
    if (!message || next_ - released_ >= kWindow) return false;
    const bool has_credit = link_->credits() > Link::kReservedCredits;
    const size_t room =
        std::min<size_t>(link_->remote_receive_payload, resources_.pools.largest_payload());
    if (has_credit && message->next && admit_batch(room)) return true;

    if (ring_ && message->size <= kRingPayload && next_ - released_ <= ring_->mask) {
        Slot& slot = ring_->mirror[next_ & ring_->mask];
        std::memcpy(slot.payload, payload_of(*message), message->size);
        seal(*ring_, slot, message->tag, message->size, resources_.counters);
        ++unposted_;
        release(leave_backlog());
        return true;
    }
    if (!has_credit) return false;
    if (!message->pool || message->size > room) return admit_copy(room);
    leave_backlog();
    keep(message, Kind::kMessage, message->tag, 0);
    return true;
}

bool Sender::admit_batch(size_t room) {
    if (!resources_.config.coalesce || segmented_ != 0) return false;
    size_t size = 0;
    size_t count = 0;
    for (const Buffer* message = backlog_.front();
         message && message->size <= kLargestBatched && size + batched_size(message->size) <= room;
         message = message->next) {
        size += batched_size(message->size);
        ++count;
    }
    Buffer* batch = count > 1 ? resources_.pools.take(size) : nullptr;
    if (!batch) return false;
    resources_.counters.coalesced_messages += count;
    std::memset(payload_of(*batch), 0, size);
    for (std::byte* at = payload_of(*batch); count != 0; --count) {
        Buffer* message = leave_backlog();
        const BatchEntry entry{message->size, message->tag};
        std::memcpy(at, &entry, sizeof entry);
        std::memcpy(at + sizeof entry, payload_of(*message), message->size);
        at += batched_size(message->size);
        release(message);
    }
    batch->size = size;
    keep(batch, Kind::kBatch, 0, 0);
    return true;
}

bool Sender::admit_copy(size_t room) {
    const Buffer& message = *backlog_.front();
    const size_t size = std::min<size_t>(message.size - segmented_, room);
    Buffer* fragment = resources_.pools.take(size);
    if (!fragment) return false;
    copy_long(payload_of(*fragment), payload_of(message) + segmented_, size);
    fragment->size = size;
    const bool whole = size == message.size;
    keep(fragment, whole ? Kind::kMessage : Kind::kSegment, message.tag, whole ? 0 : message.size);
    segmented_ += size;
    if (segmented_ == message.size) release(leave_backlog());
    return true;
}

void Sender::keep(Buffer* fragment, Kind kind, uint8_t tag, uint32_t total) {
    FragmentHeader& header = *new (fragment->data) FragmentHeader;
    header.sequence = fragment->sequence = next_++;
    header.kind = kind;
    header.tag = tag;
    header.total = total;
    kept_since_asking_ += fragment->pool->buffer_size();
    if (kept_since_asking_ >= kKeptBytesPerAck || fragment->pool->scarce()) {
        header.flags = FragmentHeader::kWantsAck;
        kept_since_asking_ = 0;
    }
    kept_.push(fragment);
    first_unposted_ = fragment;
    ++unposted_;
    ++resources_.counters.send_messages;
    resources_.counters.send_bytes += fragment->size;
    resources_.counters.rail_bytes(link_->path.local_port) += fragment->size;
}

Buffer* Sender::leave_backlog() {
    Buffer* message = backlog_.pop();
    backlog_bytes_ -= sizeof(Buffer) + message->size;
    segmented_ = 0;
    if (message->departure)
        resources_.mailbox.post(*std::exchange(message->departure, nullptr), false);
    return message;
}

bool Sender::post_next() {
    const uint32_t sequence = next_ - unposted_;
    const bool ends_replay = replay_ == Replay::kPosting && unposted_ == 1;
    if (first_unposted_ && first_unposted_->sequence == sequence) {
        Buffer& fragment = *first_unposted_;
        if (link_->credits() <= Link::kReservedCredits) return false;
        header_of(fragment.data).ack = acks_.acknowledge();
        if (!post_fragment(*link_, fragment.data, sizeof(FragmentHeader) + fragment.size,
                           (*fragment.local_keys)[link_->device_index], ends_replay, false)) {
            return false;
        }
        first_unposted_ = fragment.next;
    } else {
        const Slot& slot = ring_->mirror[sequence & ring_->mask];
        ring_->aim_at(slot, slot.header.length);
        if (!link_->post(ring_->request, ends_replay)) return false;
    }
    --unposted_;
    if (replay_ == Replay::kPosting) ++resources_.counters.replayed_messages;
    if (ends_replay) {
        replay_ = Replay::kInFlight;
        replay_end_ = link_->posted;
    }
    return true;
}

void Sender::on_refused_write(int code) {
    ++unposted_;
    ring_limit_ = 0;
    link_->on_refused_post(code);
}

void Sender::open_fast_path() {
    if (!ring_ || next_ - released_ > ring_->mask) return;
    const uint32_t free_slots = ring_->mask + 1 - (next_ - released_);
    link_->fast_until = link_->posted + std::min(free_slots, link_->unsignalled_allowance());
    ring_limit_ = kRingPayload + 1;
}

bool Sender::accept_ring(const RingOffer& offer) {
    if (!std::has_single_bit(offer.slots) || offer.slots > kWindow) return false;
    if (ring_ || resources_.spare_mirror_slots < offer.slots) return true;
    try {
        ring_ = std::make_unique<Ring>(resources_.cache, offer);
        resources_.spare_mirror_slots -= offer.slots;
        point_ring_at_link();
    } catch (const std::system_error&) {
        ring_.reset();  // sends do as well
    }
    return true;
}

void Sender::point_ring_at_link() {
    if (!ring_ || !link_) return;
    ring_->max_inline = link_->max_inline;
    ring_->segment.lkey = ring_->slab.local_keys()[link_->device_index];
    ring_->request.wr.rdma.rkey = ring_->remote_keys[link_->remote_device];
    ring_->request.wr_id = link_->request_id();
}

void Sender::bind(Link& link) {
    link_ = &link;
    point_ring_at_link();
    replay_ = Replay::kNone;
    unposted_ = 0;
    merge_ack(heard_);
    release_acknowledged();
    unposted_ = next_ - released_;
    first_unposted_ = kept_.front();
    if (unposted_ != 0) replay_ = Replay::kPosting;
}

void Sender::unbind() {
    link_ = nullptr;
    ring_limit_ = 0;
}

void Sender::close(bool failed) {
    unbind();
    while (Buffer* message = backlog_.pop()) {
        if (message->departure)
            resources_.mailbox.post(*std::exchange(message->departure, nullptr), failed);
        release(message);
    }
    while (Buffer* fragment = kept_.pop()) release(fragment);
    if (ring_) resources_.spare_mirror_slots += ring_->mask + 1;
    ring_.reset();
    first_unposted_ = nullptr;
    backlog_bytes_ = unposted_ = segmented_ = 0;
    heard_ = acknowledged_ = released_ = next_;
}

}  // namespace openib
