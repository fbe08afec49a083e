#include "btl_openib/window/transfers.h"

#include "btl_openib/api/transfer_in_extents.h"

namespace openib::window {
namespace {

// Up to this, the engine's copy is cheaper than a look in the registration cache.
constexpr size_t kLargestUnregistered = 2048;
constexpr size_t kMostInFlight = 2048;

}  // namespace

[[gnu::always_inline]] inline OpenTransfer& Transfers::prepare(Target& target, Transfer::Op op,
                                                               void* local, size_t size,
                                                               const Remote& remote) {
    OpenTransfer& transfer = pool_.append_to(target.transfers);
    transfer.run = on_end;
    transfer.owner = this;
    transfer.target = &target;
    transfer.op = op;
    transfer.local = local;
    transfer.size = size;
    transfer.remote_address = remote.address;
    transfer.key = remote.key;
    transfer.lease = remote.lease;
    transfer.region = transfer.registered = nullptr;
    transfer.request = nullptr;
    transfer.ended = false;
    target.transferred.add({remote.address - target.memory.address, 0, size, 1},
                           op != Transfer::Op::kGet, ++target.started, target.retired);
    ++in_flight_;
    targets_.activate(target);
    return transfer;
}

void Transfers::start(Target& target, Transfer::Op op, void* local, bool on_gpu, size_t size,
                      const Remote& remote, Request* request) {
    const bool put = op == Transfer::Op::kPut;
    Peer& peer = *target.peer;
    // A put's request ends with the copy of its bytes, but a get's needs a completion.
    if (size <= ShortTransfers::kLargest && !on_gpu && remote.lease == 0 && (put || !request)) {
        // A link that is full of earlier ones has room as soon as its completions are read.
        do {
            if (start_short(target, op, local, size, remote.address - target.memory.address))
                return;
        } while (!target.shorts.idle() &&
                 engine_.finish_short(peer, target.shorts, target.shorts.finished() + 1));
    }
    requester_.wait([this] { return in_flight_ < kMostInFlight; });
    OpenTransfer& transfer = prepare(target, op, local, size, remote);
    if (put && !on_gpu && size <= transfer.copy.size()) {
        transfer.local = std::memcpy(transfer.copy.data(), local, size);
    } else {
        transfer.request = request;
        if (request) ++request->unfinished;
        target.last_borrowing = target.started;
    }
    if (size <= kLargestUnregistered && !on_gpu) return engine_.start(peer, transfer);

    const Rights rights = put ? 0 : kGetDestination;
    targets_.lock.unlock();
    if (on_gpu) {
        transfer.region = transfer.registered =
            gpu_->register_memory(local, size, rights, engine_.adapters_for(peer));
        gpu_->start(peer, transfer);
    } else if (has_several_extents(size)) {
        transfer_in_extents(engine_, transfer, kAllDevices,
                            [&](Transfer& extent) { engine_.start(peer, extent); });
    } else {
        transfer.region = transfer.registered =
            engine_.register_memory(local, size, rights, kAllDevices, Need::kOrCopy);
        engine_.start(peer, transfer);
    }
    targets_.lock.lock();
}

void Transfers::on_end(Completion& completion) {
    auto& transfer = static_cast<OpenTransfer&>(completion);
    Transfers& self = *transfer.owner;
    if (transfer.registered) Pinner{self.engine_, self.gpu_}.deregister_memory(transfer.registered);
    const std::lock_guard hold(self.targets_.lock);
    Target& target = *transfer.target;
    if (transfer.failed) [[unlikely]]
        target.status = Status::kLost;
    if (transfer.lease != 0) [[unlikely]]
        self.requester_.notify(target, Notice::kEndLease, transfer.lease);
    if (transfer.request)
        self.targets_.finish(*transfer.request, transfer.failed ? Status::kLost : Status::kOk);
    transfer.ended = true;
    while (!target.transfers.empty() && target.transfers.front().ended) {
        self.pool_.recycle_first_of(target.transfers);
        ++target.retired;
        --self.in_flight_;
    }
}

void Transfers::await(Target& target) {
    const uint64_t mark = target.started;
    await_short(target, target.shorts.started());
    requester_.wait([&] { return target.retired >= mark; });
}

// A copy, since the list can change while the lock is dropped.
void Transfers::await_all() {
    for (Target* target : std::vector(targets_.active)) await(*target);
}

bool Transfers::search_for_conflict(Target& target, const Span& where, bool writes) {
    return (target.retired != target.started &&
            target.transferred.conflicts(where, writes, target.retired)) ||
           target.touched_by_shorts.conflicts(where, writes, target.shorts.finished());
}

uint64_t Transfers::atomic(Target& target, uint64_t address, Transfer::Op op, uint64_t operand,
                           uint64_t compare) {
    uint64_t found = compare;
    OpenTransfer& transfer =
        prepare(target, op, &found, sizeof found, {address, target.memory.key});
    transfer.operand = operand;
    transfer.compare = compare;
    engine_.start(*target.peer, transfer);
    // The engine does not order transfers, and MPI orders atomics.
    await(target);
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
