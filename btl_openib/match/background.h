// The receives whose rendezvous may go on while the application is outside MPI.
#pragma once

#include <atomic>
#include <unordered_set>

#include "btl_openib/match/requests.h"

namespace openib::match {

// While there are any, all matching takes a lock. So a program whose large buffers keep getting
// small messages has no more of them, until a large message comes. Used under the matching lock,
// apart from wants() and any().
class BackgroundReceives {
public:
    explicit BackgroundReceives(size_t least_bytes)
        : wanted_from_(least_bytes), least_bytes_(least_bytes) {}

    [[gnu::always_inline]] bool wants(size_t size) const {
        return size >= wanted_from_.load(std::memory_order_relaxed);
    }
    bool any() const { return any_.load(std::memory_order_acquire); }
    bool holds(const Receive& receive) const { return any() && receives_.contains(&receive); }

    void add(const Receive& receive) {
        receives_.insert(&receive);
        any_.store(true, std::memory_order_release);
    }

    void on_finished(const Receive& receive) {
        if (!any() || receives_.erase(&receive) == 0) return;
        any_.store(!receives_.empty(), std::memory_order_release);
        if (receive.data.size < least_bytes_ && ++small_in_a_row_ >= kMostSmallInARow)
            wanted_from_.store(SIZE_MAX, std::memory_order_relaxed);
    }

    void on_announced(size_t size) {
        if (size < least_bytes_) return;
        small_in_a_row_ = 0;
        wanted_from_.store(least_bytes_, std::memory_order_relaxed);
    }

    bool closed = false;  // their memory may have gone

private:
    static constexpr unsigned kMostSmallInARow = 64;

    std::atomic<size_t> wanted_from_;
    const size_t least_bytes_;
    std::atomic<bool> any_{false};
    unsigned small_in_a_row_ = 0;
    std::unordered_set<const Receive*> receives_;
};

}  // namespace openib::match
