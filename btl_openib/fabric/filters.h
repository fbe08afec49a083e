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

// if_include and if_exclude.
class PortFilter {
public:
    explicit PortFilter(const FabricConfig& config);

    // Whether any port of the device may be allowed. Both note the entries that they match.
    bool allows_device(std::string_view device);
    bool allows_port(std::string_view device, uint8_t port);
    // For a device whose ports are not looked at.
    void assume_ports_exist(std::string_view device);

    const char* parameter() const;
    std::vector<std::string> unmatched() const;

private:
    struct Entry {
        std::string text;
        std::string device;
        uint8_t port = 0;  // 0: every port
        bool matched = false;
    };

    std::vector<Entry> entries_;
    bool including_ = false;
};

// ipaddr_include, ipaddr_exclude and gid_index.
class AddressFilter {
public:
    explicit AddressFilter(const FabricConfig& config);

    // The addresses of one port that may be used, best first. Notes the networks that it matches.
    std::vector<LocalAddress> choose(std::vector<LocalAddress> addresses);

    const char* parameter() const;
    std::vector<std::string> unmatched() const;

private:
    struct Entry {
        std::string text;
        Network network;
        bool matched = false;
    };

    void apply_networks(std::vector<LocalAddress>& addresses);
    bool fits_gid_setting(const LocalAddress& local) const;

    std::vector<Entry> entries_;
    bool including_ = false;
    std::optional<uint8_t> gid_index_;
    std::optional<Network> gid_network_;
    std::string gid_interface_;
};

}  // namespace openib
