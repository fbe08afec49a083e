// Locks on the parts of a window that are mapped in this process.
#pragma once

#include <functional>
#include <span>

#include "btl_openib/window/requester.h"
#include "btl_openib/window/responder.h"

namespace openib::window {

// Every function is called with the targets' lock, and drops it while it waits.
//
// If all parts are mapped, it does the job of Passes with no message: MPI_Win_lock_all locks each
// rank at its first use only if the window has seen no exclusive lock lately, and else all at once.
class DirectLocks {
public:
    DirectLocks(const Setup& setup, RankState& own, Targets& targets, Requester& requester,
                Responder& responder, Passes& passes);

    // In the target's `lock_mode`.
    void lock(Target& target);
    void unlock(Target& target);

    // These are for a window that is all mapped. If the first gives false, call lock_all().
    bool begin_lazy_lock_all();
    void end_lazy_lock_all();
    void lock_all(std::span<Target* const> all);

private:
    void lock_beside_lock_all(Target& target);
    void keep_readers_wary();
    void make_way_for_starving_readers();
    bool take_turn(Target& target, const std::function<bool()>& gives_up);
    void tell_owner(Target& target, std::optional<uint32_t> spare_ticket = std::nullopt);

    Targets& targets_;
    Requester& requester_;
    Responder& responder_;
    Passes& passes_;
    RankState* first_;  // rank 0's, if all are mapped
    bool is_lazy_ = false;
    size_t exclusive_locks_ = 0;
    uint32_t highest_locked_ = 0;  // since we last had none
    uint32_t restarts_seen_ = 0;
    Duration way_made_for_ = kLockPatience;
};

}  // namespace openib::window
