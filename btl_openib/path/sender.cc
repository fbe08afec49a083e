#include "btl_openib/path/sender.h"

namespace openib {
namespace {

// Asking for an acknowledgement after this many kept bytes bounds what a peer ties up.
constexpr size_t kKeptBytesPerAck = size_t{256} << 10;
constexpr size_t kLargestBatched = 1024;

Buffer* heap_fragment(const FragmentHeader& header, ByteView payload) {
    Buffer* fragment = allocate_heap_buffer(sizeof header + payload.size());
    new (fragment->data) FragmentHeader(header);
    copy_bytes(payload, payload_of(*fragment));
    fragment->size = payload.size();
    return fragment;
}

}  // namespace

Sender::~Sender() {
    while (Buffer* fragment = kept_.pop()) release(fragment);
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

[[gnu::always_inline]] inline void Sender::keep(Buffer* fragment, Kind kind, uint8_t tag,
                                                uint32_t total) {
    FragmentHeader& header = *new (fragment->data) FragmentHeader;
    header.sequence = next_++;
    header.kind = kind;
    header.tag = tag;
    header.detail = total;
    kept_.push(fragment);
    first_unposted_ = fragment;
    ++unposted_;
    Counters& counters = resources_.counters;
    if (!link_) {
        ++counters.datagram_messages;
        counters.datagram_bytes += fragment->size;
        return;
    }
    kept_since_asking_ += fragment->pool->buffer_size();
    if (kept_since_asking_ >= kKeptBytesPerAck || fragment->pool->scarce()) {
        header.flags = FragmentHeader::kWantsAck;
        kept_since_asking_ = 0;
    }
    ++counters.send_messages;
    counters.send_bytes += fragment->size;
    counters.rail_bytes(link_->path().local_port) += fragment->size;
}

[[gnu::always_inline]] inline bool Sender::post_from(Buffer& source, bool signal) {
    FragmentHeader& header = header_of(source);
    acks_.stamp(header);
    header.granted = link_->credits().total_granted();
    if (link_->credits().left() == Credits::kReserved + 1) header.flags |= FragmentHeader::kStarved;
    const uint32_t size = sizeof header + source.size;
    return link_->send({source.data, size, (*source.local_keys)[link_->device()]}, signal, false);
}

[[gnu::always_inline]] inline void Sender::send_at_once(Buffer* message) {
    keep(message, Kind::kMessage, message->tag, 0);
    eager_for_acks_ = true;
    close_fast_path();
    if (!post_from(*message, false)) [[unlikely]]
        return;
    note_sent();
    if (!mirror_ && !shorts_) shorts_ = resources_.take_short_slots(link_->path().local_port, true);
    open_fast_path();
}

bool Sender::post_at_once(Buffer* message) {
    if (!message->pool || ring_takes(message->size) || !can_send_at_once(message->size))
        return false;
    send_at_once(message);
    return true;
}

bool Sender::commit(uint8_t tag, size_t size) {
    if (Buffer* message = std::exchange(resources_.reserved, nullptr)) {
        message->tag = tag;
        message->size = size;
        send_at_once(message);
        return unposted_ == 0;
    }
    return send_span(tag, size, resources_.counters, [](std::byte*) {});
}

void Sender::pump() {
    merge_ack(heard_);
    heard_ = acknowledged_;
    close_fast_path();
    if (link_ && link_->greeted()) {
        release_acknowledged();
        while (link_->has_room() && (unposted_ != 0 || admit_to_link()) && post_next()) continue;
        if (mirror_ && mirror_->retiring && reached(released_, mirror_->end)) finish_retiring();
        if (!blocked()) open_fast_path();
        if (blocked() && !stalled_) ++resources_.counters.credit_stalls;
        stalled_ = blocked();
    }
    eager_for_acks_ = blocked() || !kept_.empty() || (mirror_ && mirror_->retiring);
}

void Sender::release_acknowledged() {
    released_ = acknowledged_;
    // What is sent again can be acknowledged, for its first copy, before its turn has come.
    unposted_ = std::min(unposted_, next_ - released_);
    while (!kept_.empty() && !reached(header_of(*kept_.front()).sequence, released_)) {
        if (first_unposted_ == kept_.front()) first_unposted_ = first_unposted_->next;
        release(kept_.pop());
    }
    if (kept_.empty()) kept_since_asking_ = 0;
}

// Of those that are unacknowledged, and not in the ring.
uint32_t Sender::kept_in_background() const {
    uint32_t count = 0;
    const Buffer* fragment = kept_.front();
    for (uint32_t sequence = acknowledged_; sequence != next_; ++sequence) {
        while (fragment && !reached(header_of(*fragment).sequence, sequence))
            fragment = fragment->next;
        if (fragment && header_of(*fragment).sequence == sequence) {
            count += is_background(header_of(*fragment).tag);
        } else if (shorts_) {
            count += is_background((*shorts_)[sequence].header.tag);
        }
    }
    return count;
}

// The line whose oldest message may have a number now, or null.
[[gnu::always_inline]] inline Backlog::Line* Sender::admissible(bool foreground_may_go) {
    if (backlog_.empty() || next_ - released_ >= kWindow) return nullptr;
    return backlog_.next(foreground_may_go && !paused_);
}

// Numbers a waiting message, or a part of it, if it can be posted now.
bool Sender::admit_to_link() {
    const bool has_credit = link_->credits().left() > Credits::kReserved;
    Backlog::Line* line = admissible(has_credit || !backlog_.has_background());
    if (!line || !link_->takes_data()) return false;
    const size_t room =
        std::min<size_t>(link_->remote().receive_payload, resources_.pools.largest_payload());
    const bool admitted = (has_credit && backlog_.may_batch(*line) && admit_batch(*line, room)) ||
                          admit_to_ring(*line) || (has_credit && admit_fragment(*line, room));
    if (admitted) backlog_.note_turn(*line);
    return admitted;
}

bool Sender::admit_to_ring(Backlog::Line& line) {
    const Buffer& message = *line.messages.front();
    const uint32_t span = span_of(message.size + sizeof(SlotHeader));
    if (line.segmented != 0 || !ring_takes(message.size) ||
        next_ - released_ + span > mirror_->mask + 1)
        return false;
    Slot& slot = mirror_->slots[next_ & mirror_->mask];
    std::memcpy(slot.payload, payload_of(message), message.size);
    seal(*mirror_, slot, message.tag, message.size, resources_.counters);
    next_ += span;
    unposted_ += span;
    release(leave_backlog(line));
    return true;
}

// A batch has the tag of its first message, which tells the line that all of them are from. What
// a goodbye can make needless stays by itself, so that it can be dropped.
bool Sender::admit_batch(Backlog::Line& line, size_t room) {
    if (!resources_.domain.config.coalesce) return false;
    const uint8_t tag = line.messages.front()->tag;
    size_t size = 0;
    size_t count = 0;
    for (const Buffer* message = line.messages.front();
         message && message->size <= kLargestBatched && message->tag != kDispensableTag &&
         message->tag != kCancelTag && size + batched_size(message->size) <= room;
         message = message->next) {
        size += batched_size(message->size);
        ++count;
    }
    Buffer* batch = count > 1 ? new_fragment(size) : nullptr;
    if (!batch) return false;
    resources_.counters.coalesced_messages += count;
    std::memset(payload_of(*batch), 0, size);
    for (std::byte* at = payload_of(*batch); count != 0; --count) {
        Buffer* message = leave_backlog(line);
        const BatchEntry entry{message->size, message->tag};
        std::memcpy(at, &entry, sizeof entry);
        std::memcpy(at + sizeof entry, payload_of(*message), message->size);
        at += batched_size(message->size);
        release(message);
    }
    batch->size = size;
    keep(batch, Kind::kBatch, tag, 0);
    return true;
}

bool Sender::admit_fragment(Backlog::Line& line, size_t room) {
    Buffer& message = *line.messages.front();
    if (line.segmented == 0 && message.size <= room && (message.pool || !link_)) {
        keep(leave_backlog(line), Kind::kMessage, message.tag, 0);
        return true;
    }
    const size_t size = std::min<size_t>(message.size - line.segmented, room);
    Buffer* fragment = new_fragment(size);
    if (!fragment) return false;
    copy_long(payload_of(*fragment), payload_of(message) + line.segmented, size);
    fragment->size = size;
    const bool whole = size == message.size;
    keep(fragment, whole ? Kind::kMessage : Kind::kSegment, message.tag, whole ? 0 : message.size);
    line.segmented += size;
    if (line.segmented == message.size) release(leave_backlog(line));
    return true;
}

// A datagram is copied when it is sent, so what is kept for it need not be pinned.
Buffer* Sender::new_fragment(size_t size) {
    return link_ ? resources_.pools.take(size)
                 : allocate_heap_buffer(sizeof(FragmentHeader) + size);
}

Buffer* Sender::leave_backlog(Backlog::Line& line) {
    Buffer* message = backlog_.pop(line);
    if (message->local_completion)
        resources_.mailbox.post(*std::exchange(message->local_completion, nullptr), false);
    return message;
}

bool Sender::post_next() {
    const uint32_t sequence = next_ - unposted_;
    if (first_unposted_ && header_of(*first_unposted_).sequence == sequence) {
        if (!post_fragment(*first_unposted_)) return false;
        note_sent();
        return true;
    }
    const Slot& slot = mirror_->slots[sequence & mirror_->mask];
    const uint32_t length = mirror_->length_at(slot);
    if (!link_->write(
            {mirror_->start_of(slot), length, mirror_->slab->local_keys()[link_->device()]},
            {mirror_->remote_address(slot), mirror_->remote_key}, false))
        return false;
    unposted_ -= std::min(span_of(length), unposted_);
    return true;
}

// A fragment on the heap is being replayed. It goes as a copy, because an acknowledgement of its
// first sending could free it before the adapter has read it.
bool Sender::post_fragment(Buffer& fragment) {
    if (link_->credits().left() <= Credits::kReserved) return false;
    if (fragment.pool) return post_from(fragment, false);
    Buffer* copy = resources_.pools.take(fragment.size);
    if (!copy) return false;
    copy->size = fragment.size;
    std::memcpy(copy->data, fragment.data, sizeof(FragmentHeader) + fragment.size);
    const bool posted = post_from(*copy, true);
    posted ? link_->hold_until_sent(copy) : release(copy);
    resources_.counters.replayed_messages += posted;
    return posted;
}

void Sender::open_short_way(uint8_t local_port, uint32_t window, size_t largest) {
    if (blocked() || paused_) return;
    if (!shorts_) shorts_ = resources_.take_short_slots(local_port, false);
    if (!shorts_) return;
    // A stream in one direction is acknowledged only now and then.
    if (next_ - acknowledged_ >= shorts_->count() && window > shorts_->count())
        resources_.grow(*shorts_);
    short_limit_ = std::min(largest, ShortSlots::kPayload) + 1;
    short_window_ = std::min(window, shorts_->count());
}

// Every number that has no kept fragment is in a short slot.
void Sender::give_up_short_slots() {
    if (!shorts_) return;
    close_fast_path();
    release_acknowledged();
    Queue<Buffer> others = std::exchange(kept_, {});
    for (uint32_t sequence = released_; sequence != next_; ++sequence) {
        const ShortSlots::Slot& slot = (*shorts_)[sequence];
        const bool is_other = !others.empty() && header_of(*others.front()).sequence == sequence;
        kept_.push(is_other ? others.pop()
                            : heap_fragment(slot.header, {slot.payload, slot.header.detail}));
    }
    shorts_.reset();
}

// The link has refused the latest. Always false.
[[gnu::noinline]] bool Sender::take_back_short() {
    give_up_short_slots();
    first_unposted_ = kept_.back();
    unposted_ = 1;
    return false;
}

void Sender::open_fast_path() {
    if (shorts_ && link_->fits_inline(sizeof(FragmentHeader))) {
        link_->allow_unsignalled(UINT32_MAX);
        return open_short_way(0, Credits::kLargestWindow,
                              link_->max_inline() - sizeof(FragmentHeader));
    }
    if (!ring_takes(0) || paused_ || next_ - released_ > mirror_->mask) return;
    link_->allow_unsignalled(mirror_->mask + 1 - (next_ - released_));
    ring_limit_ = mirror_->ring_limit;
}

Buffer* Sender::next_fragment(size_t room) {
    if (unposted_ == 0) {
        Backlog::Line* line = admissible(true);
        if (!line) return nullptr;
        if (!backlog_.may_batch(*line) || !admit_batch(*line, room)) admit_fragment(*line, room);
        backlog_.note_turn(*line);
    }
    return first_unposted_;
}

void Sender::rewind() {
    give_up_short_slots();
    release_acknowledged();
    unposted_ = next_ - released_;
    first_unposted_ = kept_.front();
}

size_t Sender::largest_kept() const {
    size_t largest = 0;
    for (const Buffer* fragment = kept_.front(); fragment; fragment = fragment->next)
        largest = std::max<size_t>(largest, fragment->size);
    return largest;
}

bool Sender::can_afford(const RingOffer& offer) const {
    return !mirror_ && link_ && link_->takes_data() && resources_.can_afford_mirror(offer.slots) &&
           (!(offer.seed & kSeedAsksForAes) || can_hash_with_aes()) &&
           offer.keys[link_->remote().device] != kNoKey;
}

void Sender::attach_ring(const RingOffer& offer, std::unique_ptr<Slab> slab) {
    give_up_short_slots();
    resources_.charge_mirror(offer.slots);
    // A message must be one packet. A second could be late and yet equal the slot's old bytes, so
    // that the message is taken without it, and it lands on one of the next lap. A message must
    // also fit one fragment, in case it is sent again.
    const uint32_t longest =
        std::min<size_t>({longest_span(offer.slots) * sizeof(Slot) - sizeof(SlotHeader),
                          link_->packet_size() - sizeof(SlotHeader),
                          std::max<size_t>(link_->remote().receive_payload, kSlotPayload),
                          resources_.pools.largest_payload()});
    const uint32_t remote_key = offer.keys[link_->remote().device];
    link_->prepare_ring_writes(slab->local_keys()[link_->device()], remote_key);
    auto* slots = reinterpret_cast<Slot*>(slab->data());
    mirror_.reset(new Mirror{slots, static_cast<uint32_t>(offer.slots - 1), offer.seed,
                             offer.address - reinterpret_cast<uintptr_t>(slots),
                             offer.ordered_link != 0 ? sizeof(Stamp) : 0, remote_key, longest,
                             std::min<size_t>(longest, kSlotPayload) + 1, 0, false,
                             std::move(slab)});
}

void Sender::retire_ring() {
    if (!mirror_ || std::exchange(mirror_->retiring, true)) return;
    mirror_->end = next_;
    close_fast_path();
}

// The peer can acknowledge a write that our adapter has yet to repeat, from the mirror.
void Sender::finish_retiring() {
    if (!mirror_->last_write) mirror_->last_write = link_->last_request();
    if (link_->is_placed(*mirror_->last_write)) return drop_mirror();
    if (link_->needs_confirming(*mirror_->last_write)) link_->confirm();
}

void Sender::drop_mirror() {
    if (!mirror_) return;
    returned_ring_ = mirror_->seed;
    resources_.refund_mirror(mirror_->mask + 1);
    resources_.domain.provisioner.dispose(std::move(mirror_->slab));
    mirror_.reset();
    close_fast_path();
}

// Leaves all that is unacknowledged in kept_, on the heap, which frees the mirror and the pools.
void Sender::move_to_heap() {
    merge_ack(heard_);
    give_up_short_slots();
    release_acknowledged();
    Queue<Buffer> old = std::exchange(kept_, {});
    FragmentHeader header;
    uint32_t fillers = 0;
    for (uint32_t sequence = released_; sequence != next_; ++sequence) {
        if (old.empty() || header_of(*old.front()).sequence != sequence) {
            header.sequence = sequence;
            if (fillers != 0) {  // empty batches take the other numbers of a long message
                --fillers;
                header.kind = Kind::kBatch;
                kept_.push(heap_fragment(header, {}));
                continue;
            }
            const Slot& slot = mirror_->slots[sequence & mirror_->mask];
            const uint32_t length = mirror_->length_at(slot);
            header.kind = Kind::kMessage;
            header.tag = slot.header.tag;
            kept_.push(heap_fragment(header, {slot.payload, length - sizeof(SlotHeader)}));
            fillers = span_of(length) - 1;
        } else if (Buffer* fragment = old.pop(); fragment->pool) {
            kept_.push(
                heap_fragment(header_of(*fragment), {payload_of(*fragment), fragment->size}));
            release(fragment);
        } else {
            kept_.push(fragment);
        }
    }
    first_unposted_ = nullptr;
    rewind();
}

void Sender::bind(Link& link) {
    move_to_heap();
    link_ = &link;
}

void Sender::unbind() {
    move_to_heap();
    drop_mirror();
    link_ = nullptr;
    close_fast_path();
    paused_ = false;
}

void Sender::drop_all(bool failed) {
    heard_ = acknowledged_ = next_;
    release_acknowledged();
    while (Backlog::Line* line = backlog_.next(true)) {
        Buffer* message = backlog_.pop(*line);
        if (message->local_completion)
            resources_.mailbox.post(*std::exchange(message->local_completion, nullptr), failed);
        release(message);
    }
}

void Sender::sift_backlog() {
    const uint32_t segmented = backlog_.segmented(false);
    Queue<Buffer> wanted;
    while (Backlog::Line* line = backlog_.next(true)) {
        Buffer* message = leave_backlog(*line);
        outlasts_goodbye(message->tag) ? wanted.push(message) : release(message);
    }
    while (Buffer* message = wanted.pop()) backlog_.push(message);
    if (segmented != 0) backlog_.next(true)->segmented = segmented;
}

void Sender::sift_numbered() {
    give_up_short_slots();
    release_acknowledged();
    for (Queue<Buffer> all = std::exchange(kept_, {}); Buffer* fragment = all.pop();)
        outlasts_goodbye(header_of(*fragment).tag) ? kept_.push(fragment) : release(fragment);
    renumber(acknowledged_);
    for (const Buffer* fragment = kept_.front(); fragment; fragment = fragment->next) {
        if (header_of(*fragment).tag != kCancelTag) return;
    }
    if (backlog_.foreground_is_all(kCancelTag) && !backlog_.has_background()) drop_all(false);
}

void Sender::renumber(uint32_t first) {
    released_ = acknowledged_ = heard_ = next_ = first;
    for (Buffer* fragment = kept_.front(); fragment; fragment = fragment->next)
        header_of(*fragment).sequence = next_++;
    rewind();
}

// If the start of the oldest has gone, the segments do not add up to their messages.
bool Sender::keeps_whole_messages(bool background) const {
    uint32_t total = 0;
    uint32_t filled = 0;
    for (const Buffer* fragment = kept_.front(); fragment; fragment = fragment->next) {
        const FragmentHeader& header = header_of(*fragment);
        if (header.kind != Kind::kSegment || is_background(header.tag) != background) continue;
        if (filled != 0 && header.whole_size() != total) return false;
        total = header.whole_size();
        filled = (filled + fragment->size) % total;
    }
    return filled == backlog_.segmented(background);
}

bool Sender::restart(uint32_t next) {
    give_up_short_slots();
    release_acknowledged();
    renumber(next);
    paused_ = false;
    allow_soliciting();
    return keeps_whole_messages(false) && keeps_whole_messages(true);
}

}  // namespace openib
