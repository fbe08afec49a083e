// Where a sender without a ring keeps its short messages, by their numbers. They are posted inline
// from here, and an acknowledgement frees them by moving a counter.
#pragma once

#include "btl_openib/path/wire.h"

namespace openib {

class ShortSlots {
public:
    static constexpr uint32_t kCount = 16;
    static constexpr size_t kPayload = 128 - sizeof(FragmentHeader) - sizeof(DatagramKey);

    struct Slot {
        FragmentHeader header;  // `detail` is the size
        std::byte payload[kPayload + sizeof(DatagramKey)];
    };

    // `in_use` counts the worker's.
    ShortSlots(unsigned& in_use, uint64_t& rail_bytes) : rail_bytes(rail_bytes), in_use_(in_use) {
        ++in_use_;
    }
    ShortSlots(const ShortSlots&) = delete;
    ShortSlots& operator=(const ShortSlots&) = delete;
    ~ShortSlots() { --in_use_; }

    Slot& operator[](uint32_t sequence) { return slots_[sequence % kCount]; }

private:
    std::array<Slot, kCount> slots_;

public:
    uint64_t& rail_bytes;  // the counter of the port that they leave by

private:
    unsigned& in_use_;
};

}  // namespace openib
