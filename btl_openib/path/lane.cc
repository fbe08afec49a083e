#include "btl_openib/path/lane.h"

#include <fmt/format.h>

#include <algorithm>

namespace openib {
namespace {

// iWARP reports a bad key as a broken connection, so only its recurrence shows it up.
constexpr uint32_t kMostTries = 32;

}  // namespace

// A short put or get whose link has failed goes on as a transfer like any other.
struct Lane::Reissued : Transfer {
    static void on_end(Completion& completion) {
        const std::unique_ptr<Reissued> self(&static_cast<Reissued&>(completion));
        ShortTransfers& shorts = *self->shorts;
        if (self->failed) shorts.failed_ = true;
        if (--shorts.reissued_ == 0) shorts.finished_ = shorts.started_;
    }

    ShortTransfers* shorts = nullptr;
    decltype(Request::bytes) bytes;
};

Piece Lane::as_transfer(const Request& request) {
    auto& transfer = *new Reissued;
    transfer.run = Reissued::on_end;
    transfer.internal = true;
    transfer.shorts = request.shorts;
    transfer.bytes = request.bytes;
    transfer.op = request.op;
    transfer.local = request.op == Transfer::Op::kPut ? transfer.bytes.data() : request.local;
    transfer.size = request.piece.size;
    transfer.remote_address = request.remote_address;
    transfer.key = request.shorts->key_;
    request.shorts->link_ = nullptr;
    ++request.shorts->reissued_;
    return Piece::all_of(transfer);
}

bool Lane::post(Piece& rest) {
    const Transfer& transfer = *rest.transfer;
    const bool atomic = transfer.is_atomic();
    // An atomic may overtake the puts that its completion would finish.
    if (atomic && ends_with_unproven_put() && !(link_->confirm() && link_->has_room()))
        return false;
    const uint32_t key =
        transfer.region && !atomic ? (*transfer.region->local_keys)[link_->device()] : kNoKey;
    size_t most = link_->remote().max_transfer;
    if (key == kNoKey) most = std::min(most, resources_->pools.largest_payload());
    Piece left = rest;
    const Piece piece = left.cut(most);
    const RemoteAddress remote{transfer.remote_address + piece.offset,
                               transfer.key.keys[link_->remote().device]};
    if (!post_and_log(transfer.op, piece, piece.local(), key, remote)) return false;
    port_load() += piece.size;
    resources_->counters.atomics += atomic;
    rest = left;
    return true;
}

void Lane::post_waiting() {
    while (blocked() && link_->takes_more_data() && post(waiting_[0])) {
        if (waiting_[0].size == 0) waiting_.pop();
    }
}

uint32_t Lane::collect(RailShares& shares) {
    uint32_t finished = 0;
    for (; in_flight() && link_->is_placed(log_[0].number); ++finished) {
        const Request& request = log_.pop();
        has_carried_ = true;
        if (Buffer* bounce = request.bounce) {
            if (request.op != Transfer::Op::kPut)
                copy_short(request.local, bounce->data, request.piece.size);
            release(bounce);
        }
        if (!request.piece.transfer) {
            ShortTransfers& shorts = *request.shorts;
            shorts.finished_.store(shorts.finished() + 1, std::memory_order_release);
            continue;
        }
        const Piece piece = request.piece;
        port_load() -= piece.size;
        shares.note_placed(piece.transfer, *link_, piece.size);
        piece.account(false, resources_->mailbox);
    }
    return finished;
}

std::optional<std::string> Lane::beyond_recovery() const {
    for (uint32_t index = 0; index < log_.size(); ++index) {
        const Request& request = log_[index];
        if (request.op > Transfer::Op::kGet) {
            return "An atomic was in flight, and the adapter cannot tell whether it took effect. "
                   "Software atomics survive this: --mca btl_openib_atomics software";
        }
        if (request.piece.tries >= kMostTries && !has_carried_)
            return fmt::format("The connection broke {} times during {}", kMostTries,
                               describe(request.number));
    }
    return std::nullopt;
}

std::vector<Piece> Lane::withdraw() {
    std::vector<Piece> pieces;
    resources_->counters.reissued_transfers += log_.size();
    while (in_flight()) {
        const Request request = log_.pop();
        if (request.bounce) release(request.bounce);
        if (request.piece.transfer) port_load() -= request.piece.size;
        Piece piece = request.piece.transfer ? request.piece : as_transfer(request);
        piece.tries = has_carried_ ? 0 : piece.tries + 1;
        piece.transfer->is_atomic() ? piece.account(true, resources_->mailbox)
                                    : pieces.push_back(piece);
    }
    while (blocked()) pieces.push_back(waiting_.pop());
    return pieces;
}

std::string Lane::describe(uint32_t number) const {
    if (!in_flight()) return {};
    // The error of an unsignalled put can surface in the read behind it, which is not in the log.
    uint32_t index = log_.size() - 1;
    while (index != 0 && log_[index].number != number) --index;
    const Request& request = log_[index];
    const char* kind = request.op == Transfer::Op::kPut   ? "a put"
                       : request.op == Transfer::Op::kGet ? "a get"
                                                          : "an atomic";
    return fmt::format("{} of {} bytes at the peer's address {:#x}", kind, request.piece.size,
                       request.remote_address);
}

}  // namespace openib
