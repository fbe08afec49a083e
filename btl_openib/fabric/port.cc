#include "btl_openib/fabric/port.h"

#include <endian.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <fstream>

#include "btl_openib/base/text.h"
#include "btl_openib/fabric/filters.h"
#include "btl_openib/fabric/gid_table.h"

namespace openib {
namespace {

constexpr uint16_t kDefaultPkey = 0xffff;
constexpr uint16_t kHolesThatEndPkeys = 2;

// Verbs gives a lane's speed and the number of lanes as one bit each, in these orders.
constexpr std::array<uint32_t, 9> kLaneMegabits{2'500,  5'000,  10'000,  10'000, 14'000,
                                                25'000, 50'000, 100'000, 200'000};
constexpr std::array<uint32_t, 5> kLaneCounts{1, 4, 8, 12, 2};

uint32_t value_of_bit(uint32_t code, std::span<const uint32_t> values, uint32_t if_unknown) {
    const size_t bit = std::countr_zero(code);
    return std::has_single_bit(code) && bit < values.size() ? values[bit] : if_unknown;
}

// XDR's code needs a wider field, which libibverbs has had since release 49.
template <class Attributes>
uint32_t speed_code_of(const Attributes& port) {
    if constexpr (requires { port.active_speed_ex; }) {
        if (port.active_speed_ex != 0) return port.active_speed_ex;
    }
    return port.active_speed;
}

uint8_t capped_mtu(ibv_mtu active, uint32_t cap_bytes) {
    auto mtu = static_cast<uint8_t>(std::clamp<int>(active, IBV_MTU_256, IBV_MTU_4096));
    while (cap_bytes != 0 && mtu > IBV_MTU_256 && mtu_bytes(mtu) > cap_bytes) --mtu;
    return mtu;
}

void refresh_addresses(Port& port, const FabricConfig& config) {
    const auto chosen = AddressFilter(config).choose(
        read_addresses(port.device->context.get(), port.number, port.card.link_layer,
                       port.attributes.gid_tbl_len));
    std::vector<PortAddress> addresses;
    port.gid_indices.clear();
    for (const LocalAddress& local : chosen) {
        PortAddress& address = addresses.emplace_back(local.address);
        for (const PortAddress& before : port.card.addresses)
            if (before.gid == address.gid && before.kind == address.kind)
                address.listening_port = before.listening_port;
        port.gid_indices.push_back(local.gid_index);
    }
    port.card.addresses = std::move(addresses);
}

void refresh_pkeys(Port& port, uint16_t wanted) {
    struct Slot {
        uint16_t pkey;
        uint16_t index;
    };
    std::vector<Slot> slots;
    // Each query is a firmware command, and subnet managers fill the table from its start. So the
    // rest is read only while nothing usable has been found. iWARP has no partitions.
    bool usable = false;
    for (uint16_t i = 0, holes = 0; !port.device->iwarp && i < port.attributes.pkey_tbl_len &&
                                    (!usable || holes < kHolesThatEndPkeys);
         ++i) {
        __be16 raw = 0;
        const bool read = ibv_query_pkey(port.device->context.get(), port.number, i, &raw) == 0;
        const uint16_t pkey = read ? be16toh(raw) : 0;
        holes = partition_of(pkey) == 0 ? holes + 1 : 0;
        if (holes != 0) continue;
        slots.push_back({pkey, i});
        usable = usable || (wanted != 0 ? partition_of(pkey) == wanted : pkey & kFullMember);
    }
    if (slots.empty() && port.card.link_layer != LinkLayer::kInfiniBand)
        slots.push_back({kDefaultPkey, 0});
    std::stable_partition(slots.begin(), slots.end(),
                          [](const Slot& slot) { return slot.pkey & kFullMember; });

    port.card.pkeys.clear();
    port.pkey_indices.clear();
    for (const Slot& slot : slots) {
        if (wanted != 0 && !port.device->iwarp && partition_of(slot.pkey) != wanted) continue;
        if (port.pkey_index(slot.pkey) || port.card.pkeys.size() == kMaxPkeysPerPort) continue;
        port.card.pkeys.push_back(slot.pkey);
        port.pkey_indices.push_back(slot.index);
    }
}

// The number that follows `label` at the start of the file.
std::optional<uint8_t> read_traffic_class(const std::string& path, std::string_view label) {
    std::ifstream file(path);
    std::string start(label.size(), ' ');
    int value = 0;
    file.read(start.data(), std::ssize(start)) >> value;
    if (!file || start != label || value < 0 || value > UINT8_MAX) return std::nullopt;
    return value;
}

}  // namespace

uint8_t site_traffic_class(const std::string& adapter_folder, const std::string& rdmacm_folder,
                           unsigned port) {
    const auto global = read_traffic_class(
        fmt::format("{}/tc/{}/traffic_class", adapter_folder, port), "Global tclass=");
    if (global) return *global;
    return read_traffic_class(fmt::format("{}/ports/{}/default_roce_tos", rdmacm_folder, port), "")
        .value_or(0);
}

// One queue pair reads about 280 Gb/s at the most, and stays on one member of a bond, whose speed
// some kernels report as that member's. Many processes fill a port together.
uint8_t queue_pairs_to_fill(const CardPort& port, size_t processes_per_port) {
    constexpr uint32_t kMegabitsPerQueuePair = 200'000;
    constexpr size_t kManyProcesses = 16;
    if (processes_per_port >= kManyProcesses) return 1;
    const uint32_t least = port.name.find("_bond") != std::string::npos ? 2 : 1;
    return std::clamp<uint32_t>(port.megabits / kMegabitsPerQueuePair, least,
                                kMaxQueuePairsPerRail);
}

void Port::refresh(const FabricConfig& config) {
    DataLock::forbid("ibv_query_port");
    card.name = fmt::format("{}:{}", printable(device->name), number);
    shown_name = {card.name};
    ibv_port_attr now{};
    active = false;
    if (ibv_query_port(device->context.get(), number, &now) != 0) return;
    attributes = now;
    active = now.state == IBV_PORT_ACTIVE || now.state == IBV_PORT_ACTIVE_DEFER;
    // Some iWARP drivers report no limit; a request's length has 31 bits.
    max_message = now.max_msg_sz == 0 ? 1U << 30 : std::min(now.max_msg_sz, 1U << 31);

    if (device->iwarp)
        card.link_layer = LinkLayer::kIwarp;
    else if (now.link_layer == IBV_LINK_LAYER_ETHERNET)
        card.link_layer = LinkLayer::kRoce;
    else
        card.link_layer = LinkLayer::kInfiniBand;
    const bool infiniband = card.link_layer == LinkLayer::kInfiniBand;
    card.lid = infiniband ? now.lid : 0;
    card.mtu = capped_mtu(now.active_mtu, mtu_cap_bytes);
    card.needs_grh = !infiniband || (now.flags & IBV_QPF_GRH_REQUIRED);
    card.megabits = value_of_bit(speed_code_of(now), kLaneMegabits, 10'000) *
                    value_of_bit(now.active_width, kLaneCounts, 1);
    if (!active) return;
    if (card.link_layer == LinkLayer::kRoce) {
        traffic_class = site_traffic_class(device->context->device->ibdev_path,
                                           "/sys/kernel/config/rdma_cm/" + device->name, number);
    }
    refresh_addresses(*this, config);
    refresh_pkeys(*this, partition_of(config.pkey));
}

std::optional<uint8_t> Port::gid_index(const Gid& gid, AddressKind kind) const {
    for (size_t i = 0; i < card.addresses.size(); ++i)
        if (card.addresses[i].gid == gid && card.addresses[i].kind == kind) return gid_indices[i];
    return std::nullopt;
}

std::optional<uint16_t> Port::pkey_index(uint16_t pkey) const {
    for (size_t i = 0; i < card.pkeys.size(); ++i)
        if (partition_of(card.pkeys[i]) == partition_of(pkey)) return pkey_indices[i];
    return std::nullopt;
}

status::Entries Port::status() {
    const auto row = status::kRow<Port>;
    return {text("name", row / &Port::shown_name), status::number("active", row / &Port::active),
            label("link_layer", row / &Port::card / &CardPort::link_layer,
                  {"InfiniBand", "RoCE", "iWARP"}),
            status::number("megabits", row / &Port::card / &CardPort::megabits)};
}

}  // namespace openib
