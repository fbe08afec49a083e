// Whether the application stays inside MPI while it has large receives posted.
#pragma once

#include <atomic>

#include "btl_openib/base/clock.h"

namespace openib::match {

// Waking the progress thread of a process that is polling only delays it. So a receiver tells its
// senders when it has polled for a run of large messages, and again when it has not. A wrong answer
// costs time and nothing else, so threads may race here.
class Attendance {
public:
    // Less than this hides too little of a transfer to pay for a wake-up.
    static constexpr Duration kShortestAbsence = std::chrono::microseconds(50);
    static constexpr unsigned kMessagesToTrust = 8;

    // Only time with such a receive posted counts. The first starts it, from inside MPI.
    void start() { left_at_.store(kNever, std::memory_order_relaxed); }
    void leave(Time now) { left_at_.store(now, std::memory_order_relaxed); }
    void enter(Time now) {
        check(now);
        start();
    }
    void check(Time now) {
        if (now - kShortestAbsence > left_at_.load(std::memory_order_relaxed))
            in_a_row_.store(0, std::memory_order_relaxed);
    }

    void count_message() {
        if (!is_trusted()) in_a_row_.fetch_add(1, std::memory_order_relaxed);
    }
    bool is_trusted() const {
        return in_a_row_.load(std::memory_order_relaxed) >= kMessagesToTrust;
    }

private:
    std::atomic<Time> left_at_{kNever};
    std::atomic<unsigned> in_a_row_{0};
};

}  // namespace openib::match
