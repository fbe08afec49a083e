#include "contrib/softgpu/copies.h"

#include <cstring>

namespace softgpu {
namespace {

constexpr std::chrono::microseconds kCopyLatency(2);

}  // namespace

Copies::Clock::time_point Copies::schedule(const Copy& copy) {
    copied_bytes_ += copy.size;
    Clock::time_point& busy_until = busy_until_[memory_.in_range(copy.to)];
    busy_until = std::max(busy_until, Clock::now() + kCopyLatency);
    if (bytes_per_second_ != 0) {
        const std::chrono::duration<double> time(static_cast<double>(copy.size) /
                                                 bytes_per_second_);
        busy_until += std::chrono::duration_cast<Clock::duration>(time);
    }
    return busy_until;
}

bool Copies::carry_out(const Copy& copy) const {
    if (copy.size == 0) return true;
    void* to = memory_.resolve(copy.to, copy.size);
    const void* from = memory_.resolve(copy.from, copy.size);
    if (to && from) std::memmove(to, from, copy.size);
    return to && from;
}

bool Copies::has_reached(Stream& stream, uint64_t event) const {
    for (; stream.ended < event; stream.pending.pop_front(), ++stream.ended) {
        const auto& [copy, due] = stream.pending.front();
        if (Clock::now() < due) return false;
        if (!carry_out(copy)) stream.failed = true;
    }
    return true;
}

}  // namespace softgpu
