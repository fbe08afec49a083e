#pragma once

#include <algorithm>
#include <chrono>

namespace openib {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline constexpr Time kNever = Time::max();

// Exponential back-off: `first`, doubled so many `times`, up to `longest`.
inline Duration doubled(Duration first, unsigned times, Duration longest) {
    return std::min<Duration>(first * (1U << std::min(times, 16U)), longest);
}

// Paces something that is repeated until it works.
struct BackOff {
    bool is_due(Time now) const { return now >= next; }
    void note(Time now, Duration first, Duration longest) {
        next = now + doubled(first, times++, longest);
    }

    Time next{};
    unsigned times = 0;
};

inline double seconds_of(Duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace openib
