// Device INI files, which override what the engine would choose for a vendor and part.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "btl_openib/base/config.h"
#include "btl_openib/base/host.h"

namespace openib {

struct DeviceSettings {
    std::optional<uint32_t> mtu_bytes;
    std::optional<uint32_t> max_inline;
    std::optional<bool> use_rings;
    std::optional<bool> ignore;
    std::optional<ReceiveLayout> receives;
};

struct DeviceSection {
    size_t line = 0;
    std::vector<uint32_t> vendors;
    std::vector<uint32_t> parts;
    DeviceSettings settings;
};

// The file that Open MPI 4.1 ships has 12 KiB.
inline constexpr size_t kLargestDeviceFile = size_t{1} << 20;

// Throws Error naming the file, the line and the bad field. Unknown keys are only reported.
std::vector<DeviceSection> parse_device_file(std::string_view text, std::string_view file_name,
                                             Log& log);

// `paths` is a colon-separated list, read in order. A file that cannot be read is only reported.
std::vector<DeviceSection> read_device_files(std::string_view paths, Log& log);

// Later sections override earlier ones key by key; vendor 0, part 0 supplies fallbacks.
DeviceSettings settings_for(const std::vector<DeviceSection>& sections, uint32_t vendor,
                            uint32_t part);

}  // namespace openib
