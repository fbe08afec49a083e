#include "btl_openib/window/direct_locks.h"

namespace openib::window {
namespace {

constexpr uint32_t kWaryEpochs = 64;

}  // namespace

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
    if (exclusive_locks_ == 0) make_way_for_starving_readers();
    for (;; unlock(target), target.lock = LockState::kRequested) {
        requester_.wait([this] { return keep_readers_wary(), first_->lazy_readers == 0; });
        const bool descends = exclusive_locks_ != 0 && target.rank < highest_locked_;
        highest_locked_ =
            exclusive_locks_++ == 0 ? target.rank : std::max(highest_locked_, target.rank);
        if (descends) ++first_->descending_writers;
        take_turn(target, [this] { return keep_readers_wary(), false; });
        if (descends) --first_->descending_writers;
        // Readers can have become lazy while we waited, but cannot while we hold a lock.
        keep_readers_wary();
        if (first_->lazy_readers == 0) return;
    }
}

// It seldom writes, since all the host's writers share that line.
void DirectLocks::keep_readers_wary() {
    if (first_->wary_epochs < kWaryEpochs / 2) first_->wary_epochs = kWaryEpochs;
}

// Such a reader may be waiting for a rank that waits for us, so we wait once for each of its
// restarts, and longer each time that it was in vain.
void DirectLocks::make_way_for_starving_readers() {
    if (first_->starving_readers == 0 || first_->restarts == restarts_seen_) return;
    const Time until = Clock::now() + way_made_for_;
    requester_.wait([&] { return first_->starving_readers == 0 || Clock::now() >= until; });
    restarts_seen_ = first_->restarts;
    way_made_for_ = first_->starving_readers == 0 ? kLockPatience : 2 * way_made_for_;
}

void DirectLocks::unlock(Target& target) {
    if (first_ && target.hold == Hold::kExclusive) --exclusive_locks_;
    target.direct->state.lock.leave(std::exchange(target.hold, Hold::kNone));
    tell_owner(target);
}

// Of us and a writer, at least one sees the other.
bool DirectLocks::begin_lazy_lock_all() {
    if (first_->wary_epochs != 0) return false;
    ++first_->lazy_readers;
    is_lazy_ = true;
    if (first_->wary_epochs != 0) end_lazy_lock_all();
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
    constexpr unsigned kStarvingFrom = 4;
    unsigned restarts = 0;
    for (size_t next = 0; next < all.size();) {
        Target& target = *all[next++];
        if (target.hold != Hold::kNone) continue;
        std::optional<Time> late_at;
        take_turn(target, [&] {
            if (!late_at) {
                leave(all.subspan(next));
                late_at = Clock::now() + patience;
            } else if (next > 1 && (first_->descending_writers != 0 || Clock::now() >= *late_at)) {
                if (first_->descending_writers == 0) patience *= 2;
                if (++restarts == kStarvingFrom) ++first_->starving_readers;
                ++first_->restarts;
                leave(all.first(std::exchange(next, 0)));
            }
            return false;
        });
    }
    if (restarts >= kStarvingFrom) --first_->starving_readers;
    uint32_t wary = first_->wary_epochs;
    if (wary != 0) first_->wary_epochs.compare_exchange_strong(wary, wary - 1);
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
