// The pretend GPU's two copy engines, one for each direction.
#pragma once

#include <array>
#include <chrono>
#include <deque>

#include "contrib/softgpu/memory.h"

namespace softgpu {

class Copies {
public:
    using Clock = std::chrono::steady_clock;

    struct Copy {
        void* to;
        const void* from;
        size_t size;
    };

    // Copies in order. An event is a count of them.
    struct Stream {
        std::deque<std::pair<Copy, Clock::time_point>> pending;
        uint64_t ended = 0;
        bool failed = false;

        uint64_t started() const { return ended + pending.size(); }
    };

    // A rate of 0 is no limit.
    Copies(const Memory& memory, double bytes_per_second)
        : memory_(memory), bytes_per_second_(bytes_per_second) {}

    // Gives when the copy will be over, behind the others in its direction.
    Clock::time_point schedule(const Copy& copy);
    // False if it lies outside any allocation.
    bool carry_out(const Copy& copy) const;

    // The bytes move only once an event behind them is asked for, and is due.
    void start(Stream& stream, const Copy& copy) {
        stream.pending.emplace_back(copy, schedule(copy));
    }
    bool has_reached(Stream& stream, uint64_t event) const;

    uint64_t copied_bytes() const { return copied_bytes_; }

private:
    const Memory& memory_;
    const double bytes_per_second_;
    std::array<Clock::time_point, 2> busy_until_{};
    uint64_t copied_bytes_ = 0;
};

}  // namespace softgpu
