// Deciding where transfers go. Posting and collecting them is in transfer_lanes.cc.
#include "btl_openib/rma/transfer_queue.h"

#include <numeric>

namespace openib {
namespace {

constexpr size_t kStripeAlignment = 4096;

void count(const Transfer& transfer, Counters& counters) {
    const bool put = transfer.op == Transfer::Op::kPut;
    ++(put ? counters.put_messages : counters.get_messages);
    (put ? counters.put_bytes : counters.get_bytes) += transfer.size;
}

void copy_within_process(const Transfer& transfer) {
    auto* remote = reinterpret_cast<void*>(transfer.remote_address);
    const bool put = transfer.op == Transfer::Op::kPut;
    std::memmove(put ? remote : transfer.local, put ? transfer.local : remote, transfer.size);
}

uint64_t apply_on_processor(const Transfer& transfer) {
    const std::atomic_ref word(*reinterpret_cast<uint64_t*>(transfer.remote_address));
    if (transfer.op == Transfer::Op::kFetchAdd) return word.fetch_add(transfer.operand);
    uint64_t found = transfer.compare;
    word.compare_exchange_strong(found, transfer.operand);
    return found;
}

// An adapter's atomics are not atomic against the processor's.
bool adapter_may_be_in_use(const DeviceQueues* atomic_adapter) {
    return atomic_adapter && std::ranges::any_of(atomic_adapter->links, [](const auto& entry) {
               return entry.second->exposed;
           });
}

uint64_t speed_of(const Link& link) {
    return std::min(link.port.card.megabits, link.remote_megabits);
}

}  // namespace

bool TransferQueue::start(Transfer& transfer) {
    const bool atomic = transfer.is_atomic();
    if (atomic) {
        transfer.size = sizeof(uint64_t);
    } else {
        count(transfer, resources_.counters);
    }
    transfer.failed = false;
    transfer.unfinished = transfer.size;
    if (!atomic && (is_self_ || transfer.size == 0)) {
        if (transfer.size != 0) copy_within_process(transfer);
        finish(transfer, false, resources_.mailbox);
        return false;
    }
    Link* link = nullptr;
    if (!is_self_ && !blocked() && !is_striped(transfer.size))
        link = atomic ? link_to_atomic_adapter() : connection_.first_ready_link();
    if (!link || link->hello_due || !link->has_room()) {
        (atomic ? atomics_ : unplanned_).push(&transfer);
        return false;
    }
    Lane& lane = lane_of(*link);
    Piece rest{&transfer, 0, transfer.size};
    if (!post(lane, rest) || rest.size != 0) {
        assign(*link, rest);
        return false;
    }
    confirm(lane);
    return true;
}

void TransferQueue::pump() {
    if (!unplanned_.empty() || !orphans_.empty()) plan_transfers();
    if (!atomics_.empty()) plan_atomics();
    for (Lane& lane : lanes_) {
        collect(lane);
        while (!lane.waiting.empty() && lane.link->has_room() && post(lane, lane.waiting.front())) {
            if (lane.waiting.front().size != 0) continue;
            lane.waiting.pop_front();
            --pieces_waiting_;
        }
        confirm(lane);
    }
}

// One read behind the puts proves them all. Those posted meanwhile share the next.
void TransferQueue::confirm(const Lane& lane) {
    Link& link = *lane.link;
    if (link.confirmed == link.confirmable && !lane.in_flight.empty() &&
        !reached(link.confirmable, lane.in_flight.back().number) && link.ready() &&
        link.free_slots() > 1)
        link.post_confirming_read();
}

void TransferQueue::plan_transfers() {
    Link* link = connection_.first_ready_link();
    const auto place = [&](const Piece& piece) {
        is_striped(piece.size) ? stripe(piece) : assign(*link, piece);
    };
    if (link) std::ranges::for_each(std::exchange(orphans_, {}), place);
    while (Transfer* transfer = unplanned_.front()) {
        if (is_striped(transfer->size) && !std::exchange(wants_rails_, true))
            resources_.agenda.add_urgent(connection_);
        if (!link || (is_striped(transfer->size) && !rails_settled_)) return;
        place({unplanned_.pop(), 0, transfer->size});
    }
}

void TransferQueue::stripe(const Piece& whole) {
    const std::vector<Link*> rails = connection_.rails();
    const auto add_speed = [](uint64_t sum, const Link* link) { return sum + speed_of(*link); };
    uint64_t speed_left = std::accumulate(rails.begin(), rails.end(), uint64_t{0}, add_speed);
    Piece rest = whole;
    for (Link* rail : rails) {
        Piece share = rest;
        if (rail != rails.back()) {
            const double fraction =
                static_cast<double>(speed_of(*rail)) / static_cast<double>(speed_left);
            share.size = static_cast<size_t>(static_cast<double>(rest.size) * fraction) &
                         ~(kStripeAlignment - 1);
        }
        if (share.size != 0) assign(*rail, share);
        rest.offset += share.size;
        rest.size -= share.size;
        speed_left -= speed_of(*rail);
    }
}

void TransferQueue::plan_atomics() {
    while (Transfer* transfer = atomics_.front()) {
        if (is_self_ && !adapter_may_be_in_use(resources_.atomic_adapter)) {
            ++pieces_finished_;
            finish_atomic(*atomics_.pop(), apply_on_processor(*transfer), resources_.mailbox);
        } else if (Link* link = link_to_atomic_adapter()) {
            assign(*link, {atomics_.pop(), 0, transfer->size});
        } else if (!is_self_ && !software_.asking() && connection_.first_ready_link()) {
            ++pieces_finished_;
            software_.ask(*atomics_.pop());
        } else {
            return;
        }
    }
}

Link* TransferQueue::link_to_atomic_adapter() const {
    if (resources_.config.atomics == AtomicsMode::kSoftware || !connection_.card) return nullptr;
    for (const auto& link : connection_.links) {
        if (link->ready() && link->remote_device == connection_.card->atomic_device &&
            link->queues.device.limits.atomics)
            return link.get();
    }
    return nullptr;
}

void TransferQueue::close() {
    for (const Piece& piece : std::exchange(orphans_, {})) account(piece, true);
    while (Transfer* transfer = unplanned_.pop()) finish(*transfer, true, resources_.mailbox);
    while (Transfer* transfer = atomics_.pop()) finish(*transfer, true, resources_.mailbox);
    software_.abandon();
}

}  // namespace openib
