// Among threads, one at a time polls the engine and delivers, which keeps the messages in order.
// The others do not wait for it.
#pragma once

#include <atomic>

namespace openib::mtl {

class TurnToPoll {
public:
    bool try_take() {
        if (taken_.exchange(true, std::memory_order_acquire)) return false;
        holder_.store(__builtin_thread_pointer(), std::memory_order_relaxed);
        return true;
    }

    void give_up() {
        holder_.store(nullptr, std::memory_order_relaxed);
        taken_.store(false, std::memory_order_release);
    }

    bool is_taken() const { return taken_.load(std::memory_order_acquire); }

    // A handler that the holder runs may call for progress.
    bool held_here() const {
        return holder_.load(std::memory_order_relaxed) == __builtin_thread_pointer();
    }

private:
    std::atomic<bool> taken_{false};
    std::atomic<const void*> holder_{nullptr};
};

}  // namespace openib::mtl
