// The address card: what a process publishes so that others can reach it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "btl_openib/base/config.h"
#include "btl_openib/base/host.h"
#include "btl_openib/base/limits.h"

namespace openib {

enum class LinkLayer : uint8_t { kInfiniBand, kRoce, kIwarp };
enum class AddressKind : uint8_t { kInfiniBand, kRoceV1, kRoceV2, kIwarp };

// A GID; for RoCE v2 and iWARP an IPv6 address, or an IPv4 address mapped into one.
using Gid = std::array<uint8_t, 16>;

// A pkey is a partition's number and a membership bit. Two limited members cannot talk.
inline constexpr uint16_t kFullMember = 0x8000;
constexpr uint16_t partition_of(uint16_t pkey) { return pkey & (kFullMember - 1); }

constexpr uint32_t mtu_bytes(uint8_t mtu) { return 128U << mtu; }  // of an ibv_mtu

struct PortAddress {
    Gid gid{};
    AddressKind kind = AddressKind::kInfiniBand;
    uint8_t prefix_bits = 64;     // of the 128
    uint16_t listening_port = 0;  // librdmacm's, in host order; 0: it does not listen here

    bool operator==(const PortAddress&) const = default;
};

struct CardPort {
    std::string name;    // "mlx5_0:1"
    uint8_t device = 0;  // Device::index
    LinkLayer link_layer = LinkLayer::kInfiniBand;
    uint16_t lid = 0;
    uint8_t mtu = 0;  // an ibv_mtu
    bool needs_grh = false;
    uint32_t megabits = 0;  // never 0
    std::vector<PortAddress> addresses;
    std::vector<uint16_t> pkeys;  // with the membership bit; datagrams use the first
    uint32_t datagram_qpn = 0;    // 0: no datagram carrier

    // It can connect without the name service.
    bool has_own_carrier() const {
        return datagram_qpn != 0 || std::ranges::any_of(addresses, &PortAddress::listening_port);
    }
    bool operator==(const CardPort&) const = default;
};

struct Card {
    std::string host;
    uint64_t secret = 0;
    // 0 where the process does not offer that carrier.
    uint8_t datagram_priority = 0;
    uint8_t rdmacm_priority = 0;
    uint8_t name_service_priority = 0;
    uint8_t datagram_mtu = 0;              // an ibv_mtu; 0: its datagrams carry handshakes only
    std::optional<uint8_t> atomic_device;  // unset: atomics on this process are done in software
    std::vector<CardPort> ports;           // best first; may be empty

    bool operator==(const Card&) const = default;
};

const char* name_of(LinkLayer link_layer);
const char* name_of(AddressKind kind);
const char* name_of(CarrierKind carrier);

Bytes encode_card(const Card& card);

// One port, for a peer that has a card from before the port came up. Decoding throws Error.
Bytes encode_port(const CardPort& port);
CardPort decode_port(ByteView bytes);

// Checks every field against its bounds. Throws Error for a malformed card; for another wire
// version its text names both versions, the peer's host and the remedy.
Card decode_card(ByteView bytes);

}  // namespace openib
