// The pieces on each link: posting them, collecting them, and taking them back.
#include <fmt/format.h>

#include "btl_openib/rma/transfer_queue.h"

namespace openib {
namespace {

// iWARP reports a bad key as a broken connection, so only its recurrence shows it up.
constexpr uint32_t kMostTries = 32;
// The completions of long puts show the watchdog that the link is alive.
constexpr size_t kSignalledPut = size_t{64} << 10;

void aim(ibv_send_wr& request, const Transfer& transfer, size_t offset, uint32_t key) {
    if (transfer.is_atomic()) {
        const bool add = transfer.op == Transfer::Op::kFetchAdd;
        request.opcode = add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
        request.wr.atomic = {transfer.remote_address, add ? transfer.operand : transfer.compare,
                             add ? 0 : transfer.operand, key};
    } else {
        request.opcode = transfer.op == Transfer::Op::kPut ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
        request.wr.rdma = {transfer.remote_address + offset, key};
    }
}

}  // namespace

TransferQueue::Lane& TransferQueue::lane_of(Link& link) {
    const auto found = std::ranges::find(lanes_, &link, &Lane::link);
    return found != lanes_.end() ? *found : lanes_.emplace_back(Lane{&link, {}, {}});
}

void TransferQueue::assign(Link& link, const Piece& piece) {
    lane_of(link).waiting.push_back(piece);
    ++pieces_waiting_;
}

bool TransferQueue::post(Lane& lane, Piece& rest) {
    Link& link = *lane.link;
    const Transfer& transfer = *rest.transfer;
    const bool put = transfer.op == Transfer::Op::kPut;
    Piece piece = rest;
    piece.size = std::min<size_t>(rest.size, link.max_transfer);
    const std::byte* local = transfer.is_atomic()
                                 ? nullptr
                                 : static_cast<const std::byte*>(transfer.local) + piece.offset;

    ibv_sge segment;
    ibv_send_wr request = make_request(IBV_WR_RDMA_READ, segment);
    uint32_t local_key = 0;
    if (put && piece.size <= link.max_inline) {
        request.send_flags = IBV_SEND_INLINE;
    } else if (transfer.region && !transfer.is_atomic()) {
        local_key = (*transfer.region->local_keys)[link.device_index];
    } else {
        piece.size = std::min(piece.size, resources_.pools.largest_payload());
        piece.bounce = resources_.pools.take(piece.size);
        if (!piece.bounce) return false;
        if (put) copy_long(piece.bounce->data, local, piece.size);
        local = piece.bounce->data;
        local_key = (*piece.bounce->local_keys)[link.device_index];
    }
    segment = {reinterpret_cast<uintptr_t>(local), static_cast<uint32_t>(piece.size), local_key};
    aim(request, transfer, piece.offset, transfer.key.keys[link.remote_device]);
    if (!link.post(request, piece.size >= kSignalledPut)) {
        if (piece.bounce) release(piece.bounce);
        return false;
    }
    piece.number = link.posted;
    lane.in_flight.push_back(piece);
    (transfer.is_atomic() ? resources_.counters.atomics
                          : resources_.counters.rail_bytes(link.path.local_port)) +=
        transfer.is_atomic() ? 1 : piece.size;
    rest.offset += piece.size;
    rest.size -= piece.size;
    ++pieces_in_flight_;
    return true;
}

void TransferQueue::collect(Lane& lane) {
    while (!lane.in_flight.empty() &&
           reached(lane.link->confirmed, lane.in_flight.front().number)) {
        const Piece piece = lane.in_flight.front();
        lane.in_flight.pop_front();
        lane.has_carried = true;
        --pieces_in_flight_;
        if (piece.bounce) {
            const Transfer& transfer = *piece.transfer;
            if (transfer.op != Transfer::Op::kPut && transfer.local) {
                copy_short(static_cast<std::byte*>(transfer.local) + piece.offset,
                           piece.bounce->data, piece.size);
            }
            release(piece.bounce);
        }
        account(piece, false);
    }
}

void TransferQueue::account(const Piece& piece, bool failed) {
    ++pieces_finished_;
    Transfer& transfer = *piece.transfer;
    transfer.failed = transfer.failed || failed;
    transfer.unfinished -= piece.size;
    if (transfer.unfinished == 0) finish(transfer, transfer.failed, resources_.mailbox);
}

std::optional<std::string> TransferQueue::beyond_recovery(const Link& link) {
    const auto lane = std::ranges::find(lanes_, &link, &Lane::link);
    if (lane == lanes_.end()) return std::nullopt;
    collect(*lane);
    for (const Piece& piece : lane->in_flight) {
        if (piece.transfer->is_atomic()) {
            return "An atomic was in flight, and the adapter cannot tell whether it took effect. "
                   "Software atomics survive this: --mca btl_openib_atomics software";
        }
        if (piece.tries >= kMostTries && !lane->has_carried)
            return fmt::format("The connection broke {} times during {}", kMostTries,
                               describe(link, piece.number));
    }
    return std::nullopt;
}

void TransferQueue::withdraw(const Link& link) {
    const auto found = std::ranges::find(lanes_, &link, &Lane::link);
    if (found == lanes_.end()) return;
    Lane& lane = *found;
    collect(lane);
    pieces_in_flight_ -= lane.in_flight.size();
    pieces_waiting_ -= lane.waiting.size();
    resources_.counters.reissued_transfers += lane.in_flight.size();
    for (const Piece& piece : lane.in_flight) {
        if (piece.bounce) release(piece.bounce);
        if (piece.transfer->is_atomic()) {
            account(piece, true);
        } else {
            orphans_.push_back(
                {piece.transfer, piece.offset, piece.size, lane.has_carried ? 0 : piece.tries + 1});
        }
    }
    for (const Piece& piece : lane.waiting)
        piece.transfer->is_atomic() ? atomics_.push(piece.transfer) : orphans_.push_back(piece);
    lanes_.erase(found);
}

std::string TransferQueue::describe(const Link& link, uint32_t number) const {
    const auto lane = std::ranges::find(lanes_, &link, &Lane::link);
    if (lane == lanes_.end()) return {};
    // The error of an unsignalled put can surface in the read behind it.
    auto piece = std::ranges::find(lane->in_flight, number, &Piece::number);
    if (piece == lane->in_flight.end()) piece = lane->in_flight.begin();
    if (piece == lane->in_flight.end()) return {};
    const Transfer& transfer = *piece->transfer;
    const char* kind = transfer.is_atomic()                ? "an atomic"
                       : transfer.op == Transfer::Op::kPut ? "a put"
                                                           : "a get";
    return fmt::format("{} of {} bytes at the peer's address {:#x}", kind, piece->size,
                       transfer.remote_address + piece->offset);
}

}  // namespace openib
