#include "btl_openib/path/lane.h"

#include <fmt/format.h>

#include <algorithm>

namespace openib {
namespace {

// iWARP reports a bad key as a broken connection, so only its recurrence shows it up.
constexpr uint32_t kMostTries = 32;
// The completions of long puts show the watchdog that the link is alive.
constexpr size_t kSignalledPut = size_t{64} << 10;

}  // namespace

bool Lane::post(Piece& rest) {
    const Transfer& transfer = *rest.transfer;
    const bool put = transfer.op == Transfer::Op::kPut;
    const bool atomic = transfer.is_atomic();
    Piece piece = rest;
    piece.size = std::min<size_t>(rest.size, link_->remote().max_transfer);
    const std::byte* local =
        atomic ? nullptr : static_cast<const std::byte*>(transfer.local) + piece.offset;
    uint32_t key =
        transfer.region && !atomic ? (*transfer.region->local_keys)[link_->device()] : kNoKey;
    if (key == kNoKey && !(put && link_->fits_inline(piece.size))) {
        piece.size = std::min(piece.size, context_->pools.largest_payload());
        piece.bounce = context_->pools.take(piece.size);
        if (!piece.bounce) return false;
        if (put) copy_long(piece.bounce->data, local, piece.size);
        local = piece.bounce->data;
        key = (*piece.bounce->local_keys)[link_->device()];
    }
    if (!post_request(piece, {local, static_cast<uint32_t>(piece.size), key})) {
        if (piece.bounce) release(piece.bounce);
        return false;
    }
    piece.number = link_->last_request();
    in_flight_.push_back(piece);
    port_load() += piece.size;
    if (atomic) {
        ++context_->counters.atomics;
    } else {
        context_->counters.rail_bytes(link_->path().local_port) += piece.size;
    }
    rest.offset += piece.size;
    rest.size -= piece.size;
    return true;
}

bool Lane::post_request(const Piece& piece, Segment local) {
    const Transfer& transfer = *piece.transfer;
    const RemoteAddress remote{transfer.remote_address + piece.offset,
                               transfer.key.keys[link_->remote().device]};
    switch (transfer.op) {
        case Transfer::Op::kPut:
            if (transfer.is_on_gpu()) [[unlikely]]
                return link_->write_by_key(local, remote, piece.size >= kSignalledPut);
            return link_->write(local, remote, piece.size >= kSignalledPut);
        case Transfer::Op::kGet:
            // Its completion also finishes the puts ahead of it.
            if (in_flight() && in_flight_.back().transfer->op == Transfer::Op::kPut)
                return link_->read_in_order(local, remote);
            return link_->read(local, remote);
        case Transfer::Op::kFetchAdd:
            return link_->fetch_add(local, remote, transfer.operand);
        default:
            return link_->compare_swap(local, remote, transfer.compare, transfer.operand);
    }
}

void Lane::post_waiting() {
    while (!waiting_.empty() && link_->takes_data() && link_->has_room() &&
           post(waiting_.front())) {
        if (waiting_.front().size == 0) waiting_.pop_front();
    }
}

uint32_t Lane::collect(RailShares& shares) {
    uint32_t finished = 0;
    for (; !in_flight_.empty() && link_->is_placed(in_flight_.front().number); ++finished) {
        const Piece piece = in_flight_.front();
        const Transfer& transfer = *piece.transfer;
        in_flight_.pop_front();
        has_carried_ = true;
        port_load() -= piece.size;
        if (piece.bounce) {
            if (transfer.op != Transfer::Op::kPut) {
                copy_short(static_cast<std::byte*>(transfer.local) + piece.offset,
                           piece.bounce->data, piece.size);
            }
            release(piece.bounce);
        }
        shares.note_placed(&transfer, *link_, piece.size);
        piece.account(false, context_->mailbox);
    }
    return finished;
}

std::optional<std::string> Lane::beyond_recovery() const {
    for (const Piece& piece : in_flight_) {
        if (piece.transfer->is_atomic()) {
            return "An atomic was in flight, and the adapter cannot tell whether it took effect. "
                   "Software atomics survive this: --mca btl_openib_atomics software";
        }
        if (piece.tries >= kMostTries && !has_carried_)
            return fmt::format("The connection broke {} times during {}", kMostTries,
                               describe(piece.number));
    }
    return std::nullopt;
}

std::deque<Piece> Lane::withdraw() {
    std::deque<Piece> pieces;
    context_->counters.reissued_transfers += in_flight_.size();
    for (const Piece& piece : std::exchange(in_flight_, {})) {
        port_load() -= piece.size;
        if (piece.bounce) release(piece.bounce);
        if (piece.transfer->is_atomic()) {
            piece.account(true, context_->mailbox);
        } else {
            pieces.push_back(
                {piece.transfer, piece.offset, piece.size, has_carried_ ? 0 : piece.tries + 1});
        }
    }
    std::ranges::copy(std::exchange(waiting_, {}), std::back_inserter(pieces));
    return pieces;
}

std::string Lane::describe(uint32_t number) const {
    // The error of an unsignalled put can surface in the read behind it.
    auto piece = std::ranges::find(in_flight_, number, &Piece::number);
    if (piece == in_flight_.end()) piece = in_flight_.begin();
    if (piece == in_flight_.end()) return {};
    const Transfer& transfer = *piece->transfer;
    const char* kind = transfer.is_atomic()                ? "an atomic"
                       : transfer.op == Transfer::Op::kPut ? "a put"
                                                           : "a get";
    return fmt::format("{} of {} bytes at the peer's address {:#x}", kind, piece->size,
                       transfer.remote_address + piece->offset);
}

}  // namespace openib
