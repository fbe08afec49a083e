#include "btl_openib/fabric/paths.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>

#include "btl_openib/base/error.h"
#include "btl_openib/fabric/address.h"

namespace openib {
namespace {

// Each candidate that fails costs a time-out.
constexpr size_t kMaxAddressPairs = 24;
constexpr size_t kMaxCandidates = 32;
constexpr uint8_t kHopLimit = 64;

// How two addresses relate, best first.
enum class Reach : uint8_t {
    kInfiniBandSubnet,
    kIpv4Subnet,
    kIpv6Subnet,
    kIpv4Routed,
    kIpv6Routed,
    kLinkLocal,
    kRoceV1Subnet,
    kRoceV1LinkLocal,
    kOtherInfiniBandSubnet,
};

std::optional<Reach> reach_between(const PortAddress& a, const PortAddress& b,
                                   const FabricConfig& config) {
    if (a.kind != b.kind) return std::nullopt;
    const bool one_subnet =
        common_prefix_bits(a.gid, b.gid) >= std::max(a.prefix_bits, b.prefix_bits);
    if (a.kind == AddressKind::kInfiniBand) {
        if (one_subnet) return Reach::kInfiniBandSubnet;
        if (config.allow_different_subnets) return Reach::kOtherInfiniBandSubnet;
        return std::nullopt;
    }
    const bool ipv4 = is_ipv4(a.gid);
    const bool link_local = is_link_local(a.gid);
    if (ipv4 != is_ipv4(b.gid) || link_local != is_link_local(b.gid)) return std::nullopt;
    if (a.kind == AddressKind::kRoceV1) {
        if (link_local) return Reach::kRoceV1LinkLocal;
        if (one_subnet) return Reach::kRoceV1Subnet;
        return std::nullopt;
    }
    if (link_local) return Reach::kLinkLocal;
    if (one_subnet) return ipv4 ? Reach::kIpv4Subnet : Reach::kIpv6Subnet;
    return ipv4 ? Reach::kIpv4Routed : Reach::kIpv6Routed;
}

// The partition that stands earliest in both lists and has a full member.
std::optional<uint16_t> shared_partition(const CardPort& a, const CardPort& b) {
    std::optional<std::pair<size_t, uint16_t>> best;
    for (size_t i = 0; i < a.pkeys.size(); ++i) {
        for (size_t j = 0; j < b.pkeys.size(); ++j) {
            const std::pair choice(i + j, partition_of(a.pkeys[i]));
            const bool usable = choice.second == partition_of(b.pkeys[j]) &&
                                ((a.pkeys[i] | b.pkeys[j]) & kFullMember);
            if (usable && (!best || choice < *best)) best = choice;
        }
    }
    if (!best) return std::nullopt;
    return best->second;
}

// One address pair of one port pair.
struct AddressPair {
    Path path;
    Reach reach = Reach::kInfiniBandSubnet;
    int likeness = 0;                   // the bits that the two addresses have in common
    std::vector<CarrierKind> carriers;  // best first
};

// How far the best pair of ports got, which is what an explanation has to be about.
enum class Obstacle : uint8_t { kLinkLayer, kAddress, kPartition, kCarrier };

class Pairing {
public:
    Pairing(const Card& local, const Card& remote, const FabricConfig& config)
        : local_(local), remote_(remote), config_(config) {
        for (size_t i = 0; i < local.ports.size(); ++i)
            for (size_t j = 0; j < remote.ports.size(); ++j)
                pair_ports(static_cast<uint8_t>(i), static_cast<uint8_t>(j));
    }

    Obstacle obstacle() const { return obstacle_; }

    std::vector<AddressPair> best_first() const {
        // A port's place counts only ports that are reached alike, so that one which leads
        // elsewhere does not shift the pairs.
        std::map<Reach, std::pair<uint32_t, uint32_t>> ports_with;
        for (const AddressPair& pair : pairs_) {
            ports_with[pair.reach].first |= 1U << pair.path.local_port;
            ports_with[pair.reach].second |= 1U << pair.path.remote_port;
        }
        const auto order = [&](const AddressPair& pair) {
            const auto [locals, remotes] = ports_with.at(pair.reach);
            const int mine = std::popcount(locals & ((1U << pair.path.local_port) - 1));
            const int theirs = std::popcount(remotes & ((1U << pair.path.remote_port) - 1));
            return std::tuple(pair.reach, std::abs(mine - theirs), mine + theirs, mine);
        };
        std::vector<AddressPair> sorted = pairs_;
        std::sort(sorted.begin(), sorted.end(),
                  [&](const AddressPair& a, const AddressPair& b) { return order(a) < order(b); });
        return sorted;
    }

private:
    void reached(Obstacle obstacle) { obstacle_ = std::max(obstacle_, obstacle); }

    // Keeps one pair for each way in which the two ports relate.
    void pair_ports(uint8_t local_port, uint8_t remote_port) {
        const CardPort& mine = local_.ports[local_port];
        const CardPort& theirs = remote_.ports[remote_port];
        if (mine.link_layer != theirs.link_layer) return;
        reached(Obstacle::kAddress);
        const auto partition = shared_partition(mine, theirs);

        std::map<Reach, AddressPair> best;
        for (const PortAddress& from : mine.addresses) {
            for (const PortAddress& to : theirs.addresses) {
                const auto reach = reach_between(from, to, config_);
                if (!reach) continue;
                reached(partition ? Obstacle::kCarrier : Obstacle::kPartition);
                if (!partition) continue;
                AddressPair pair{.path = {.local_port = local_port,
                                          .remote_port = remote_port,
                                          .kind = from.kind,
                                          .local_gid = from.gid,
                                          .remote_gid = to.gid,
                                          .pkey = *partition,
                                          .mtu = std::min(mine.mtu, theirs.mtu),
                                          .global = mine.needs_grh || theirs.needs_grh ||
                                                    reach != Reach::kInfiniBandSubnet},
                                 .reach = *reach,
                                 .likeness = likeness(from.gid, to.gid),
                                 .carriers = shared_carriers(mine, from, theirs, to, *partition)};
                if (pair.carriers.empty()) continue;
                const auto known = best.find(*reach);
                if (known == best.end() || pair.likeness > known->second.likeness)
                    best[*reach] = std::move(pair);
            }
        }
        for (auto& [reach, pair] : best) pairs_.push_back(std::move(pair));
    }

    // An address that two hosts both hold, such as a container bridge's, does not join them.
    int likeness(const Gid& from, const Gid& to) const {
        if (from == to && local_.host != remote_.host) return -1;
        return static_cast<int>(common_prefix_bits(from, to));
    }

    std::vector<CarrierKind> shared_carriers(const CardPort& mine, const PortAddress& from,
                                             const CardPort& theirs, const PortAddress& to,
                                             uint16_t partition) const {
        std::multimap<uint8_t, CarrierKind, std::greater<>> ranked;
        const auto offer = [&](CarrierKind kind, uint8_t Card::*priority, bool possible) {
            if (possible && local_.*priority != 0 && remote_.*priority != 0)
                ranked.emplace(std::max(local_.*priority, remote_.*priority), kind);
        };
        const auto takes_datagrams = [partition](const CardPort& port) {
            return port.datagram_qpn != 0 && partition_of(port.pkeys.front()) == partition;
        };
        offer(CarrierKind::kDatagram, &Card::datagram_priority,
              takes_datagrams(mine) && takes_datagrams(theirs));
        offer(CarrierKind::kRdmacm, &Card::rdmacm_priority,
              from.listening_port != 0 && to.listening_port != 0);
        offer(CarrierKind::kNameService, &Card::name_service_priority,
              mine.link_layer != LinkLayer::kIwarp);

        std::vector<CarrierKind> carriers;
        for (const auto& [priority, kind] : ranked) carriers.push_back(kind);
        return carriers;
    }

    const Card& local_;
    const Card& remote_;
    const FabricConfig& config_;
    std::vector<AddressPair> pairs_;
    Obstacle obstacle_ = Obstacle::kLinkLayer;
};

// What orders two cards alike for all processes of their hosts.
auto identity_of(const Card& card) {
    std::vector<std::tuple<std::string, uint16_t, Gid>> ports;
    ports.reserve(card.ports.size());
    for (const CardPort& port : card.ports)
        ports.emplace_back(port.name, port.lid,
                           port.addresses.empty() ? Gid{} : port.addresses[0].gid);
    return std::pair(card.host, ports);
}

std::string list_ports(const Card& card, Obstacle obstacle) {
    std::vector<std::string> ports;
    for (const CardPort& port : card.ports) {
        std::vector<std::string> facts;
        if (obstacle == Obstacle::kAddress) {
            for (const PortAddress& address : port.addresses)
                facts.push_back(
                    fmt::format("{} {}", name_of(address.kind), format_address(address)));
        } else if (obstacle == Obstacle::kPartition) {
            for (const uint16_t pkey : port.pkeys) facts.push_back(fmt::format("{:#06x}", pkey));
        } else {
            facts.emplace_back(name_of(port.link_layer));
        }
        if (obstacle == Obstacle::kCarrier) {
            const bool listens = std::any_of(port.addresses.begin(), port.addresses.end(),
                                             [](const auto& a) { return a.listening_port != 0; });
            if (card.datagram_priority != 0 && port.datagram_qpn != 0)
                facts.emplace_back(name_of(CarrierKind::kDatagram));
            if (card.rdmacm_priority != 0 && listens)
                facts.emplace_back(name_of(CarrierKind::kRdmacm));
            if (card.name_service_priority != 0 && port.link_layer != LinkLayer::kIwarp)
                facts.emplace_back(name_of(CarrierKind::kNameService));
        }
        ports.push_back(fmt::format("{} ({})", port.name, fmt::join(facts, ", ")));
    }
    return fmt::format("{} has {}", card.host, fmt::join(ports, ", "));
}

}  // namespace

Path complete(Path path, CarrierKind carrier, const Card& remote) {
    const CardPort& port = remote.ports[path.remote_port];
    path.carrier = carrier;
    path.remote_lid = port.lid;
    path.remote_datagram_qpn = port.datagram_qpn;
    for (const PortAddress& address : port.addresses)
        if (address.gid == path.remote_gid && address.kind == path.kind)
            path.remote_listening_port = address.listening_port;
    return path;
}

std::vector<Path> candidate_paths(const Card& local, const Card& remote,
                                  const FabricConfig& config) {
    // Both ends pair from the same side, so that ties fall the same way.
    const bool swapped = identity_of(remote) < identity_of(local);
    auto pairs = Pairing(swapped ? remote : local, swapped ? local : remote, config).best_first();
    pairs.resize(std::min(pairs.size(), kMaxAddressPairs));
    for (AddressPair& pair : pairs) {
        if (!swapped) break;
        std::swap(pair.path.local_port, pair.path.remote_port);
        std::swap(pair.path.local_gid, pair.path.remote_gid);
    }

    std::vector<Path> paths;
    for (size_t choice = 0, added = 1; added != 0; ++choice) {
        added = 0;
        for (const AddressPair& pair : pairs) {
            if (choice >= pair.carriers.size() || paths.size() == kMaxCandidates) continue;
            paths.push_back(complete(pair.path, pair.carriers[choice], remote));
            ++added;
        }
    }
    return paths;
}

std::string explain_no_path(const Card& local, const Card& remote, const FabricConfig& config) {
    for (const Card* card : {&local, &remote})
        if (card->ports.empty())
            return fmt::format("{} has no usable port. Run openib_info there to see why.",
                               card->host);

    const Obstacle obstacle = Pairing(local, remote, config).obstacle();
    const std::string ports =
        fmt::format("{}; {}", list_ports(local, obstacle), list_ports(remote, obstacle));
    if (obstacle == Obstacle::kLinkLayer)
        return fmt::format(
            "the hosts share no link layer: {}. Allow the TCP BTL, or run on hosts of one kind.",
            ports);
    if (obstacle == Obstacle::kPartition)
        return fmt::format(
            "the ports share no partition key with a full member (bit 0x8000): {}. Check "
            "btl_openib_pkey and the subnet manager's partitions.",
            ports);
    if (obstacle == Obstacle::kCarrier)
        return fmt::format(
            "the ports share no connection method: {}. Unset btl_openib_cpc_include and "
            "btl_openib_cpc_exclude; iWARP needs rdmacm, and rdmacm needs an IP address.",
            ports);
    const bool infiniband = local.ports.front().link_layer == LinkLayer::kInfiniBand;
    return fmt::format("no two addresses can reach each other: {}. {}", ports,
                       infiniband ? "If a router joins these InfiniBand subnets, set "
                                    "btl_openib_allow_different_subnets to 1."
                                  : "Give both ports an address of one IP version, and check "
                                    "btl_openib_gid_index and the btl_openib_ipaddr filters.");
}

std::string describe(const Path& path) {
    const std::string lid =
        path.kind == AddressKind::kInfiniBand ? fmt::format(" (LID {})", path.remote_lid) : "";
    return fmt::format("{} {} to {}{}, MTU {}, pkey {:#06x}, carrier {}", name_of(path.kind),
                       format_gid(path.local_gid), format_gid(path.remote_gid), lid,
                       mtu_bytes(path.mtu), path.pkey, name_of(path.carrier));
}

ibv_ah_attr address_vector(const Port& port, const Path& path, const QueuePairConfig& config,
                           uint64_t link_id) {
    const auto gid_index = port.gid_index(path.local_gid, path.kind);
    if (!gid_index)
        throw Error(fmt::format("{} no longer has the address {}", port.card.name,
                                format_gid(path.local_gid)));
    ibv_ah_attr vector{};
    vector.port_num = port.number;
    vector.dlid = path.remote_lid;
    vector.sl = config.service_level;
    if (path.global) {
        vector.is_global = 1;
        vector.grh.dgid = std::bit_cast<ibv_gid>(path.remote_gid);
        vector.grh.sgid_index = *gid_index;
        vector.grh.hop_limit = kHopLimit;
        vector.grh.traffic_class = config.traffic_class.value_or(port.traffic_class);
        // The top bit keeps it from 0, which stands for none.
        if (path.kind == AddressKind::kRoceV2 && link_id != 0)
            vector.grh.flow_label = 1U << 19 | (link_id & kFlowBits) >> 1;
    }
    return vector;
}

}  // namespace openib
