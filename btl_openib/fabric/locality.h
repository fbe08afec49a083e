#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "btl_openib/verbs/device.h"

namespace openib {

// The NUMA node that the adapter is attached to, if the kernel knows.
std::optional<unsigned> numa_node_of(const Device& device);

// For each node, how far it is from the CPUs that this process may run on; only the order means
// anything. An unknown node counts as near. Leaves binding and memory policy alone.
std::vector<uint64_t> distances_to(const std::vector<std::optional<unsigned>>& nodes);

}  // namespace openib
