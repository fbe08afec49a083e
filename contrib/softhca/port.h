// A port, and which packets get from one port to another.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>

#include "contrib/softhca/support.h"

namespace softhca {

inline constexpr int kMaxPorts = 4;
inline constexpr int kMaxGids = 16;
inline constexpr int kMaxPkeys = 16;

enum class Transport : uint8_t { kInfiniBand, kRoce, kIwarp };

struct Gid {
    ibv_gid value{};  // zero in a hole
    uint32_t ifindex = 0;
    ibv_gid_type type = IBV_GID_TYPE_IB;
    bool query_fails = false;
};

bool same_gid(const ibv_gid& a, const ibv_gid& b);
bool is_zero(const ibv_gid& gid);
ibv_gid gid_of_ipv4(uint32_t ipv4);
bool is_ipv4(const ibv_gid& gid);
bool is_link_local(const ibv_gid& gid);
inline uint32_t mtu_bytes(ibv_mtu mtu) { return 128U << static_cast<unsigned>(mtu); }

// Plain data, because peers read it in the shared segment.
struct Port {
    ibv_port_attr attr{};
    Transport transport = Transport::kInfiniBand;
    uint64_t wire = 0;     // ports on different wires never reach each other
    uint64_t segment = 0;  // a router lies between the segments of one wire
    bool silent = false;
    bool drops_link_local = false;
    Duration latency{};
    uint64_t bytes_per_second = 0;  // 0: no cap
    uint64_t bytes_per_second_per_qp = 0;
    Duration arp_timeout{};  // 0: addresses are not resolved
    std::array<Gid, kMaxGids> gids{};
    std::array<uint16_t, kMaxPkeys> pkeys{};

    [[nodiscard]] bool carries_traffic() const { return attr.state == IBV_PORT_ACTIVE && !silent; }
    // Null for a hole.
    [[nodiscard]] const Gid* gid(unsigned index) const;
    // -1 if absent.
    [[nodiscard]] int index_of(const ibv_gid& value, ibv_gid_type type) const;
    [[nodiscard]] uint16_t pkey(unsigned index) const {
        return index < kMaxPkeys ? pkeys[index] : 0;
    }
    [[nodiscard]] bool accepts_address(const ibv_ah_attr& address) const;
};

// Whether a packet that leaves `from` with this address is meant for `to`, and gets there.
bool reaches(const Port& from, const ibv_ah_attr& address, const Port& to);
bool pkeys_match(uint16_t a, uint16_t b);

}  // namespace softhca
