// Shares out the memory that the process may pin.
#pragma once

#include <cstddef>
#include <cstdint>

#include "btl_openib/base/config.h"
#include "btl_openib/memory/registration_cache.h"

namespace openib {

// Per adapter.
inline constexpr size_t kLeastPinnableBytes = size_t{256} << 10;
// Fewer would leave no credits for data beside the reserved ones.
inline constexpr uint32_t kLeastReceives = 6;

struct MemoryBudget {
    uint32_t receive_payload = 0;
    uint32_t shared_receives_at_first = 0;
    uint32_t shared_receives_at_most = 0;
    uint32_t receives_per_link = 0;  // where there is no shared queue
    uint32_t datagram_receives = 0;
    size_t bytes_per_send_pool = 0;
    size_t ring_bytes = 0;
    RegistrationCache::Limits cache;
};

// The memlock limit, after raising it as far as is allowed. SIZE_MAX if none applies.
size_t pinnable_bytes();

// Throws Error, with the limit, the need and the fix, if `pinnable` is too little.
MemoryBudget plan_memory(const Config& config, const ReceiveLayout& layout, bool all_shared,
                         size_t devices, size_t pinnable);

}  // namespace openib
