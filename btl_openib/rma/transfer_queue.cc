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

void TransferQueue::start(Transfer& transfer) {
    transfer.failed = false;
    if (transfer.is_atomic()) {
        transfer.unfinished = transfer.size = sizeof(uint64_t);
        atomics_.push(&transfer);
        return;
    }
    count(transfer, resources_.counters);
    transfer.unfinished = transfer.size;
    if (transfer.size != 0 && !is_self_) {
        unplanned_.push(&transfer);
        return;
    }
    if (transfer.size != 0) copy_within_process(transfer);
    finish(transfer, false, resources_.mailbox);
}

void TransferQueue::pump() {
    if (!unplanned_.empty() || !orphans_.empty()) plan_transfers();
    if (!atomics_.empty()) plan_atomics();
    for (Lane& lane : lanes_) {
        collect(lane);
        Link& link = *lane.link;
        while (!lane.waiting.empty() && link.has_room() && post_front(lane)) continue;
        // One read behind the puts proves them all. Those posted meanwhile share the next.
        const bool unconfirmable =
            !lane.in_flight.empty() && !reached(link.confirmable, lane.in_flight.back().number);
        if (unconfirmable && link.ready() && link.confirmed == link.confirmable &&
            link.free_slots() > 1)
            link.post_confirming_read();
    }
}

bool TransferQueue::blocked() const {
    const auto waits = [](const Lane& lane) { return !lane.waiting.empty(); };
    return !unplanned_.empty() || !atomics_.empty() || !orphans_.empty() ||
           std::ranges::any_of(lanes_, waits);
}

void TransferQueue::plan_transfers() {
    Link* link = connection_.first_ready_link();
    const auto is_large = [&](size_t size) {
        return resources_.most_rails > 1 && size >= resources_.config.stripe_threshold;
    };
    const auto place = [&](const Piece& piece) {
        is_large(piece.size) ? stripe(piece) : assign(*link, piece);
    };
    if (link) std::ranges::for_each(std::exchange(orphans_, {}), place);
    while (Transfer* transfer = unplanned_.front()) {
        if (is_large(transfer->size) && !std::exchange(wants_rails_, true))
            resources_.agenda.add_urgent(connection_);
        if (!link || (is_large(transfer->size) && !rails_settled_)) return;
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
