#include "btl_openib/path/transfer_queue.h"

#include <atomic>
#include <climits>
#include <cstring>

namespace openib {
namespace {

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
bool adapter_may_be_in_use(const Adapter* atomic_adapter) {
    return atomic_adapter && std::ranges::any_of(atomic_adapter->links(), &Link::exposed);
}

bool has_both_keys(const Transfer& transfer, const Link& link) {
    return transfer.key.keys[link.remote().device] != kNoKey &&
           (!transfer.region || (*transfer.region->local_keys)[link.device()] != kNoKey);
}

// At how many of the link's ends the adapter is far from the GPU that holds the bytes.
int far_ends(const Transfer& transfer, const Link& link) {
    const DeviceSet far_here = transfer.region ? transfer.region->remote.far_devices : 0;
    return (far_here >> link.device() & 1) + (transfer.key.far_devices >> link.remote().device & 1);
}

}  // namespace

bool TransferQueue::start(Transfer& transfer) {
    const bool atomic = transfer.is_atomic();
    if (atomic) {
        transfer.size = sizeof(uint64_t);
    } else {
        count(transfer.op, transfer.size);
    }
    Piece rest = Piece::all_of(transfer);
    if (!atomic && (is_self_ || transfer.size == 0)) {
        if (transfer.size != 0) copy_within_process(transfer);
        finish(transfer, false, resources_.mailbox);
        return true;
    }
    Link* link = nullptr;
    if (!is_self_ && !blocked_ && !is_striped(transfer.size))
        link = atomic ? link_to_atomic_adapter() : link_for(transfer);
    if (!link || !link->has_room()) {
        (atomic ? atomics_ : unplanned_).push(&transfer);
        blocked_ = true;
        return false;
    }
    Lane& lane = lane_of(*link);
    if (!lane.post(rest) || rest.size != 0) {
        lane.assign(rest);
        blocked_ = true;
        return false;
    }
    lane.confirm();
    return true;
}

void TransferQueue::pump() {
    for (Lane& lane : lanes_) pieces_finished_ += lane.collect(shares_);
    if (blocked_) {
        std::erase_if(withdrawn_, [this](const Piece& piece) { return place(piece); });
        while (!unplanned_.empty() && place(Piece::all_of(*unplanned_.front()))) unplanned_.pop();
        plan_atomics();
        for (Lane& lane : lanes_) lane.post_waiting();
        blocked_ = !withdrawn_.empty() || !unplanned_.empty() || !atomics_.empty() ||
                   std::ranges::any_of(lanes_, &Lane::blocked);
    }
    for (Lane& lane : lanes_) lane.confirm();
}

Lane& TransferQueue::lane_of(Link& link) {
    const auto found = std::ranges::find(lanes_, &link, &Lane::link);
    return found != lanes_.end() ? *found : lanes_.emplace_back(resources_, link);
}

Lane* TransferQueue::fastest_lane() {
    Link* link = fastest_link(links_);
    return link ? &lane_of(*link) : nullptr;
}

Link* TransferQueue::link_for(const Transfer& transfer) const {
    return fastest_link(links_, [&](const Link& link) {
        return transfer.can_go_between(link.device(), link.remote().device);
    });
}

Link* TransferQueue::link_to_atomic_adapter() const {
    if (!contact_.has_card()) return nullptr;
    return fastest_link(links_, [this](const Link& link) {
        return link.remote().device == contact_.host_card().atomic_device &&
               link.adapter().device.limits.atomics;
    });
}

const Transfer* TransferQueue::stranded() const {
    const Transfer* next = withdrawn_.empty() ? unplanned_.front() : withdrawn_.front().transfer;
    return next && !link_for(*next) && fastest_link(links_) ? next : nullptr;
}

void TransferQueue::divert_stranded() {
    while (stranded()) {
        if (withdrawn_.empty()) {
            diverted_.push_back(Piece::all_of(*unplanned_.pop()));
        } else {
            diverted_.push_back(withdrawn_.front());
            withdrawn_.erase(withdrawn_.begin());
        }
    }
    pump();
}

std::optional<Piece> TransferQueue::ask_for_diverted(size_t largest, size_t most) {
    if (diverted_.empty() || asked_.size() >= most) return std::nullopt;
    const Piece piece = diverted_.front().cut(largest);
    if (diverted_.front().size == 0) diverted_.pop_front();
    return asked_.emplace_back(piece);
}

void TransferQueue::finish_oldest_asked() {
    asked_.front().account(false, resources_.mailbox);
    asked_.pop_front();
    ++pieces_finished_;
}

std::vector<Link*> TransferQueue::rails_for(const Transfer& transfer) {
    std::vector<Link*> rails = rails_of(links_);
    lacks_rails = lacks_rails || rails.size() < resources_.rails.most;
    rails.resize(std::min(rails.size(), resources_.rails.most));
    std::erase_if(rails, [&](const Link* rail) { return !has_both_keys(transfer, *rail); });
    for (Link* rail : rails)
        if (resources_.rails.only_port == rail->path().local_port) return {rail};
    int fewest = INT_MAX;
    for (const Link* rail : rails) fewest = std::min(fewest, far_ends(transfer, *rail));
    std::erase_if(rails, [&](const Link* rail) { return far_ends(transfer, *rail) > fewest; });
    return rails;
}

bool TransferQueue::place(const Piece& piece) {
    const Transfer& transfer = *piece.transfer;
    Link* link = link_for(transfer);
    if (!link) return false;
    const auto rails = is_striped(piece.size) ? rails_for(transfer) : std::vector<Link*>();
    if (rails.size() < 2) {
        rails.empty() ? lane_of(*link).assign(piece) : spread(piece, *rails.front());
        return true;
    }
    const auto sizes =
        shares_.divide(rails, piece.size, piece.size == transfer.size ? &transfer : nullptr);
    Piece rest = piece;
    for (size_t rail = 0; rail < rails.size(); ++rail) spread(rest.cut(sizes[rail]), *rails[rail]);
    return true;
}

// A rail's queue pairs take equal parts of its share.
void TransferQueue::spread(Piece share, Link& rail) {
    const std::vector<Link*> links = queue_pairs_of(links_, rail);
    lacks_rails = lacks_rails || links.size() < rail.remote().queue_pairs;
    const size_t each = share.size / links.size() & ~(kStripeAlignment - 1);
    for (Link* link : links) {
        const Piece piece = share.cut(link == links.back() ? share.size : each);
        if (piece.size != 0) lane_of(*link).assign(piece);
    }
}

void TransferQueue::plan_atomics() {
    while (Transfer* transfer = atomics_.front()) {
        if (is_self_ && !adapter_may_be_in_use(resources_.rails.atomic_adapter)) {
            ++pieces_finished_;
            finish_atomic(*atomics_.pop(), apply_on_processor(*transfer), resources_.mailbox);
        } else if (Link* link = link_to_atomic_adapter()) {
            lane_of(*link).assign(Piece::all_of(*atomics_.pop()));
        } else if (!is_self_ && !software.asking() && fastest_link(links_)) {
            ++pieces_finished_;
            software.ask(*atomics_.pop());
        } else {
            return;
        }
    }
}

bool TransferQueue::in_flight_on(const Link& link) const {
    const auto lane = std::ranges::find(lanes_, &link, &Lane::link);
    return lane != lanes_.end() && lane->in_flight();
}

std::optional<std::string> TransferQueue::beyond_recovery(const Link& link) {
    const auto lane = std::ranges::find(lanes_, &link, &Lane::link);
    if (lane == lanes_.end()) return std::nullopt;
    pieces_finished_ += lane->collect(shares_);
    return lane->beyond_recovery();
}

void TransferQueue::withdraw(const Link& link) {
    const auto lane = std::ranges::find(lanes_, &link, &Lane::link);
    if (lane == lanes_.end()) return;
    pieces_finished_ += lane->collect(shares_);
    shares_.forget_sample();
    for (const Piece& piece : lane->withdraw()) {
        piece.transfer->is_atomic() ? atomics_.push(piece.transfer) : withdrawn_.push_back(piece);
        blocked_ = true;
    }
    lanes_.erase(lane);
    lanes_.shrink_to_fit();
}

std::string TransferQueue::describe(const Link& link, uint32_t number) const {
    const auto lane = std::ranges::find(lanes_, &link, &Lane::link);
    return lane == lanes_.end() ? "" : lane->describe(number);
}

void TransferQueue::close() {
    diverted_.splice(diverted_.end(), asked_);
    for (const Piece& piece : std::exchange(diverted_, {})) piece.account(true, resources_.mailbox);
    for (const Piece& piece : std::exchange(withdrawn_, {}))
        piece.account(true, resources_.mailbox);
    while (Transfer* transfer = unplanned_.pop()) finish(*transfer, true, resources_.mailbox);
    while (Transfer* transfer = atomics_.pop()) finish(*transfer, true, resources_.mailbox);
    software.abandon();
    blocked_ = false;
}

}  // namespace openib
