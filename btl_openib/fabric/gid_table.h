// The addresses that a port holds.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <vector>

#include "btl_openib/fabric/card.h"

namespace openib {

struct LocalAddress {
    PortAddress address;
    uint8_t gid_index = 0;
    uint32_t interface = 0;  // a netdev's index, or 0
    std::string interface_name;
};

// In table order, without holes. An iWARP port's GID only names its netdev, so there the netdev's
// IP addresses are given.
std::vector<LocalAddress> read_addresses(ibv_context* context, uint8_t port, LinkLayer link_layer,
                                         int table_length);

}  // namespace openib
