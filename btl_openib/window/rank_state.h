// What guards one rank's part of a window. It may lie in memory that the host's ranks share, where
// all zeros is its first state.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "btl_openib/base/spin_lock.h"

namespace openib::window {

// How a lock is held. A reader's hold names the count that it is in.
enum class Hold : uint8_t { kNone, kExclusive, kSharedEven, kSharedOdd };

// A readers' and writers' lock that is granted in the order of its tickets. Nothing here waits.
class TicketLock {
public:
    uint32_t take_ticket() { return next_++; }

    Hold try_enter(uint32_t ticket, bool exclusive) {
        if ((exclusive ? left_ : admitted_) != ticket) return Hold::kNone;
        if (exclusive) {
            writers_era_.store(era_, std::memory_order_relaxed);
            return Hold::kExclusive;
        }
        ++admitted_;
        return count_reader();
    }

    // Lets a reader in beside readers that hold the lock, if it is overdue or they are
    // overstaying. It has waited `periods` times kLockPatience. If it has a ticket, someone must
    // still enter and leave with that in its turn.
    Hold try_overtake(uint64_t periods) {
        const bool overdue = is_overdue(periods);
        if (!overdue && !is_overstayed()) return Hold::kNone;
        uint32_t left = left_;
        do {
            if (static_cast<int32_t>(admitted_ - left) <= 0) return Hold::kNone;
        } while (!left_.compare_exchange_weak(left, left - 1));
        if (overdue) start_era();
        return count_reader();
    }

    // Whether a waiting writer must make way for MPI_Win_lock_all, by the same rule.
    bool must_step_aside(uint64_t periods) {
        const bool overdue = is_overdue(periods);
        if (overdue) start_era();
        return overdue || is_overstayed();
    }

    bool is_waiting(uint32_t ticket) const {
        const uint32_t admitted = admitted_;
        return ticket - admitted < next_ - admitted;
    }

    void leave(Hold hold) {
        if (hold == Hold::kExclusive) {
            ++admitted_;
        } else {
            --readers_[hold == Hold::kSharedOdd];
        }
        ++left_;
    }

private:
    // Each era that a writer sits out makes readers wait longer, so it gets its turn in the end.
    bool is_overdue(uint64_t periods) const {
        return periods != 0 && periods > era_ - writers_era_;
    }

    // A reader holds it that did so when another became overdue. No writer can enter anyway, so no
    // reader need wait.
    bool is_overstayed() const { return readers_[~era_ & 1] != 0; }

    void start_era() {
        uint32_t era = era_;
        if (readers_[~era & 1] == 0) era_.compare_exchange_strong(era, era + 1);
    }

    Hold count_reader() {
        const uint32_t odd = era_ & 1;
        ++readers_[odd];
        return odd ? Hold::kSharedOdd : Hold::kSharedEven;
    }

    std::atomic<uint32_t> next_{0};
    std::atomic<uint32_t> admitted_{0};  // tickets that no longer keep a reader out
    std::atomic<uint32_t> left_{0};      // tickets that no longer keep a writer out
    // An overdue reader starts a new era. The readers are counted by the one that they entered in.
    std::atomic<uint32_t> era_{0};
    std::atomic<uint32_t> writers_era_{0};  // in which the last writer entered
    std::array<std::atomic<uint32_t>, 2> readers_{};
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
    // DirectLocks uses rank 0's, if all ranks share the memory.
    std::atomic<uint32_t> wary_epochs{0};  // of MPI_Win_lock_all, until it may be lazy again
    std::atomic<uint32_t> lazy_readers{0};
    std::atomic<uint32_t> descending_writers{0};  // that want a lock below one that they have
    // Calls of MPI_Win_lock_all that keep having to start again, and how often they have.
    std::atomic<uint32_t> starving_readers{0};
    std::atomic<uint32_t> restarts{0};
};

}  // namespace openib::window
