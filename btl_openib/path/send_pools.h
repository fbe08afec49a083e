// Registered buffers to send from, in three sizes. The largest matches our receive buffers.
#pragma once

#include <array>

#include "btl_openib/memory/budget.h"
#include "btl_openib/memory/buffer_pool.h"
#include "btl_openib/path/wire.h"

namespace openib {

class SendPools {
public:
    static constexpr uint32_t kSmallPayload = 512 - sizeof(FragmentHeader);

    SendPools(const MemoryBudget& budget, size_t max_buffers)
        : pools_{make(budget, max_buffers, kSmallPayload),
                 make(budget, max_buffers, std::min(budget.receive_payload, 2048U + 112U)),
                 make(budget, max_buffers, budget.receive_payload)} {}

    // Buffers hold a fragment header and then the payload.
    static uint32_t buffer_size(uint32_t payload) {
        return (sizeof(FragmentHeader) + payload + 63) & ~63U;
    }

    std::span<BufferPool> all() { return pools_; }
    BufferPool& small() { return pools_.front(); }
    BufferPool& large() { return pools_.back(); }
    size_t largest_payload() const { return pools_.back().buffer_size() - sizeof(FragmentHeader); }

    // `payload` must not exceed the largest.
    BufferPool& for_payload(size_t payload) {
        const size_t size = sizeof(FragmentHeader) + payload;
        return pools_[(size > pools_[0].buffer_size()) + (size > pools_[1].buffer_size())];
    }

    Buffer* take(size_t payload) {
        if (Buffer* buffer = for_payload(payload).take()) [[likely]]
            return buffer;
        ran_short = true;
        return large().free() != 0 ? large().take() : nullptr;
    }

    // A pool should grow, and the buffers that are kept for replay should be acknowledged.
    bool ran_short = false;

private:
    static BufferPool make(const MemoryBudget& budget, size_t max_buffers, uint32_t payload) {
        constexpr size_t kFewest = 4;
        const uint32_t size = buffer_size(payload);
        const size_t cap =
            std::min(budget.bytes_per_send_pool / size, max_buffers ? max_buffers : SIZE_MAX);
        return {size, std::max(cap, kFewest), kGetDestination};
    }

    std::array<BufferPool, 3> pools_;
};

inline std::byte* payload_of(const Buffer& buffer) { return buffer.data + sizeof(FragmentHeader); }

inline FragmentHeader& header_of(const Buffer& buffer) {
    return *reinterpret_cast<FragmentHeader*>(buffer.data);
}

}  // namespace openib
