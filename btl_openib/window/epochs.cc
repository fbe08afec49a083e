#include "btl_openib/window/epochs.h"

namespace openib::window {
namespace {

void keep_first(Status& kept, Status next) {
    if (kept == Status::kOk) kept = next;
}

Status take_status(Target& target) {
    if (target.shorts.take_failure()) [[unlikely]]
        target.status = Status::kLost;
    return std::exchange(target.status, Status::kOk);
}

}  // namespace

bool Epochs::admit_unlocked(Target& target) {
    if (locked_all_) {
        target.lock = all_checked_ ? LockState::kDeferred : LockState::kGranted;
        target.lock_mode = all_checked_ ? kLockShared : 0;
        touched_.push_back(&target);
        return true;
    }
    if (started_) return target.in_access_group;
    if (locks_ != 0 || !fenced_) return false;
    fence_used_ = true;
    return true;
}

Status Epochs::fence(bool opens_epoch) {
    obtain_deferred_lock_unless(kNoRank);
    const std::lock_guard hold(targets_.lock);
    if (is_passive() || started_ || exposed_to_) return Status::kSync;
    fenced_ = opens_epoch;
    fence_used_ = false;
    return flush_active(false);
}

Status Epochs::post(std::span<const uint32_t> origins, bool checked) {
    obtain_deferred_lock_unless(kNoRank);
    const std::lock_guard hold(targets_.lock);
    if (exposed_to_) return Status::kSync;
    exposed_to_ = origins.size();
    Status status = Status::kOk;
    for (const uint32_t rank : checked ? origins : origins.first(0)) {
        Target& origin = targets_.get(rank);
        if (origin.neighbour) {
            *origin.neighbour->our_post = 1;
        } else if (origin.direct) {
            on_post(rank);
        } else {
            requester_.notify(origin, Notice::kPost);
        }
        if (origin.lost) status = Status::kLost;
    }
    return status;
}

bool Epochs::take_post(Target& target) {
    if (!target.neighbour) return posted_.erase(target.rank) != 0 || target.lost;
    std::atomic<uint8_t>& post = *target.neighbour->their_post;
    return post != 0 && post.exchange(0) != 0;
}

Status Epochs::start(std::span<const uint32_t> targets, bool checked) {
    obtain_deferred_lock_unless(kNoRank);
    const std::lock_guard hold(targets_.lock);
    if (!may_open() || locks_ != 0) return Status::kSync;
    started_ = true;
    for (const uint32_t rank : targets) {
        Target& target = targets_.get(rank);
        target.in_access_group = true;
        access_group_.push_back(&target);
        if (checked) requester_.wait([&] { return take_post(target); });
        // It has posted, so it has applied what an earlier MPI_Win_complete left unconfirmed.
        target.requested.clear();
    }
    return Status::kOk;
}

// The notice follows our requests on the stream, so only a dynamic window, whose ranges the target
// checks, needs to hear that they were served.
Status Epochs::complete() {
    obtain_deferred_lock_unless(kNoRank);
    const std::lock_guard hold(targets_.lock);
    if (!std::exchange(started_, false)) return Status::kSync;
    const std::vector<Target*> group = std::exchange(access_group_, {});
    for (Target* target : group) {
        target->in_access_group = false;
        if (setup_.dynamic) requester_.confirm(*target);
        transfers_.confirm(*target);
    }
    for (Target* target : group) {
        transfers_.await(*target);
        if (target->direct) {
            ++target->direct->state.completions;
        } else {
            requester_.notify(*target, Notice::kComplete);
        }
    }
    Status status = Status::kOk;
    for (Target* target : group) {
        requester_.await_reply(*target, setup_.dynamic ? target->asked : target->last_fetch);
        keep_first(status, take_status(*target));
    }
    return status;
}

bool Epochs::end_exposure() {
    if (exposed_to_ && own_.completions < *exposed_to_) return false;
    own_.completions -= exposed_to_.value_or(0);
    exposed_to_.reset();
    return true;
}

Status Epochs::wait() {
    obtain_deferred_lock_unless(kNoRank);
    const std::lock_guard hold(targets_.lock);
    if (!exposed_to_) return Status::kSync;
    requester_.wait([this] { return end_exposure(); });
    return Status::kOk;
}

Status Epochs::test(bool& ended) {
    const std::lock_guard hold(targets_.lock);
    if (!exposed_to_) return Status::kSync;
    requester_.poll();
    ended = end_exposure();
    return Status::kOk;
}

Status Epochs::lock(uint32_t rank, bool exclusive, bool checked) {
    obtain_deferred_lock_unless(rank);
    const std::lock_guard hold(targets_.lock);
    Target& target = targets_.get(rank);
    if (exclusive && checked && !setup_.is_all_mapped()) passes_.reach_keeper();
    if (!may_open() || target.lock != LockState::kNone) return Status::kSync;
    if (target.lost) return Status::kLost;
    ++locks_;
    target.lock = checked ? LockState::kDeferred : LockState::kGranted;
    target.lock_mode = !checked ? 0 : exclusive ? kLockExclusive : kLockShared;
    if (checked && setup_.defer_locks && !target.direct) {
        deferred_ = {this, &target};
        targets_.activate(target);
    } else {
        acquire(target);
    }
    return Status::kOk;
}

void Epochs::obtain_deferred_lock() {
    const std::lock_guard hold(targets_.lock);
    acquire(*std::exchange(deferred_, {}).target);
}

void Epochs::advance_deferred_lock() {
    const std::lock_guard hold(targets_.lock);
    Target& target = *deferred_.target;
    if (target.lock == LockState::kDeferred) requester_.ask(target);
    if (target.lock == LockState::kGranted) deferred_ = {};
    requester_.wake_late_targets();
}

void Epochs::await_lock(Target& target) {
    if (target.lock == LockState::kDeferred && target.direct) {
        direct_locks_.lock(target);
    } else if (target.lock == LockState::kDeferred) {
        requester_.ask(target);
    }
    requester_.await_grant(target);
}

void Epochs::begin_unlock(Target& target) {
    transfers_.await(target);
    if (target.direct) {
        if (target.lock_mode == 0 || target.lock != LockState::kGranted) {
            std::atomic_thread_fence(std::memory_order_seq_cst);
            return;
        }
        direct_locks_.unlock(target);
    } else if (target.lock_mode == 0) {
        requester_.confirm(target);
    } else {
        requester_.await_grant(target);
        requester_.ask(target, kUnlock);
    }
}

Status Epochs::end_unlock(Target& target) {
    requester_.await_reply(target, target.asked);
    target.lock = LockState::kNone;
    passes_.end_use(target);
    return take_status(target);
}

Status Epochs::unlock(uint32_t rank) {
    obtain_deferred_lock_unless(rank);
    const std::lock_guard hold(targets_.lock);
    Target* target = targets_.find(rank);
    if (locked_all_ || !target || target->lock == LockState::kNone) return Status::kSync;
    if (is_deferred(*target)) deferred_ = {};
    begin_unlock(*target);
    const Status status = end_unlock(*target);
    --locks_;
    if (target->direct) requester_.poll_now_and_then();
    return status;
}

Status Epochs::lock_all(bool checked) {
    obtain_deferred_lock_unless(kNoRank);
    const std::lock_guard hold(targets_.lock);
    if (!may_open() || locks_ != 0) return Status::kSync;
    locked_all_ = true;
    all_checked_ = checked;
    Target& self = targets_.get(setup_.rank);
    if (checked) exclude_writers(self);
    // The program may load from its own part, and store to it, without telling us.
    admit(self);
    acquire(self);
    return Status::kOk;
}

void Epochs::exclude_writers(Target& self) {
    if (!setup_.is_all_mapped()) {
        passes_.reach_keeper();
        passes_.use(self, Pass::kAll);
        requester_.wait([&] { return self.pass != PassState::kAwaited; });
    } else if (!direct_locks_.begin_lazy_lock_all()) {
        for (uint32_t rank = 0; rank < setup_.ranks; ++rank) admit(targets_.get(rank));
        direct_locks_.lock_all(touched_);
    }
}

Status Epochs::unlock_all() {
    obtain_deferred_lock_unless(kNoRank);
    const std::lock_guard hold(targets_.lock);
    if (!locked_all_) return Status::kSync;
    const Status status = unlock_touched();
    requester_.poll_now_and_then();
    return status;
}

Status Epochs::unlock_touched() {
    Status status = Status::kOk;
    for (Target* target : touched_) transfers_.confirm(*target);
    for (size_t index = 0; index < touched_.size(); ++index) begin_unlock(*touched_[index]);
    for (size_t index = 0; index < touched_.size(); ++index)
        keep_first(status, end_unlock(*touched_[index]));
    touched_.clear();
    direct_locks_.end_lazy_lock_all();
    locked_all_ = false;
    return status;
}

// Marks, not counts: other threads may go on starting operations.
[[gnu::always_inline]] inline Epochs::Marks Epochs::begin_flush(Target& target, bool local) {
    if (!local)
        return {&target, requester_.confirm(target), target.started, target.shorts.started()};
    if (target.last_fetch > target.asked) requester_.ask(target);
    return {&target, target.last_fetch, target.last_borrowing, target.last_short_get};
}

[[gnu::always_inline]] inline Status Epochs::end_flush(const Marks& marks) {
    Target& target = *marks.target;
    transfers_.await_short(target, marks.short_transfer);
    requester_.wait(
        [&] { return target.answered >= marks.reply && target.retired >= marks.transfer; });
    return take_status(target);
}

Status Epochs::flush(uint32_t rank, bool local) {
    obtain_deferred_lock_unless(rank);
    const std::lock_guard hold(targets_.lock);
    Target* target = targets_.find(rank);
    if (!target || target->lock == LockState::kNone) [[unlikely]] {
        requester_.poll_now_and_then();
        return locked_all_ ? Status::kOk : Status::kSync;
    }
    if (!target->direct) return end_flush(begin_flush(*target, local));
    std::atomic_thread_fence(std::memory_order_seq_cst);
    requester_.poll_now_and_then();
    return take_status(*target);
}

Status Epochs::flush_all(bool local) {
    if (deferred_.epochs != this) obtain_deferred_lock_unless(kNoRank);
    const std::lock_guard hold(targets_.lock);
    if (!is_passive()) return Status::kSync;
    requester_.poll_now_and_then();
    return flush_active(local);
}

Status Epochs::flush_active(bool local) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    targets_.forget_idle();
    std::vector<Marks> all;
    all.reserve(targets_.active.size());
    for (Target* target : targets_.active) {
        if (!local) transfers_.confirm(*target);
        if (!target->direct) all.push_back(begin_flush(*target, local));
    }
    Status status = Status::kOk;
    for (const Marks& marks : all) keep_first(status, end_flush(marks));
    return status;
}

void Epochs::close() {
    obtain_deferred_lock_unless(kNoRank);
    const std::lock_guard hold(targets_.lock);
    for (uint32_t rank = 0; locks_ != 0 && rank < setup_.ranks; ++rank) {
        Target* target = targets_.find(rank);
        if (!target || target->lock == LockState::kNone) continue;
        touched_.push_back(target);
        --locks_;
    }
    unlock_touched();
    flush_active(false);
}

void Epochs::abandon() {
    if (deferred_.epochs == this) deferred_ = {};
    const std::lock_guard hold(targets_.lock);
    transfers_.await_all();
}

}  // namespace openib::window
