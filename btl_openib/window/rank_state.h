// What guards one rank's part of a window. It may lie in memory that the host's ranks share, where
// all zeros is its first state.
#pragma once

#include <atomic>
#include <cstdint>

#include "btl_openib/base/spin_lock.h"

namespace openib::window {

// A readers' and writers' lock that is granted in the order of its tickets. Nothing here waits.
class TicketLock {
public:
    uint32_t take_ticket() { return next_++; }

    bool try_enter(uint32_t ticket, bool exclusive) {
        if ((exclusive ? left_ : admitted_) != ticket) return false;
        if (!exclusive) ++admitted_;
        return true;
    }

    // Lets a reader in ahead of its ticket, beside readers that hold the lock. Someone must still
    // enter and leave with that ticket when its turn comes.
    bool try_overtake() {
        uint32_t left = left_;
        return static_cast<int32_t>(admitted_ - left) > 0 &&
               left_.compare_exchange_strong(left, left - 1);
    }

    bool is_waiting(uint32_t ticket) const {
        const uint32_t admitted = admitted_;
        return ticket - admitted < next_ - admitted;
    }

    void leave(bool exclusive) {
        if (exclusive) ++admitted_;
        ++left_;
    }

private:
    std::atomic<uint32_t> next_{0};
    std::atomic<uint32_t> admitted_{0};  // tickets that no longer keep a reader out
    std::atomic<uint32_t> left_{0};      // tickets that no longer keep a writer out
};

struct alignas(64) RankState {
    // Held for each accumulate, which makes it atomic.
    SpinLock update;
    // MPI_Win_lock's.
    TicketLock lock;
    // Requests that wait in the owner's queue. Whoever moves the lock on must tell the owner.
    std::atomic<uint32_t> queued{0};
    // Calls of MPI_Win_complete that MPI_Win_wait has yet to count.
    std::atomic<uint32_t> completions{0};
};

}  // namespace openib::window
