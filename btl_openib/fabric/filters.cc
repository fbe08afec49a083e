#include "btl_openib/fabric/filters.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "btl_openib/base/error.h"
#include "btl_openib/base/text.h"

namespace openib {
namespace {

// Lower is better: what can be routed, then what stays on the link.
int rank_of(const LocalAddress& local) {
    const PortAddress& address = local.address;
    if (address.kind == AddressKind::kInfiniBand) return 0;
    if (address.kind == AddressKind::kRoceV1) return is_link_local(address.gid) ? 3 : 4;
    if (is_link_local(address.gid)) return 2;
    return is_ipv4(address.gid) ? 0 : 1;
}

}  // namespace

FilterList::FilterList(const char* stem, std::string_view include, std::string_view exclude)
    : stem_(stem), including_(!split_list(include).empty()) {
    if (including_ && !split_list(exclude).empty())
        throw Error(fmt::format(
            "btl_openib_{0}_include ({1}) and btl_openib_{0}_exclude ({2}) are both set. "
            "Keep one of them.",
            stem, quote(include), quote(exclude)));
    for (const std::string& text : split_list(including_ ? include : exclude))
        entries_.push_back({text});
}

std::string FilterList::parameter() const {
    return fmt::format("btl_openib_{}_{}", stem_, including_ ? "include" : "exclude");
}

std::vector<std::string> FilterList::unmatched() const {
    std::vector<std::string> texts;
    for (const Entry& entry : entries_)
        if (!entry.matched) texts.push_back(entry.text);
    return texts;
}

PortFilter::PortFilter(const FabricConfig& config)
    : FilterList("if", config.if_include, config.if_exclude) {
    for (Entry& entry : entries_) {
        const auto fields = split_fields(entry.text, ':');
        const uint64_t port = fields.size() == 2 ? parse_decimal(fields[1]).value_or(0) : 0;
        if (fields[0].empty() || (fields.size() > 1 && (port == 0 || port > UINT8_MAX)))
            throw Error(fmt::format(
                "{}: {} is not DEVICE or DEVICE:PORT, such as mlx5_0:1. Ports count from 1.",
                parameter(), quote(entry.text)));
        entry.device = fields[0];
        entry.port = static_cast<uint8_t>(port);
    }
}

bool PortFilter::allows_device(std::string_view device) {
    bool named = false;
    bool whole = false;
    for (Entry& entry : entries_) {
        if (!equal_ignoring_case(entry.device, device)) continue;
        named = true;
        if (entry.port == 0) whole = entry.matched = true;
    }
    return including_ ? named : !whole;
}

bool PortFilter::allows_port(std::string_view device, uint8_t port) {
    bool named = false;
    for (Entry& entry : entries_)
        if (equal_ignoring_case(entry.device, device) && (entry.port == 0 || entry.port == port))
            named = entry.matched = true;
    return named == including_;
}

void PortFilter::assume_ports_exist(std::string_view device) {
    for (Entry& entry : entries_)
        if (equal_ignoring_case(entry.device, device)) entry.matched = true;
}

AddressFilter::AddressFilter(const FabricConfig& config)
    : FilterList("ipaddr", config.ipaddr_include, config.ipaddr_exclude) {
    for (Entry& entry : entries_) {
        const auto network = parse_network(entry.text);
        if (!network)
            throw Error(fmt::format("{}: {} is not a network such as 10.1.0.0/16 or fd00::/64.",
                                    parameter(), quote(entry.text)));
        entry.network = *network;
    }

    const std::string_view gid = bare_value(config.gid);
    if (gid.empty() || gid == "-1") return;
    const auto index = parse_integer(gid);
    gid_network_ = parse_network(gid);
    if (gid_network_) return;
    if (index && *index >= 0 && *index <= UINT8_MAX)
        gid_index_ = static_cast<uint8_t>(*index);
    else if (std::isalpha(static_cast<unsigned char>(gid.front())) &&
             gid.find_first_of("/:, \t") == std::string_view::npos)
        gid_interface_ = gid;
    else
        throw Error(fmt::format(
            "btl_openib_gid_index: {} is not an index from 0 to 255, an interface name or a "
            "network such as 10.1.0.0/16. Unset it to have the GID chosen for each peer.",
            quote(gid)));
}

std::vector<LocalAddress> AddressFilter::choose(std::vector<LocalAddress> addresses) {
    if (addresses.empty()) return addresses;
    const bool infiniband = addresses.front().address.kind == AddressKind::kInfiniBand;
    if (!infiniband) apply_networks(addresses);
    std::erase_if(addresses, [this](const auto& local) { return !fits_gid_setting(local); });
    std::stable_sort(addresses.begin(), addresses.end(),
                     [](const auto& a, const auto& b) { return rank_of(a) < rank_of(b); });
    // An InfiniBand port's further GIDs are aliases that reach nothing more.
    addresses.resize(std::min(addresses.size(), infiniband ? 1 : kMaxAddressesPerPort));
    return addresses;
}

void AddressFilter::apply_networks(std::vector<LocalAddress>& addresses) {
    const size_t removed = std::erase_if(addresses, [this](const LocalAddress& local) {
        bool named = false;
        for (Entry& entry : entries_)
            if (entry.network.contains(local.address.gid)) named = entry.matched = true;
        return named != including_;
    });
    // Otherwise the excluded network's wire would still be used, under another name.
    if (!including_ && removed != 0)
        std::erase_if(addresses,
                      [](const auto& local) { return is_link_local(local.address.gid); });
}

bool AddressFilter::fits_gid_setting(const LocalAddress& local) const {
    const AddressKind kind = local.address.kind;
    if (gid_index_) return kind == AddressKind::kIwarp || local.gid_index == *gid_index_;
    if (kind == AddressKind::kInfiniBand) return true;
    if (gid_network_) return gid_network_->contains(local.address.gid);
    return gid_interface_.empty() || equal_ignoring_case(local.interface_name, gid_interface_);
}

}  // namespace openib
