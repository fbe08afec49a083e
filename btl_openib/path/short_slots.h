// Where a sender without a ring keeps its short messages, by their numbers. They are posted inline
// from here, and an acknowledgement frees them by moving a counter.
#pragma once

#include <vector>

#include "btl_openib/path/wire.h"

namespace openib {

class ShortSlots {
public:
    static constexpr uint32_t kFewest = 16;
    static constexpr size_t kPayload = 128 - sizeof(FragmentHeader) - sizeof(DatagramKey);

    struct Slot {
        FragmentHeader header;  // `detail` is the size
        std::byte payload[kPayload + sizeof(DatagramKey)];
    };

    // `spare` counts the slots that the worker's senders may still take.
    ShortSlots(uint32_t& spare, uint64_t& rail_bytes) : rail_bytes(rail_bytes), spare_(spare) {
        spare_ -= count();
    }
    ShortSlots(const ShortSlots&) = delete;
    ShortSlots& operator=(const ShortSlots&) = delete;
    ~ShortSlots() { spare_ += count(); }

    Slot& operator[](uint32_t sequence) { return slots_[sequence & mask_]; }
    uint32_t count() const { return mask_ + 1; }

    // Doubles them, if that leaves `reserve` spare. Both halves start as copies of the old slots,
    // so every number finds its message.
    void grow(uint32_t reserve) {
        if (spare_ < reserve + count()) return;
        spare_ -= count();
        slots_.resize(size_t{2} * count());
        std::copy_n(slots_.begin(), count(), slots_.begin() + count());
        mask_ = slots_.size() - 1;
    }

    uint64_t& rail_bytes;  // the counter of the port that they leave by

private:
    uint32_t mask_ = kFewest - 1;
    std::vector<Slot> slots_{kFewest};
    uint32_t& spare_;
};

}  // namespace openib
