// Every setting of the engine, as plain values. The defaults here are the product's defaults.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "btl_openib/base/backend.h"

namespace openib {

// Ways to carry a handshake. The values are bits in the address card.
enum class CarrierKind : uint8_t { kDatagram = 1, kRdmacm = 2, kNameService = 4 };

enum class DeviceType : uint8_t { kAll, kInfiniBand, kIwarp };

// Where receives are posted. A size or count of 0 leaves the choice to the engine.
struct ReceiveLayout {
    bool shared = true;
    uint32_t payload_size = 0;
    uint32_t count = 0;
    uint32_t initial_count = 0;
};

// Which ports to use and how to address them. Lists and names are as the user typed them.
struct FabricConfig {
    std::string if_include;
    std::string if_exclude;
    std::string ipaddr_include;
    std::string ipaddr_exclude;
    std::string device_param_files;
    std::string gid;         // a table index, an interface name or a network; empty chooses
    std::string gpu_folder;  // in sysfs; adapters near it come first among equals
    DeviceType device_type = DeviceType::kAll;
    bool allow_ib = true;
    bool ignore_locality = false;
    bool allow_different_subnets = false;
    bool warn_nonexistent_if = true;
    uint32_t max_ports = 0;  // 0 is no cap
    uint16_t pkey = 0;       // 0 chooses
    uint32_t mtu_bytes = 0;  // 0 takes the port's
    int fork_support = -1;   // -1 try, 0 off, 1 required
};

// The inline size to ask a device for, unless a parameter or an INI file gives one. A write of this
// size just fills a BlueFlame buffer, beyond which an mlx5 adapter has to fetch the request.
inline constexpr uint32_t kDefaultInline = 220;

struct QueuePairConfig {
    uint8_t service_level = 0;
    std::optional<uint8_t> traffic_class;  // unset takes the port's
    uint8_t ack_timeout = 18;
    uint8_t retry_count = 7;
    uint8_t rnr_retry = 7;
    uint8_t min_rnr_timer = 12;
    uint8_t reads_in_flight = 16;
    uint32_t send_depth = 0;             // 0 leaves it to the memory budget
    uint32_t cq_size = 0;                // the least
    std::optional<uint32_t> max_inline;  // unset takes the INI value, or probes
    Backend fastest_backend = Backend::kDirect;
};

struct CarrierConfig {
    // 0 bars the carrier; a pair uses the highest that both have.
    uint8_t datagram_priority = 63;
    uint8_t rdmacm_priority = 30;
    uint8_t name_service_priority = 1;
    bool has_name_service = true;
    std::chrono::microseconds datagram_resend{500'000};
    uint32_t datagram_attempts = 25;
    uint32_t datagram_receives = 128;
    uint16_t rdmacm_port = 0;
    std::chrono::milliseconds rdmacm_resolve_timeout{30'000};
};

// Datagrams to and from a peer before it is worth a link.
inline constexpr uint32_t kDefaultPromotionThreshold = 64;

struct Config {
    FabricConfig fabric;
    QueuePairConfig queue_pair;
    CarrierConfig carriers;

    std::optional<ReceiveLayout> receives;  // unset takes the INI value, or the default
    bool grow_shared_receives = true;
    std::optional<bool> use_rings;  // unset takes the INI value, or on
    uint32_t ring_threshold = 16;
    uint32_t max_rings = 16;
    uint32_t ring_slots = 128;
    bool coalesce = true;
    uint32_t max_pool_buffers = 0;  // per send pool; 0 leaves it to the memory budget

    bool cache_registrations = true;
    bool read_large_messages = true;  // by RDMA, under the MTL
    size_t max_cached_bytes = 0;      // 0 leaves it to the memory budget
    bool require_pinnable_memory = false;
    bool relaxed_ordering = true;

    uint32_t max_links = 0;             // 0 chooses; the adapter and the memory budget can lower it
    std::optional<bool> use_datagrams;  // unset: if the job has more peers than links
    uint32_t promotion_threshold = kDefaultPromotionThreshold;
    std::chrono::milliseconds idle_link_timeout{60'000};

    uint32_t max_rails = 4;
    uint32_t queue_pairs_per_rail = 0;  // 0 chooses by the port
    size_t stripe_threshold = size_t{128} << 10;
    size_t max_rdma_size = 0;  // 0 takes the port's largest message

    bool failover = true;
    bool wait_for_stopped = true;  // needs a launcher that reports deaths
    // For these two, and the idle link timeout, 0 is no limit.
    std::chrono::milliseconds link_timeout{8'000};
    std::chrono::milliseconds reconnect_timeout{60'000};
    std::chrono::milliseconds close_timeout{10'000};
};

}  // namespace openib
