#include "btl_openib/fabric/gid_table.h"

#include <ifaddrs.h>
#include <net/ethernet.h>
#include <netinet/in.h>
#include <netpacket/packet.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "btl_openib/fabric/address.h"
#include "btl_openib/verbs/handles.h"

namespace openib {
namespace {

// An address vector has one byte for the index.
constexpr int kUsableSlots = 256;
constexpr uint8_t kAssumedIpv4Prefix = kIpv4MappedBits + 24;

struct Interface {
    std::string name;
    uint32_t index = 0;
    std::array<uint8_t, ETH_ALEN> mac{};
    std::vector<Network> addresses;
};

Network network_of(const ifaddrs& entry) {
    Gid mask = gid_of(*entry.ifa_netmask);
    if (entry.ifa_addr->sa_family == AF_INET) std::fill_n(mask.begin(), kIpv4MappedBits / 8, 0xff);
    int bits = 0;
    for (const uint8_t byte : mask) bits += std::popcount(byte);
    return {gid_of(*entry.ifa_addr), static_cast<uint8_t>(bits)};
}

std::vector<Interface> read_interfaces() {
    ifaddrs* first = nullptr;
    if (getifaddrs(&first) != 0) return {};
    const Handle<ifaddrs, freeifaddrs> list(first);

    std::vector<Interface> interfaces;
    for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
        if (!entry->ifa_addr) continue;
        // An alias such as eth0:1 belongs to eth0.
        const std::string name(entry->ifa_name, std::strcspn(entry->ifa_name, ":"));
        auto known = std::find_if(interfaces.begin(), interfaces.end(),
                                  [&](const Interface& other) { return other.name == name; });
        Interface& interface = known == interfaces.end() ? interfaces.emplace_back() : *known;
        interface.name = name;

        const int family = entry->ifa_addr->sa_family;
        if (family == AF_PACKET) {
            const auto* link = reinterpret_cast<const sockaddr_ll*>(entry->ifa_addr);
            interface.index = static_cast<uint32_t>(link->sll_ifindex);
            if (link->sll_halen == ETH_ALEN)
                std::copy_n(link->sll_addr, ETH_ALEN, interface.mac.begin());
        } else if ((family == AF_INET || family == AF_INET6) && entry->ifa_netmask) {
            interface.addresses.push_back(network_of(*entry));
        }
    }
    return interfaces;
}

bool is_zero(uint8_t byte) { return byte == 0; }

// Unused InfiniBand slots keep the subnet prefix, and some RoCE drivers leave fe80:: in theirs.
bool is_hole(const Gid& gid, LinkLayer link_layer) {
    const bool only_prefix = link_layer == LinkLayer::kInfiniBand || is_link_local(gid);
    return std::all_of(gid.begin() + (only_prefix ? 8 : 0), gid.end(), is_zero);
}

// An iWARP GID is as a rule a MAC address followed by zeros.
bool holds_mac(const Gid& gid) { return std::all_of(gid.begin() + ETH_ALEN, gid.end(), is_zero); }

AddressKind kind_of(const ibv_gid_entry& entry, LinkLayer link_layer) {
    if (link_layer == LinkLayer::kInfiniBand) return AddressKind::kInfiniBand;
    if (link_layer == LinkLayer::kIwarp) return AddressKind::kIwarp;
    return entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? AddressKind::kRoceV2 : AddressKind::kRoceV1;
}

void add_netdev_details(LocalAddress& local, const std::vector<Interface>& interfaces) {
    if (is_ipv4(local.address.gid)) local.address.prefix_bits = kAssumedIpv4Prefix;
    for (const Interface& interface : interfaces) {
        if (local.interface != 0 && local.interface != interface.index) continue;
        if (local.interface != 0) local.interface_name = interface.name;
        for (const Network& network : interface.addresses) {
            if (network.address != local.address.gid) continue;
            local.address.prefix_bits = network.prefix_bits;
            local.interface_name = interface.name;
        }
    }
}

// VLANs and bonds over the netdev share its MAC address, and iWARP connects through them too.
void add_netdev_addresses(std::vector<LocalAddress>& found, const LocalAddress& slot,
                          const std::vector<Interface>& interfaces) {
    for (const Interface& interface : interfaces) {
        const bool same_mac =
            !std::all_of(interface.mac.begin(), interface.mac.end(), is_zero) &&
            std::equal(interface.mac.begin(), interface.mac.end(), slot.address.gid.begin());
        if (!same_mac && (slot.interface == 0 || slot.interface != interface.index)) continue;
        for (const Network& network : interface.addresses)
            found.push_back({{network.address, AddressKind::kIwarp, network.prefix_bits},
                             slot.gid_index,
                             interface.index,
                             interface.name});
    }
}

}  // namespace

std::vector<LocalAddress> read_addresses(ibv_context* context, uint8_t port, LinkLayer link_layer,
                                         int table_length) {
    const bool ethernet = link_layer != LinkLayer::kInfiniBand;
    const auto interfaces = ethernet ? read_interfaces() : std::vector<Interface>{};
    std::vector<LocalAddress> found;
    for (int index = 0; index < std::min(table_length, kUsableSlots); ++index) {
        ibv_gid_entry entry{};
        if (ibv_query_gid_ex(context, port, index, &entry, 0) != 0) continue;
        LocalAddress slot;
        slot.address.gid = std::bit_cast<Gid>(entry.gid);
        slot.address.kind = kind_of(entry, link_layer);
        slot.gid_index = static_cast<uint8_t>(index);
        slot.interface = entry.ndev_ifindex;

        if (link_layer == LinkLayer::kIwarp && holds_mac(slot.address.gid)) {
            add_netdev_addresses(found, slot, interfaces);
        } else if (!is_hole(slot.address.gid, link_layer)) {
            if (ethernet) add_netdev_details(slot, interfaces);
            found.push_back(slot);
        }
    }
    return found;
}

}  // namespace openib
