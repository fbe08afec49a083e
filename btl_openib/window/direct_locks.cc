#include "btl_openib/window/direct_locks.h"

namespace openib::window {

DirectLocks::DirectLocks(const Setup& setup, RankState& own, Targets& targets, Requester& requester,
                         Responder& responder, Passes& passes)
    : targets_(targets),
      requester_(requester),
      responder_(responder),
      passes_(passes),
      first_(!setup.is_all_mapped() ? nullptr
             : setup.rank == 0      ? &own
                                    : setup.neighbours.front().state) {}

void DirectLocks::lock(Target& target) {
    const bool exclusive = target.lock_mode == kLockExclusive;
    target.lock = LockState::kRequested;
    if (exclusive && first_) return lock_beside_lock_all(target);
    if (exclusive) passes_.use(target, Pass::kWriter);
    for (;; passes_.step_aside(target)) {
        requester_.wait([&] { return target.pass != PassState::kAwaited; });
        if (take_turn(target, [&] { return target.pass == PassState::kInTheWay; })) return;
    }
}

void DirectLocks::lock_beside_lock_all(Target& target) {
    if (!first_->has_had_writer) first_->has_had_writer = true;
    requester_.wait([this] { return first_->lazy_readers == 0; });
    const bool descends = exclusive_locks_ != 0 && target.rank < highest_locked_;
    highest_locked_ =
        exclusive_locks_++ == 0 ? target.rank : std::max(highest_locked_, target.rank);
    if (descends) ++first_->descending_writers;
    take_turn(target, [] { return false; });
    if (descends) --first_->descending_writers;
}

void DirectLocks::unlock(Target& target) {
    if (first_ && target.hold == Hold::kExclusive) --exclusive_locks_;
    target.direct->state.lock.leave(std::exchange(target.hold, Hold::kNone));
    tell_owner(target);
}

// Of us and the first writer, at least one sees the other.
bool DirectLocks::begin_lazy_lock_all() {
    if (first_->has_had_writer) return false;
    ++first_->lazy_readers;
    is_lazy_ = true;
    if (first_->has_had_writer) end_lazy_lock_all();
    return is_lazy_;
}

void DirectLocks::end_lazy_lock_all() {
    if (std::exchange(is_lazy_, false)) --first_->lazy_readers;
}

// We wait only with the locks of lower ranks, which is safe beside a writer that goes in rank
// order. Any other may want one of those, so after a while we leave them too, and start again.
void DirectLocks::lock_all(std::span<Target* const> all) {
    const auto leave = [this](std::span<Target* const> some) {
        for (Target* target : some) {
            if (target->hold != Hold::kNone) unlock(*target);
        }
    };
    Duration patience = std::chrono::microseconds(100);
    for (size_t next = 0; next < all.size();) {
        Target& target = *all[next++];
        if (target.hold != Hold::kNone) continue;
        std::optional<Time> late_at;
        take_turn(target, [&] {
            if (!late_at) {
                leave(all.subspan(next));
                late_at = Clock::now() + patience;
            } else if (next > 1 && (first_->descending_writers != 0 || Clock::now() >= *late_at)) {
                if (first_->descending_writers == 0)
                    patience = std::min(2 * patience, kLockPatience);
                leave(all.first(std::exchange(next, 0)));
            }
            return false;
        });
    }
}

// False if `gives_up`, which is asked while it waits, says so.
bool DirectLocks::take_turn(Target& target, const std::function<bool()>& gives_up) {
    const bool exclusive = target.lock_mode == kLockExclusive;
    TicketLock& lock = target.direct->state.lock;
    Hold hold = exclusive ? Hold::kNone : lock.try_overtake(0);
    std::optional<uint32_t> spare_ticket;
    if (hold == Hold::kNone) {
        const uint32_t ticket = lock.take_ticket();
        std::optional<Time> since;
        requester_.wait([&] {
            hold = lock.try_enter(ticket, exclusive);
            if (hold != Hold::kNone) return true;
            if (!since) since = Clock::now();
            if (!exclusive) hold = lock.try_overtake((Clock::now() - *since) / kLockPatience);
            if (hold != Hold::kNone || gives_up()) spare_ticket = ticket;
            return spare_ticket.has_value();
        });
    }
    target.hold = hold;
    if (hold != Hold::kNone) target.lock = LockState::kGranted;
    if (spare_ticket || !exclusive) tell_owner(target, spare_ticket);
    return hold != Hold::kNone;
}

// We have moved a lock on with the processor, and a remote origin may be next. The owner also takes
// over a ticket that we no longer need, as we may be outside MPI when its turn comes.
void DirectLocks::tell_owner(Target& target, std::optional<uint32_t> spare_ticket) {
    if (target.direct->state.queued == 0 && !spare_ticket) return;
    if (!target.neighbour) {
        targets_.lock.unlock();
        if (spare_ticket) responder_.take_spare_ticket(*spare_ticket);
        responder_.admit_queued();
        targets_.lock.lock();
        return;
    }
    targets_.reach(target);
    if (spare_ticket) requester_.notify(target, Notice::kSpareTicket, *spare_ticket);
    requester_.ask(target);
    requester_.await_reply(target, target.asked);
}

}  // namespace openib::window
