// What the channels and transfers of all peers share. Used under the engine's lock.
#pragma once

#include <array>

#include "btl_openib/base/agenda.h"
#include "btl_openib/channel/mailbox.h"
#include "btl_openib/channel/wire.h"
#include "btl_openib/connect/device_queues.h"

namespace openib {

// Registered buffers to send from, in three sizes. The largest matches our receive buffers.
class SendPools {
public:
    static constexpr uint32_t kSmallPayload = 512 - sizeof(FragmentHeader);

    SendPools(RegistrationCache& cache, const MemoryBudget& budget, size_t max_buffers)
        : pools_{make(cache, budget, max_buffers, kSmallPayload),
                 make(cache, budget, max_buffers, std::min(budget.receive_payload, 2048U + 112U)),
                 make(cache, budget, max_buffers, budget.receive_payload)} {}

    // Buffers hold a fragment header and then the payload.
    static uint32_t buffer_size(uint32_t payload) {
        return (sizeof(FragmentHeader) + payload + 63) & ~63U;
    }

    BufferPool& small() { return pools_.front(); }
    BufferPool& large() { return pools_.back(); }
    size_t largest_payload() const { return pools_.back().buffer_size() - sizeof(FragmentHeader); }

    // `payload` must not exceed the largest.
    BufferPool& for_payload(size_t payload) {
        const size_t size = sizeof(FragmentHeader) + payload;
        return pools_[(size > pools_[0].buffer_size()) + (size > pools_[1].buffer_size())];
    }

    Buffer* take(size_t payload) {
        Buffer* buffer = for_payload(payload).take();
        if (!buffer) buffer = large().take();
        starved = starved || !buffer;
        return buffer;
    }

    // Someone waits for a buffer, so those that are kept for replay should be acknowledged.
    bool starved = false;

private:
    static BufferPool make(RegistrationCache& cache, const MemoryBudget& budget, size_t max_buffers,
                           uint32_t payload) {
        constexpr size_t kFewest = 4;
        const uint32_t size = buffer_size(payload);
        const size_t cap =
            std::min(budget.bytes_per_send_pool / size, max_buffers ? max_buffers : SIZE_MAX);
        return {cache, size, std::max(cap, kFewest), kGetDestination};
    }

    std::array<BufferPool, 3> pools_;
};

struct Resources {
    const Config& config;
    Counters& counters;
    RegistrationCache& cache;
    SendPools& pools;
    Mailbox& mailbox;
    Agenda& agenda;
    const Slab& probe;  // a word that peers read to confirm their puts
    size_t most_rails;
    size_t spare_mirror_slots;           // what we can still afford for writing to peers' rings
    const DeviceQueues* atomic_adapter;  // null: atomics on this process are done in software
};

inline std::byte* payload_of(const Buffer& buffer) { return buffer.data + sizeof(FragmentHeader); }

}  // namespace openib
