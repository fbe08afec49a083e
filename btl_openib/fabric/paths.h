// Pairs our ports with a peer's.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <vector>

#include "btl_openib/fabric/card.h"
#include "btl_openib/fabric/port.h"

namespace openib {

struct Path {
    uint8_t local_port = 0;  // indices into the two cards
    uint8_t remote_port = 0;
    AddressKind kind = AddressKind::kInfiniBand;
    Gid local_gid{};
    Gid remote_gid{};
    uint16_t remote_lid = 0;
    uint16_t pkey = 0;    // without the membership bit
    uint8_t mtu = 0;      // the smaller of the two ports'
    bool global = false;  // packets carry a routing header
    uint16_t remote_listening_port = 0;
    uint32_t remote_datagram_qpn = 0;
    CarrierKind carrier = CarrierKind::kDatagram;

    auto operator<=>(const Path&) const = default;
};

inline bool share_a_port(const Path& one, const Path& other) {
    return one.local_port == other.local_port || one.remote_port == other.remote_port;
}

inline bool same_addresses(const Path& one, const Path& other) {
    return one.local_port == other.local_port && one.remote_port == other.remote_port &&
           one.kind == other.kind && one.local_gid == other.local_gid &&
           one.remote_gid == other.remote_gid;
}

// A second handshake on either path would only repeat the first.
inline bool same_route(const Path& one, const Path& other) {
    return same_addresses(one, other) && one.carrier == other.carrier && one.pkey == other.pkey;
}

// Everything worth trying, best first: one subnet before routed, the n-th port with the n-th
// before crosswise, and for each pair of addresses its best shared carrier. The other shared
// carriers follow all of those. Both ends order their common paths alike.
std::vector<Path> candidate_paths(const Card& local, const Card& remote,
                                  const FabricConfig& config);

// Fills in the numbers that are the remote process's own: its UD queue pair and listening port.
Path complete(Path path, CarrierKind carrier, const Card& remote);

// Why there is no candidate, and the remedy.
std::string explain_no_path(const Card& local, const Card& remote, const FabricConfig& config);

// Addresses, MTU, pkey and carrier, for btl_base_verbose.
std::string describe(const Path& path);

// On RoCE v2 a flow label sets the UDP source port, by which switches choose among equal routes.
// Both ends take it from the link's id. These bits of an id go into it.
inline constexpr uint64_t kFlowBits = 0x7ffe;

// `link_id` is 0 for datagrams. Throws Error when the port no longer holds the path's GID.
ibv_ah_attr address_vector(const Port& port, const Path& path, const QueuePairConfig& config,
                           uint64_t link_id = 0);

}  // namespace openib
