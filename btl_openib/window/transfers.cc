#include "btl_openib/window/transfers.h"

#include "btl_openib/api/transfer_in_extents.h"

namespace openib::window {
namespace {

// Up to this, the engine's copy is cheaper than a look in the registration cache.
constexpr size_t kLargestUnregistered = 2048;
constexpr size_t kMostPiecesInFlight = 2048;

}  // namespace

[[gnu::always_inline]] inline Piece& Transfers::prepare(Target& target, const Remote& remote) {
    Piece& piece = pool_.take();
    piece.run = on_end;
    piece.owner = this;
    piece.target = &target;
    piece.remote_address = remote.address;
    piece.key = remote.key;
    piece.lease = remote.lease;
    piece.region = piece.registered = nullptr;
    piece.request = nullptr;
    piece.ended = false;
    target.pieces.push(piece);
    ++target.started;
    ++in_flight_;
    targets_.activate(target);
    return piece;
}

void Transfers::start(Target& target, bool put, void* local, size_t size, const Remote& remote,
                      Request* request) {
    if (in_flight_ >= kMostPiecesInFlight) [[unlikely]]
        requester_.wait([this] { return in_flight_ < kMostPiecesInFlight; });
    Region* region = nullptr;
    if (size > kLargestUnregistered) {
        if (has_several_extents(size))
            return start_in_extents(target, put, local, size, remote, request);
        targets_.lock.unlock();
        region = engine_.register_memory(local, size, put ? 0 : kGetDestination, kAllDevices,
                                         Need::kOrCopy);
        targets_.lock.lock();
    }
    Piece& piece = prepare(target, remote);
    piece.op = put ? Transfer::Op::kPut : Transfer::Op::kGet;
    piece.size = size;
    if (put && size <= piece.copy.size()) {
        Cursor({reinterpret_cast<uintptr_t>(local), size}).gather(piece.copy.data(), size);
        piece.local = piece.copy.data();
    } else {
        piece.local = local;
        piece.region = piece.registered = region;
        piece.request = request;
        if (request) ++request->unfinished;
        target.last_borrowing = target.started;
    }
    engine_.start(*target.peer, piece);
}

// Its local bytes stay the program's until it ends.
Piece& Transfers::prepare_borrowing(Target& target, bool put, void* local, size_t size,
                                    const Remote& remote, Request* request) {
    Piece& piece = prepare(target, remote);
    piece.op = put ? Transfer::Op::kPut : Transfer::Op::kGet;
    piece.size = size;
    piece.local = local;
    piece.request = request;
    if (request) ++request->unfinished;
    target.last_borrowing = target.started;
    return piece;
}

void Transfers::start_in_extents(Target& target, bool put, void* local, size_t size,
                                 const Remote& remote, Request* request) {
    Piece& piece = prepare_borrowing(target, put, local, size, remote, request);
    targets_.lock.unlock();
    transfer_in_extents(engine_, piece, kAllDevices,
                        [&](Transfer& extent) { engine_.start(*target.peer, extent); });
    targets_.lock.lock();
}

void Transfers::start_on_gpu(Target& target, bool put, void* local, size_t size,
                             const Remote& remote, Request* request) {
    requester_.wait([this] { return in_flight_ < kMostPiecesInFlight; });
    Piece& piece = prepare_borrowing(target, put, local, size, remote, request);
    targets_.lock.unlock();
    piece.region = piece.registered = gpu_->register_memory(local, size, put ? 0 : kGetDestination,
                                                            engine_.adapters_for(*target.peer));
    gpu_->start(*target.peer, piece);
    targets_.lock.lock();
}

void Transfers::on_end(Completion& completion) {
    auto& piece = static_cast<Piece&>(completion);
    Transfers& self = *piece.owner;
    if (piece.registered) Pinner{self.engine_, self.gpu_}.deregister_memory(piece.registered);
    const std::lock_guard hold(self.targets_.lock);
    Target& target = *piece.target;
    if (piece.failed) [[unlikely]]
        target.status = Status::kLost;
    if (piece.lease != 0) [[unlikely]]
        self.requester_.notify(target, Notice::kEndLease, piece.lease);
    if (piece.request)
        self.targets_.finish(*piece.request, piece.failed ? Status::kLost : Status::kOk);
    piece.ended = true;
    while (target.pieces.first && target.pieces.first->ended) {
        self.pool_.give_back(target.pieces.pop());
        ++target.retired;
        --self.in_flight_;
    }
}

void Transfers::await_conflicting(Target& target, const Span& where, bool writes) {
    Piece* piece = target.noted > target.retired ? target.noted_piece->behind : target.pieces.first;
    target.noted = std::max(target.noted, target.retired);
    for (; piece; piece = piece->behind) {
        target.transferred.add({piece->remote_address - target.memory.address, 0, piece->size, 1},
                               piece->op != Transfer::Op::kGet, ++target.noted, target.retired);
        target.noted_piece = piece;
    }
    if (target.transferred.conflicts(where, writes, target.retired)) await(target, target.started);
}

uint64_t Transfers::atomic(Target& target, uint64_t address, Transfer::Op op, uint64_t operand,
                           uint64_t compare) {
    uint64_t found = compare;
    Piece& piece = prepare(target, {address, target.memory.key});
    piece.op = op;
    piece.local = &found;
    piece.size = sizeof found;
    piece.operand = operand;
    piece.compare = compare;
    engine_.start(*target.peer, piece);
    // The engine does not order transfers, and MPI orders atomics.
    await(target, target.started);
    return found;
}

uint64_t Transfers::update_word(Target& target, uint64_t address, Op op, Element element,
                                const uint64_t* operand) {
    using enum Transfer::Op;
    if (op == Op::kNoOp || op == Op::kSum)
        return atomic(target, address, kFetchAdd, op == Op::kSum ? *operand : 0, 0);
    if (op == Op::kCompareSwap)
        return atomic(target, address, kCompareSwap, operand[0], operand[1]);
    for (uint64_t guess = 0;;) {
        uint64_t next = guess;
        kernel_of(op, element)(reinterpret_cast<std::byte*>(&next),
                               reinterpret_cast<const std::byte*>(operand), sizeof next);
        const uint64_t found = atomic(target, address, kCompareSwap, next, guess);
        if (found == guess) return found;
        guess = found;
    }
}

}  // namespace openib::window
