#pragma once

#include <atomic>

namespace openib {

// A lock that knows its holder, for code that may be called back from what it calls.
class Turn {
public:
    [[gnu::always_inline]] bool try_take() {
        const void* nobody = nullptr;
        return holder_.compare_exchange_strong(nobody, __builtin_thread_pointer(),
                                               std::memory_order_acquire,
                                               std::memory_order_relaxed);
    }

    [[gnu::always_inline]] void give_up() { holder_.store(nullptr, std::memory_order_release); }

    bool is_taken() const { return holder_.load(std::memory_order_acquire); }
    bool held_here() const {
        return holder_.load(std::memory_order_relaxed) == __builtin_thread_pointer();
    }

private:
    std::atomic<const void*> holder_{nullptr};
};

}  // namespace openib
