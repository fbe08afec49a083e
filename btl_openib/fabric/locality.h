#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "btl_openib/verbs/device.h"

namespace openib {

// The NUMA node that the adapter is attached to, if the kernel knows.
std::optional<unsigned> numa_node_of(const Device& device);

// The adapter's PCI device in sysfs.
std::string pci_folder_of(const Device& device);

// How near two PCI devices are, given their folders in sysfs: 0 on different NUMA nodes, otherwise
// 1, and one more for each root complex and bridge that both lie behind.
unsigned pci_nearness(const std::string& one, const std::string& other);

// Whether their traffic can pass each other without entering a root complex.
bool share_a_pci_bridge(const std::string& one, const std::string& other);

// For each node, how far it is from the CPUs that this process may run on; only the order means
// anything. An unknown node counts as near. Leaves binding and memory policy alone.
std::vector<uint64_t> distances_to(const std::vector<std::optional<unsigned>>& nodes);

}  // namespace openib
