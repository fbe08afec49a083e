// How long a datagram waits for its acknowledgement. There is one for all peers, as what delays
// them most is this host's load and the fabric's. It grows while over a third of the answers are
// late.
#pragma once

#include <cstdint>

#include "btl_openib/base/timeouts.h"

namespace openib {

class RetransmitTimer {
public:
    // Processes must differ in `seed`.
    RetransmitTimer(const Timeouts& timeouts, uint64_t seed)
        : shortest_(timeouts.retransmit), longest_(timeouts.attempt), random_(seed) {}

    // Each wait draws one, so that those who lost datagrams in one burst do not make another.
    uint8_t draw_jitter() {
        random_ = random_ * 6364136223846793005 + 1442695040888963407;
        return random_ >> 56;
    }
    // The jitter adds up to a quarter.
    Duration timeout(unsigned back_off, uint8_t jitter) const {
        const Duration plain = doubled(timeout_, back_off, longest_);
        return plain + plain * jitter / 1024;
    }

    // One burst can cost many peers a datagram, and the last must not wait for that many increases.
    void note_late(Time now) {
        if (now < round_ends_) {
            timely_to_spare_ += 2;
            return;
        }
        timeout_ = std::min(timeout_ + timeout_ / 8, longest_);
        round_ends_ = now + timeout_;
        timely_to_spare_ = 0;
    }
    void note_timely() {
        if (timeout_ == shortest_) [[likely]]
            return;
        if (timely_to_spare_ != 0) {
            --timely_to_spare_;
        } else {
            timeout_ = std::max(timeout_ - timeout_ / 16, shortest_);
        }
    }

private:
    const Duration shortest_;
    const Duration longest_;
    Duration timeout_ = shortest_;
    Time round_ends_{};
    uint32_t timely_to_spare_ = 0;  // answers that only make up for this round's other late ones
    uint64_t random_;
};

}  // namespace openib
