#include "btl_openib/fabric/locality.h"

#include <fnmatch.h>
#include <hwloc.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>

namespace openib {
namespace {

using TopologyHandle = Handle<hwloc_topology, hwloc_topology_destroy>;
using BitmapHandle = Handle<hwloc_bitmap_s, hwloc_bitmap_free>;

// CPUs and NUMA nodes only: caches and the PCI tree are what makes a load slow.
TopologyHandle load_topology() {
    hwloc_topology_t raw = nullptr;
    if (hwloc_topology_init(&raw) != 0) return nullptr;
    TopologyHandle topology(raw);
    hwloc_topology_set_all_types_filter(raw, HWLOC_TYPE_FILTER_KEEP_NONE);
    // A node takes its CPUs from its parent; without groups, that would be the whole machine.
    hwloc_topology_set_type_filter(raw, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
    unsigned long flags = HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED;
#if HWLOC_API_VERSION >= 0x20500  // RHEL 8 and 9 have older ones
    flags |= HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING;
#endif
    hwloc_topology_set_flags(raw, flags);
    if (hwloc_topology_load(raw) != 0) return nullptr;
    return topology;
}

uint64_t distance_to(hwloc_topology_t topology, hwloc_const_cpuset_t cpus,
                     hwloc_distances_s* latencies, unsigned node) {
    hwloc_obj_t target = hwloc_get_numanode_obj_by_os_index(topology, node);
    if (!target || hwloc_bitmap_intersects(target->cpuset, cpus)) return 0;
    uint64_t least = std::numeric_limits<uint64_t>::max();
    for (unsigned i = 0; latencies && i < latencies->nbobjs; ++i) {
        hwloc_obj_t source = latencies->objs[i];
        hwloc_uint64_t there = 0;
        hwloc_uint64_t back = 0;
        if (source && hwloc_bitmap_intersects(source->cpuset, cpus) &&
            hwloc_distances_obj_pair_values(latencies, source, target, &there, &back) == 0)
            least = std::min<uint64_t>(least, there);
    }
    return least;
}

std::optional<unsigned> numa_node_in(const std::string& pci_folder) {
    std::ifstream file(pci_folder + "/numa_node");
    int node = -1;
    if (!(file >> node) || node < 0) return std::nullopt;
    return node;
}

constexpr const char* kPciRootName = "pci*:??";
constexpr const char* kPciDeviceName = "*:??:??.?";

// A device's real path names all that is above it, as in pci0000:3a/0000:3a:00.0/0000:3b:00.0.
unsigned count_shared_parents(const std::string& one, const std::string& other,
                              const char* pattern) {
    std::error_code unknown;
    const auto ours = std::filesystem::canonical(one, unknown).parent_path();
    const auto theirs = std::filesystem::canonical(other, unknown).parent_path();
    return std::count_if(ours.begin(), std::ranges::mismatch(ours, theirs).in1,
                         [&](const auto& name) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

}  // namespace

std::string pci_folder_of(const Device& device) {
    return std::string(device.context->device->ibdev_path) + "/device";
}

std::optional<unsigned> numa_node_of(const Device& device) {
    return numa_node_in(pci_folder_of(device));
}

unsigned pci_nearness(const std::string& one, const std::string& other) {
    const auto our_node = numa_node_in(one);
    const auto their_node = numa_node_in(other);
    if (our_node && their_node && our_node != their_node) return 0;
    return 1 + count_shared_parents(one, other, kPciRootName) +
           count_shared_parents(one, other, kPciDeviceName);
}

bool share_a_pci_bridge(const std::string& one, const std::string& other) {
    return count_shared_parents(one, other, kPciDeviceName) != 0;
}

std::vector<uint64_t> distances_to(const std::vector<std::optional<unsigned>>& nodes) {
    std::vector<uint64_t> distances(nodes.size());
    if (std::adjacent_find(nodes.begin(), nodes.end(), std::not_equal_to<>()) == nodes.end())
        return distances;
    const TopologyHandle topology = load_topology();
    const BitmapHandle cpus(hwloc_bitmap_alloc());
    if (!topology || !cpus ||
        hwloc_get_cpubind(topology.get(), cpus.get(), HWLOC_CPUBIND_THREAD) != 0)
        return distances;

    hwloc_distances_s* latencies = nullptr;
    unsigned count = 1;
    hwloc_distances_get_by_type(topology.get(), HWLOC_OBJ_NUMANODE, &count, &latencies,
                                HWLOC_DISTANCES_KIND_MEANS_LATENCY, 0);
    for (size_t i = 0; i < nodes.size(); ++i)
        if (const auto node = nodes[i])
            distances[i] = distance_to(topology.get(), cpus.get(), latencies, *node);
    if (latencies) hwloc_distances_release(topology.get(), latencies);
    return distances;
}

}  // namespace openib
