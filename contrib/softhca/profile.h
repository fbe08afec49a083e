// The devices that a process sees.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "contrib/softhca/port.h"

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
    Transport transport = Transport::kInfiniBand;
    ibv_device_attr attr{};
    uint32_t max_inline = 512;
    uint64_t max_registered_bytes = UINT64_MAX;
    bool memlock_binds_root = false;
    bool in_order = false;
    int open_error = 0;
    Feature ud = Feature::kWorks;
    Feature srq = Feature::kWorks;
    Feature atomics = Feature::kWorks;
    CmProfile cm;
    std::vector<Port> ports;
};

using Profile = std::vector<DeviceProfile>;

inline constexpr std::string_view kDefaultProfile = "version = 1\n[device soft0]\n";

// Addresses that the text leaves out are derived from the host name. Errors name `origin`.
Profile parse_profile(std::string_view text, std::string_view origin);

}  // namespace softhca
