#include "btl_openib/window/window.h"

#include "btl_openib/window/direct.h"

namespace openib::window {
namespace {

// Shorter blocks of a derived type are packed into messages.
constexpr uint64_t kShortestRdmaBlock = 4096;
// A dynamic window's transfer waits a round trip for its lease.
constexpr uint64_t kShortestLeasedBlock = uint64_t{32} << 10;

Exposure expose(const Setup& setup, RankState& state) {
    return setup.dynamic ? Exposure(state) : Exposure(setup.base, setup.size, state);
}

const Span& local_side(const Operation& operation) {
    return operation.fetches ? operation.result : operation.origin;
}

Rights right_needed(const Operation& operation) {
    return operation.fetches ? kRemoteRead : kRemoteWrite;
}

Transfer::Op direction_of(const Operation& operation) {
    return operation.fetches ? Transfer::Op::kGet : Transfer::Op::kPut;
}

// The same operation, on contiguous bytes.
Operation part_of(const Operation& whole, uint64_t origin, uint64_t result, uint64_t size) {
    Operation part = whole;
    part.origin = {origin, operand_size(whole.op, size)};
    part.result = {result, size};
    return part;
}

}  // namespace

Window::Window(Engine& engine, DeferredLock& deferred_lock, Runner& runner, Setup setup)
    : engine_(engine),
      deferred_lock_(deferred_lock),
      runner_(runner),
      setup_(std::move(setup)),
      messenger_(engine_, setup_.id, setup_.rank),
      memory_(expose(setup_, setup_.shared_state ? *setup_.shared_state : private_state_)),
      leases_(pinner_, memory_, setup_.rdma),
      responder_(messenger_, memory_, leases_, descriptor_),
      targets_(engine_, runner, setup_, memory_),
      passes_(setup_, messenger_, targets_),
      requester_(messenger_, runner, targets_, passes_),
      transfers_(pinner_, targets_, requester_),
      epochs_(setup_, memory_.state, targets_, requester_, transfers_, responder_, passes_,
              deferred_lock) {
    descriptor_.address = reinterpret_cast<uintptr_t>(setup_.base);
    descriptor_.size = setup_.size;
    descriptor_.unit = setup_.unit;
    note_place_of(setup_.base, setup_.size);
    register_memory();
}

Window::~Window() {
    if (region_) pinner_.deregister_memory(region_);
}

void Window::note_place_of(const void* memory, uint64_t size) {
    if (size != 0 && setup_.gpu && setup_.gpu->holds(memory))
        memory_.use_gpu(*setup_.gpu->accelerator());
}

// Read-only memory can still be read by RDMA.
void Window::register_memory() {
    if (setup_.size == 0 || (setup_.is_all_mapped() && !setup_.adapter_atomics)) return;
    const Rights wanted =
        setup_.rdma | (setup_.adapter_atomics && !memory_.uses_gpu() ? kRemoteAtomic : 0);
    for (const Rights rights : {wanted, static_cast<Rights>(wanted & kRemoteRead)}) {
        if (rights != 0) region_ = pinner_.register_memory(setup_.base, setup_.size, rights);
        if (!region_) continue;
        descriptor_.rights = rights;
        descriptor_.key = region_->remote;
        return;
    }
}

// False if the operation is outside the window.
[[gnu::always_inline]] inline bool Window::locate(const Target& target, const Operation& operation,
                                                  Span& where) const {
    where = operation.target;
    int64_t offset = 0;
    if (__builtin_mul_overflow(operation.displacement, target.memory.unit, &offset) ||
        __builtin_add_overflow(offset, static_cast<int64_t>(where.address), &offset)) {
        return false;
    }
    where.address = offset;
    if (setup_.dynamic) return true;
    const uint64_t size = target.memory.size;
    if (!where.layout) return where.address <= size && where.size <= size - where.address;
    const Span::Bounds bounds = where.bounds();
    return offset + bounds.lowest >= 0 && offset + bounds.highest <= size;
}

[[gnu::always_inline]] inline bool Window::suits_rdma(Target& target, const Operation& operation,
                                                      const Span& where, Rights offered) {
    if (target.lock == LockState::kDeferred && where.size <= requester_.room()) return false;
    return (setup_.rdma & offered & right_needed(operation)) &&
           engine_.prefers_rdma(*target.peer) &&
           !(target.has_open_requests() && must_follow_requests(target, operation, where));
}

// False if the put or get must go in messages.
[[gnu::always_inline]] inline bool Window::transfer(Target& target, const Operation& operation,
                                                    const Span& where) {
    const Span& local = local_side(operation);
    if (setup_.dynamic || where.layout || local.layout) [[unlikely]]
        return transfer_blocks(target, operation, where);
    if (!suits_rdma(target, operation, where, target.memory.rights)) return false;
    epochs_.acquire(target);
    transfers_.start(target, direction_of(operation), reinterpret_cast<void*>(local.address), false,
                     where.size, {target.memory.address + where.address, target.memory.key},
                     operation.request);
    return true;
}

[[gnu::always_inline]] inline Status Window::route(Target& target, const Operation& operation) {
    if (!target.described) [[unlikely]] {
        target.memory =
            target.rank == setup_.rank ? descriptor_ : requester_.query<Descriptor>(target, {});
        target.described = true;
    }
    if (target.lost) [[unlikely]]
        return Status::kLost;
    Span where;
    if (!locate(target, operation, where)) [[unlikely]]
        return Status::kRange;

    if (Transfers::conflicts(target, where, operation.writes())) [[unlikely]]
        transfers_.await(target);
    if (operation.atomic && (target.memory.rights & kRemoteAtomic) &&
        (operation.element == Element::kInt64 || operation.element == Element::kUint64)) {
        return update_by_adapter(target, operation, where);
    }
    if (target.direct) return apply_directly(target, operation, where);
    if (operation.atomic || !transfer(target, operation, where)) {
        const bool may_hold =
            epochs_.is_deferred(target) && !(operation.request && operation.fetches);
        requester_.send(target, operation, where, may_hold);
    }
    return Status::kOk;
}

Status Window::access(const Operation& operation, bool& pending) {
    epochs_.obtain_deferred_lock_unless(operation.rank);
    const std::lock_guard hold(targets_.lock);
    Target& target = targets_.get(operation.rank);
    pending = false;
    if (!epochs_.admit(target)) [[unlikely]]
        return Status::kSync;
    if (operation.target.size == 0) [[unlikely]]
        return Status::kOk;
    // The extra count keeps the request from ending between two of its parts.
    Request* request = operation.request;
    if (request) request->unfinished = 1;
    const Status status = route(target, operation);
    if (request) pending = --request->unfinished != 0;
    return status;
}

// A dynamic window's target has no rights, and nor has one that is not described yet.
template <Transfer::Op kOp>
bool Window::try_short(uint32_t rank, int64_t displacement, void* local, uint32_t size) {
    constexpr bool kPut = kOp == Transfer::Op::kPut;
    if (deferred_lock_.target) [[unlikely]]
        return false;
    const std::lock_guard hold(targets_.lock);
    Target* target = targets_.find(rank);
    if (!target || target->direct || target->lost ||
        !(setup_.rdma & target->memory.rights & (kPut ? kRemoteWrite : kRemoteRead))) [[unlikely]]
        return false;
    uint64_t offset = 0;
    if (__builtin_mul_overflow(displacement, target->memory.unit, &offset) ||
        offset > target->memory.size || size > target->memory.size - offset) [[unlikely]]
        return false;
    const auto must_wait = [&] {
        return Requester::conflicts(*target, {offset, size}, kPut) ||
               Transfers::conflicts(*target, {offset, size}, kPut);
    };
    return epochs_.admit_at_once(*target) &&
           !((target->has_open_requests() || target->has_open_transfers()) && must_wait()) &&
           transfers_.start_short(*target, kOp, local, size, offset);
}
template bool Window::try_short<Transfer::Op::kPut>(uint32_t, int64_t, void*, uint32_t);
template bool Window::try_short<Transfer::Op::kGet>(uint32_t, int64_t, void*, uint32_t);

// For a put or get that suits RDMA. One that would take several messages waits instead.
bool Window::must_follow_requests(Target& target, const Operation& operation, const Span& where) {
    if (!Requester::conflicts(target, where, operation.writes())) return false;
    if (where.size <= requester_.room()) return true;
    requester_.await_reply(target, requester_.confirm(target));
    return false;
}

Status Window::apply_directly(Target& target, const Operation& operation, const Span& where) {
    epochs_.acquire(target);
    targets_.lock.unlock();
    const bool in_range = apply_with_processor(*target.direct, operation, where);
    targets_.lock.lock();
    return in_range ? Status::kOk : Status::kRange;
}

bool Window::transfer_blocks(Target& target, const Operation& operation, const Span& where) {
    const Span& local = local_side(operation);
    const uint64_t block = std::min({where.size, where.mean_block(), local.mean_block()});
    if (block < (setup_.dynamic ? kShortestLeasedBlock : kShortestRdmaBlock) ||
        !suits_rdma(target, operation, where, setup_.dynamic ? setup_.rdma : target.memory.rights))
        return false;
    epochs_.acquire(target);

    // One registration that spans the local blocks serves them all, from the cache.
    constexpr int kSparsest = 8;
    const Span::Bounds bounds = local.bounds();
    Region* whole = nullptr;
    if (!local.is_on_gpu() &&
        bounds.highest - bounds.lowest <= __int128_t{where.size} * kSparsest) {
        targets_.lock.unlock();
        whole = engine_.register_memory(
            reinterpret_cast<void*>(local.address + static_cast<uint64_t>(bounds.lowest)),
            bounds.highest - bounds.lowest, operation.fetches ? kGetDestination : 0, kAllDevices,
            Need::kAhead);
        targets_.lock.lock();
    }
    Cursor here(local);
    Cursor there(where);
    for (uint64_t left = where.size; left != 0 && !target.lost;) {
        const Run remote = there.take_block(std::min(left, here.left_in_block()));
        transfer_block(target, operation, here.take_block(remote.length).address, remote);
        left -= remote.length;
    }
    if (whole) engine_.deregister_memory(whole);
    return true;
}

void Window::transfer_block(Target& target, const Operation& whole, uint64_t local, Run remote) {
    const auto start = [&](const Transfers::Remote& to) {
        transfers_.start(target, direction_of(whole), reinterpret_cast<void*>(local),
                         local_side(whole).is_on_gpu(), remote.length, to, whole.request);
    };
    if (!setup_.dynamic) return start({target.memory.address + remote.address, target.memory.key});
    const auto [loan, key] =
        requester_.query<Grant>(target, {remote.address, remote.length, right_needed(whole)});
    if (loan.size != 0) return start({remote.address, key, loan.number});
    // If the range is not attached, the target refuses the messages too.
    Operation part = part_of(whole, local, local, remote.length);
    const auto layout = setup_.gpu ? mark_if_on_gpu(whole.fetches ? part.result : part.origin,
                                                    *setup_.gpu->accelerator())
                                   : nullptr;
    requester_.send(target, part, {remote.address, remote.length}, false);
}

// The adapter is not atomic against the processor, so it does every update of every integer that it
// can reach, whoever the origin is.
Status Window::update_by_adapter(Target& target, const Operation& operation, const Span& where) {
    epochs_.acquire(target);
    if (Requester::conflicts(target, where, operation.writes()))
        requester_.await_reply(target, requester_.confirm(target));
    Cursor origin(operation.origin);
    Cursor result(operation.result);
    Cursor there(where);
    for (uint64_t left = where.size; left >= sizeof(uint64_t); left -= sizeof(uint64_t)) {
        std::array<uint64_t, 2> operand{};
        uint64_t found = 0;
        if (operation.op != Op::kNoOp) {
            origin.gather(reinterpret_cast<std::byte*>(operand.data()),
                          operand_size(operation.op, sizeof found));
        }
        const Span word{there.take_block(sizeof found).address, sizeof found};
        const uint64_t address = target.memory.address + word.address;
        Operation part = part_of(operation, reinterpret_cast<uintptr_t>(operand.data()),
                                 reinterpret_cast<uintptr_t>(&found), sizeof found);
        part.request = nullptr;
        if (address % sizeof found == 0) {
            found = transfers_.update_word(target, address, part.op, part.element, operand.data());
        } else if (target.direct) {
            apply_directly(target, part, word);
        } else {
            requester_.send(target, part, word, false);
            requester_.await_reply(target, target.last_fetch);
        }
        if (operation.fetches) result.scatter(reinterpret_cast<std::byte*>(&found), sizeof found);
    }
    return Status::kOk;
}

Status Window::attach(void* base, uint64_t size) {
    note_place_of(base, size);
    const bool attached = memory_.attach({reinterpret_cast<uintptr_t>(base), size});
    return attached ? Status::kOk : Status::kAttach;
}

// The end of a finished transfer's lease may still be on its way.
Status Window::detach(const void* base) {
    for (;; runner_.poll()) {
        if (const auto detached = leases_.try_detach(reinterpret_cast<uintptr_t>(base)))
            return *detached ? Status::kOk : Status::kAttach;
    }
}

Request* Window::take_finished() {
    const std::lock_guard hold(targets_.lock);
    if (targets_.finished.empty()) requester_.wake_late_targets();
    return targets_.finished.pop();
}

Target* Window::target_that_is(const Peer& peer, uint32_t rank) const {
    Target* target = targets_.find(rank);
    return target && target->peer == &peer ? target : nullptr;
}

bool Window::on_message(Peer& peer, uint8_t tag, const Header& header, ByteView body) {
    if (header.rank >= setup_.ranks) return false;
    if (tag == kRequestTag) return responder_.on_request(peer, header, body);
    if (tag == kReplyTag) {
        const std::lock_guard hold(targets_.lock);
        Target* target = target_that_is(peer, header.rank);
        return target && requester_.on_reply(*target, header.word, body);
    }
    return tag == kNoticeTag && body.size() == sizeof(uint64_t) &&
           on_notice(peer, header, *read_plain<uint64_t>(body));
}

bool Window::on_notice(Peer& peer, const Header& header, uint64_t value) {
    const auto notice = static_cast<Notice>(header.word);
    if (notice == Notice::kEndLease) return leases_.end(peer, value);
    if (notice == Notice::kSpareTicket) return responder_.take_spare_ticket(value);
    if (notice == Notice::kResume) return responder_.resume(header.rank);
    if (notice == Notice::kOverdue || notice == Notice::kStepAside) {
        notice == Notice::kOverdue ? responder_.let_overtake(header.rank)
                                   : responder_.park(header.rank, value);
        return true;
    }
    const std::lock_guard hold(targets_.lock);
    Target* target = target_that_is(peer, header.rank);
    if (notice == Notice::kPost) {
        epochs_.on_post(header.rank);
    } else if (notice == Notice::kComplete) {
        ++memory_.state.completions;
    } else if (notice == Notice::kRefusal && target) {
        target->status = Status::kRange;
    } else if (notice == Notice::kSteppedAside && target) {
        if (target->pass == PassState::kInUse && !target->direct) passes_.step_aside(*target);
    } else {
        return passes_.on_notice(peer, header.rank, notice, value);
    }
    return true;
}

}  // namespace openib::window
