// Shares out all that the process pins, queues included, and the adapter's queue pairs and regions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "btl_openib/base/config.h"
#include "btl_openib/base/error.h"
#include "btl_openib/memory/registration_cache.h"

namespace openib {

// Per adapter.
inline constexpr size_t kLeastPinnableBytes = size_t{256} << 10;
// The receives that every link has. Fewer would leave few credits for data beside the reserved.
inline constexpr uint32_t kLeastReceives = 6;

// What the budget depends on, apart from the settings. Limits are those of the poorest adapter.
struct Circumstances {
    size_t pinnable = SIZE_MAX;
    size_t devices = 1;
    size_t ports = 1;
    uint32_t job_size = 1;
    uint32_t local_size = 1;
    uint32_t max_queue_pairs = 0;
    uint32_t max_regions = 0;
    uint32_t max_inline = 0;
    uint32_t mtu_bytes = 0;  // the largest of the ports'
    bool datagrams = false;  // the best port has a UD queue pair
    bool shared_receives = false;
    ReceiveLayout receives;
};

struct MemoryBudget {
    uint32_t link_cap = 0;
    uint32_t likely_links = 0;
    uint32_t send_depth = 0;

    uint32_t receive_payload = 0;
    uint32_t shared_receives_at_first = 0;
    uint32_t shared_receives_at_most = 0;
    uint32_t receives_per_link = 0;  // where there is no shared queue

    uint32_t datagram_size = 0;  // 0: datagrams carry handshakes only
    uint32_t datagram_sends = 0;
    uint32_t datagram_receives = 0;
    bool inline_datagrams = false;  // there is room for the larger send queue

    uint32_t local_size = 1;  // the ranks that share each adapter's address handles

    size_t bytes_per_send_pool = 0;
    size_t ring_bytes = 0;  // for our rings, and as much again for mirrors of the peers'
    RegistrationCache::Limits cache;
};

// The memlock limit, after raising it as far as is allowed. SIZE_MAX if none applies.
size_t pinnable_bytes();

// Throws Error, with the limit, the need and the fix, if too little can be pinned.
MemoryBudget plan_memory(const Config& config, const Circumstances& given);

// Verbs does not say what a queue pins. These are upper bounds for mlx5 and mlx4, the largest.
size_t send_queue_bytes(uint32_t depth, uint32_t max_inline);
size_t receive_queue_bytes(uint32_t depth);
size_t completion_queue_bytes(uint32_t depth);

enum class Resource : uint8_t { kQueuePair, kCompletionQueue, kRegion };

// Names the limits that can lie behind this errno value, with the remedy.
std::string explain_refusal(Resource resource, int code);

}  // namespace openib
