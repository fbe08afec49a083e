// Finds the machine's ports and opens those that the settings allow.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "btl_openib/base/config.h"
#include "btl_openib/base/host.h"
#include "btl_openib/fabric/port.h"

namespace openib {

struct Fabric {
    std::vector<std::unique_ptr<Device>> devices;  // only those with a port in use
    // Best first: the nearest adapters, and one port of each adapter before second ports.
    std::vector<Port> ports;
    // Ports that would be used but are down, and the unprobed devices that have no others. Their
    // indices follow those above.
    std::vector<Port> dormant_ports;
    std::vector<std::unique_ptr<Device>> dormant_devices;
    // One line for each device or port left out: its name, why, and what to do.
    std::vector<std::string> left_out;
    // Something was left out through a fault, such as a device that cannot be opened.
    bool faulty = false;

    // The parameters' values, or else the INI files'.
    ReceiveLayout receives;
    bool use_rings = true;
};

// Finds the limits of a device that is about to be used. Throws std::system_error.
void probe(Device& device, const Config& config);

// Throws Error for settings that are malformed or contradict each other.
Fabric open_fabric(const Config& config, Log& log);

}  // namespace openib
