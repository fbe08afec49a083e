// The receives whose rendezvous may go on while the application is outside MPI.
#pragma once

#include <atomic>
#include <unordered_set>

#include "btl_openib/match/attendance.h"
#include "btl_openib/match/requests.h"

namespace openib::match {

// While there are any, all matching takes a lock. So a program whose large buffers keep getting
// small messages has no more of them, until a large message comes. Used under the matching lock,
// apart from wants(), any() and Visit.
class BackgroundReceives {
public:
    // The application is inside MPI for as long as this lasts.
    class Visit {
    public:
        explicit Visit(BackgroundReceives& receives) : receives_(receives) {
            if (receives_.any()) [[unlikely]]
                receives_.attendance_.enter(Clock::now());
        }
        Visit(const Visit&) = delete;
        Visit& operator=(const Visit&) = delete;
        ~Visit() {
            if (receives_.any()) [[unlikely]]
                receives_.attendance_.leave(Clock::now());
        }

    private:
        BackgroundReceives& receives_;
    };

    explicit BackgroundReceives(size_t least_bytes)
        : wanted_from_(least_bytes), least_bytes_(least_bytes) {}

    [[gnu::always_inline]] bool wants(size_t size) const {
        return size >= wanted_from_.load(std::memory_order_relaxed);
    }
    bool any() const { return any_.load(std::memory_order_acquire); }
    bool holds(const Receive& receive) const { return any() && receives_.contains(&receive); }

    void add(const Receive& receive) {
        if (receives_.empty()) attendance_.start();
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

    // The flags of the answer to a rendezvous of this size.
    uint32_t flags_for_sender(size_t size) {
        if (size >= least_bytes_) {
            attendance_.count_message();
            if (any()) attendance_.check(Clock::now());
        }
        return attendance_.is_trusted() ? kReceiverPolls : 0;
    }

    bool closed = false;  // their memory may have gone

private:
    static constexpr unsigned kMostSmallInARow = 64;

    std::atomic<size_t> wanted_from_;
    const size_t least_bytes_;
    std::atomic<bool> any_{false};
    unsigned small_in_a_row_ = 0;
    Attendance attendance_;
    std::unordered_set<const Receive*> receives_;
};

}  // namespace openib::match
