// Synchronisation: which targets may be accessed, locks, and when operations are complete.
#pragma once

#include <span>
#include <unordered_set>

#include "btl_openib/window/direct_locks.h"
#include "btl_openib/window/transfers.h"

namespace openib::window {

class Epochs;

// The process's one lock that MPI_Win_lock has returned from without having it. It is obtained
// before anything is done to another target or window, so locks are taken in the program's order.
struct DeferredLock {
    Epochs* epochs = nullptr;
    Target* target = nullptr;
};

// Thread safe. The functions are MPI's, and block as those may.
class Epochs {
public:
    static constexpr uint32_t kNoRank = UINT32_MAX;

    Epochs(const Setup& setup, RankState& own, Targets& targets, Requester& requester,
           Transfers& transfers, Responder& responder, Passes& passes, DeferredLock& deferred)
        : setup_(setup),
          own_(own),
          targets_(targets),
          requester_(requester),
          transfers_(transfers),
          passes_(passes),
          direct_locks_(setup, own, targets, requester, responder, passes),
          deferred_(deferred) {}

    // A barrier must follow, unless the result is kSync.
    Status fence(bool opens_epoch);

    // `checked` is the absence of MPI_MODE_NOCHECK.
    Status post(std::span<const uint32_t> origins, bool checked);
    Status start(std::span<const uint32_t> targets, bool checked);
    Status complete();
    Status wait();
    Status test(bool& ended);

    Status lock(uint32_t rank, bool exclusive, bool checked);
    Status unlock(uint32_t rank);
    Status lock_all(bool checked);
    Status unlock_all();
    // With `local`, only until the origin's buffers are free and its results have arrived.
    Status flush(uint32_t rank, bool local);
    Status flush_all(bool local);

    // Completes all operations and gives up all locks, whatever the epoch.
    void close();
    // For when the other ranks may have dropped the window: sends nothing, and awaits only RDMA.
    void abandon();

    // Call it without the targets' lock, before an operation.
    void obtain_deferred_lock_unless(uint32_t rank) {
        if (deferred_.target && (deferred_.epochs != this || deferred_.target->rank != rank))
            [[unlikely]] {
            deferred_.epochs->obtain_deferred_lock();
        }
    }
    // For a program that polls for something else: sends the deferred lock, without waiting.
    void advance_deferred_lock();

    // The rest is called with the targets' lock.

    // Whether the target may be accessed now.
    bool admit(Target& target) { return target.lock != LockState::kNone || admit_unlocked(target); }
    // The same, and with no wait for its lock.
    bool admit_at_once(Target& target) {
        return target.lock == LockState::kGranted || (admit(target) && !awaits_lock(target));
    }
    bool is_deferred(const Target& target) const { return deferred_.target == &target; }
    // Waits until the target's lock, if the epoch has one, is ours.
    void acquire(Target& target) {
        if (awaits_lock(target)) [[unlikely]]
            await_lock(target);
    }
    void on_post(uint32_t rank) { posted_.insert(rank); }

private:
    static bool awaits_lock(const Target& target) {
        return target.lock == LockState::kDeferred || target.lock == LockState::kRequested;
    }
    bool admit_unlocked(Target& target);
    bool is_passive() const { return locked_all_ || locks_ != 0; }
    // No epoch that excludes a lock or a start is open.
    bool may_open() const { return !locked_all_ && !started_ && !fence_used_; }

    void obtain_deferred_lock();
    void await_lock(Target& target);
    void exclude_writers(Target& self);
    void begin_unlock(Target& target);
    Status end_unlock(Target& target);
    Status unlock_touched();

    struct Marks {
        Target* target;
        uint64_t reply;
        uint64_t transfer;
        uint64_t short_transfer;
    };
    Marks begin_flush(Target& target, bool local);
    Status end_flush(const Marks& marks);
    Status flush_active(bool local);
    bool take_post(Target& target);
    bool end_exposure();

    const Setup& setup_;
    RankState& own_;
    Targets& targets_;
    Requester& requester_;
    Transfers& transfers_;
    Passes& passes_;
    DirectLocks direct_locks_;
    DeferredLock& deferred_;

    bool fenced_ = false;
    bool fence_used_ = false;  // by an operation since the last fence
    bool started_ = false;
    std::vector<Target*> access_group_;
    std::optional<uint32_t> exposed_to_;  // so many origins
    std::unordered_set<uint32_t> posted_;

    size_t locks_ = 0;
    bool locked_all_ = false;
    bool all_checked_ = false;
    std::vector<Target*> touched_;  // under MPI_Win_lock_all, which locks each target on first use
};

}  // namespace openib::window
