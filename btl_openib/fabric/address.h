// IP addresses and networks, held as GIDs.
#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>

#include "btl_openib/fabric/card.h"

namespace openib {

// An IPv4 address follows this many fixed bits in a GID.
inline constexpr uint8_t kIpv4MappedBits = 96;

Gid map_ipv4(const void* four_bytes);
Gid gid_of(const sockaddr& address);  // of either IP version
bool is_ipv4(const Gid& gid);
bool is_link_local(const Gid& gid);  // fe80::/10
unsigned common_prefix_bits(const Gid& left, const Gid& right);
std::string format_gid(const Gid& gid);

struct Network {
    Gid address{};
    uint8_t prefix_bits = 128;

    bool contains(const Gid& gid) const {
        return is_ipv4(gid) == is_ipv4(address) && common_prefix_bits(address, gid) >= prefix_bits;
    }
};

// "10.1.0.0/16", "10.1.0.0/255.255.0.0", "fd00::/64", or one address.
std::optional<Network> parse_network(std::string_view text);

// "10.1.0.7/16"
std::string format_address(const PortAddress& address);

}  // namespace openib
