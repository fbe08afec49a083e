#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "btl_openib/base/config.h"
#include "btl_openib/fabric/card.h"
#include "btl_openib/status/board.h"
#include "btl_openib/verbs/device.h"

namespace openib {

// A local port in use.
struct Port {
    // Reads state, LID, GID and pkey tables again, keeping what the carriers filled in: the
    // datagram queue pair, and the listening port of each address that is still there.
    // A port that cannot be queried is inactive, and an inactive one's tables are not read.
    // Never throws for a device's fault.
    void refresh(const FabricConfig& config);

    // The table slots that hold these values now. Pkeys match without the membership bit.
    std::optional<uint8_t> gid_index(const Gid& gid, AddressKind kind) const;
    std::optional<uint16_t> pkey_index(uint16_t pkey) const;

    static status::Entries status();

    Device* device = nullptr;
    uint8_t number = 0;
    uint8_t index = 0;  // in the card
    bool active = false;
    uint32_t max_message = 0;
    uint32_t mtu_cap_bytes = 0;  // from the parameter or the INI file; 0 is none
    uint8_t traffic_class = 0;   // the site's
    uint8_t queue_pairs_per_rail = 1;
    CardPort card;
    status::Name shown_name;
    std::vector<uint8_t> gid_indices;    // parallel to card.addresses
    std::vector<uint16_t> pkey_indices;  // parallel to card.pkeys
    ibv_port_attr attributes{};
};

// The class that the administrator has set for a RoCE port: in the adapter's folder with NVIDIA's
// drivers, or else in librdmacm's under configfs. 0 if there is none.
uint8_t site_traffic_class(const std::string& adapter_folder, const std::string& rdmacm_folder,
                           unsigned port);

// How many queue pairs one process needs to fill the port with a transfer.
uint8_t queue_pairs_to_fill(const CardPort& port, size_t processes_per_port);

}  // namespace openib
