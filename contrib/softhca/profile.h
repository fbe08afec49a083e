// The devices that a process sees.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "contrib/softhca/port.h"
#include "contrib/softhca/queue_memory.h"

namespace softhca {

enum class Feature : uint8_t { kWorks, kAbsent, kFails };
enum class DisconnectEvent : uint8_t { kNormal, kEarly, kLate, kNever };

struct CmProfile {
    bool present = false;
    double lookup_failure_rate = 0;
    Duration accept_delay{};
    Duration timeout = 10s;
    DisconnectEvent disconnect_event = DisconnectEvent::kNormal;
    Duration late_disconnect_delay = 2s;
};

struct DeviceProfile {
    std::string name;
    uint64_t adapter = 0;  // the same for all who use this device on this host
    Transport transport = Transport::kInfiniBand;
    ibv_device_attr attr{};
    uint32_t max_inline = 512;
    bool ignores_inline = false;
    Duration command_time{};
    Duration register_time{};
    Duration register_page_time{};
    uint32_t adapter_qps = UINT32_MAX;
    uint32_t adapter_ahs = UINT32_MAX;
    QueueMemory queue_memory;
    int comp_vectors = 1;
    Feature dmabuf = Feature::kAbsent;
    uint64_t max_registered_bytes = UINT64_MAX;
    bool memlock_binds_root = false;
    bool memlock_per_context = false;
    bool in_order = false;
    bool adaptive_routing = false;
    bool solicited_arming = true;
    bool posts_after_error = true;
    uint32_t ece_options = 0;
    int open_error = 0;
    Feature ud = Feature::kWorks;
    Feature srq = Feature::kWorks;
    Feature atomics = Feature::kWorks;
    CmProfile cm;
    std::vector<Port> ports;
};

using Profile = std::vector<DeviceProfile>;

inline constexpr size_t kMaxProfileBytes = size_t{4} << 20U;
inline constexpr size_t kMaxProfileDevices = 4096;
inline constexpr std::string_view kDefaultProfile = "version = 1\n[device soft0]\n";

// Addresses that the text leaves out are derived from the host name. Errors name `origin`.
Profile parse_profile(std::string_view text, std::string_view origin);

}  // namespace softhca
