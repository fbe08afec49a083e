#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace openib {

// Costs one exchange and one store when free. A waiter soon gives up its core, because the holder
// is often a thread of the same process bound to the same core.
class SpinLock {
public:
    [[gnu::always_inline]] void lock() {
        if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]]
            wait();
    }

    [[gnu::always_inline]] bool lock_if_free() {
        return !held_.exchange(true, std::memory_order_acquire);
    }

    [[gnu::always_inline]] void unlock() { held_.store(false, std::memory_order_release); }

    // For a thread that polls: without this it would retake the lock before a waiter ran.
    void unlock_and_give_way() {
        unlock();
        if (waiters_.load(std::memory_order_relaxed) != 0) sched_yield();
    }

private:
    [[gnu::noinline, gnu::cold]] void wait() {
        constexpr unsigned kSpins = 400;
        constexpr unsigned kYields = 200;
        for (unsigned spin = 0; spin < kSpins; ++spin) {
            if (try_lock()) return;
        }
        waiters_.fetch_add(1, std::memory_order_relaxed);
        for (unsigned turn = 0; !try_lock(); ++turn) {
            if (turn < kYields) {
                sched_yield();
            } else {
                std::this_thread::sleep_for(std::chrono::microseconds(50));
            }
        }
        waiters_.fetch_sub(1, std::memory_order_relaxed);
    }

    bool try_lock() { return !held_.load(std::memory_order_relaxed) && lock_if_free(); }

    std::atomic<bool> held_{false};
    std::atomic<unsigned> waiters_{0};
};

}  // namespace openib
