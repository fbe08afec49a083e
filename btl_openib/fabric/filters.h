// The parameters that select devices, ports and addresses. Constructors throw Error for a
// malformed or contradictory setting.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "btl_openib/base/config.h"
#include "btl_openib/fabric/address.h"
#include "btl_openib/fabric/gid_table.h"

namespace openib {

// The list in btl_openib_STEM_include or btl_openib_STEM_exclude. Only one of them may be set.
class FilterList {
public:
    std::string parameter() const;
    // The entries that have named nothing so far.
    std::vector<std::string> unmatched() const;

protected:
    FilterList(const char* stem, std::string_view include, std::string_view exclude);

    struct Entry {
        std::string text;
        std::string device{};
        uint8_t port = 0;  // 0: every port
        Network network{};
        bool matched = false;
    };

    const char* stem_;
    std::vector<Entry> entries_;
    bool including_;
};

// if_include and if_exclude.
class PortFilter : public FilterList {
public:
    explicit PortFilter(const FabricConfig& config);

    // Whether any port of the device may be allowed. Both note the entries that they match.
    bool allows_device(std::string_view device);
    bool allows_port(std::string_view device, uint8_t port);
    // For a device whose ports are not looked at.
    void assume_ports_exist(std::string_view device);
};

// ipaddr_include, ipaddr_exclude and gid_index.
class AddressFilter : public FilterList {
public:
    explicit AddressFilter(const FabricConfig& config);

    // The addresses of one port that may be used, best first. Notes the networks that it matches.
    std::vector<LocalAddress> choose(std::vector<LocalAddress> addresses);

private:
    void apply_networks(std::vector<LocalAddress>& addresses);
    bool fits_gid_setting(const LocalAddress& local) const;

    std::optional<uint8_t> gid_index_;
    std::optional<Network> gid_network_;
    std::string gid_interface_;
};

}  // namespace openib
