#include "contrib/softhca/port.h"

#include <cstring>

namespace softhca {

bool same_gid(const ibv_gid& a, const ibv_gid& b) {
    return std::memcmp(a.raw, b.raw, sizeof a.raw) == 0;
}

bool is_zero(const ibv_gid& gid) { return same_gid(gid, ibv_gid{}); }

ibv_gid gid_of_ipv4(uint32_t ipv4) {
    ibv_gid gid{};
    gid.raw[10] = gid.raw[11] = 0xff;
    std::memcpy(gid.raw + 12, &ipv4, sizeof ipv4);
    return gid;
}

bool is_ipv4(const ibv_gid& gid) {
    constexpr std::array<uint8_t, 12> kMapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
    return std::memcmp(gid.raw, kMapped.data(), kMapped.size()) == 0;
}

bool is_link_local(const ibv_gid& gid) { return gid.raw[0] == 0xfe && gid.raw[1] == 0x80; }

const Gid* Port::gid(unsigned index) const {
    return index < kMaxGids && !is_zero(gids[index].value) ? &gids[index] : nullptr;
}

int Port::index_of(const ibv_gid& value, ibv_gid_type type) const {
    if (is_zero(value)) return -1;
    for (int index = 0; index < kMaxGids; ++index) {
        if (gids[index].type == type && same_gid(gids[index].value, value)) return index;
    }
    return -1;
}

bool Port::accepts_address(const ibv_ah_attr& address) const {
    if (address.sl > 15) return false;
    if (address.is_global == 0) return transport == Transport::kInfiniBand;
    return gid(address.grh.sgid_index) != nullptr;
}

bool reaches(const Port& from, const ibv_ah_attr& address, const Port& to) {
    if (!from.carries_traffic() || !to.carries_traffic() || from.wire != to.wire ||
        from.transport != to.transport) {
        return false;
    }
    const ibv_gid& destination = address.grh.dgid;
    if (from.transport == Transport::kInfiniBand) {
        return address.dlid != 0 && address.dlid >> to.attr.lmc == to.attr.lid >> to.attr.lmc &&
               (address.is_global == 0 || to.index_of(destination, IBV_GID_TYPE_IB) >= 0);
    }
    const Gid* source = from.gid(address.grh.sgid_index);
    if (source == nullptr || to.index_of(destination, source->type) < 0 ||
        is_ipv4(source->value) != is_ipv4(destination)) {
        return false;
    }
    const bool link_local = is_link_local(source->value) || is_link_local(destination);
    if (link_local && (from.drops_link_local || to.drops_link_local)) return false;
    return from.segment == to.segment ||
           (!link_local && source->type != IBV_GID_TYPE_ROCE_V1 && address.grh.hop_limit > 1);
}

bool pkeys_match(uint16_t a, uint16_t b) {
    constexpr unsigned kFullMember = 0x8000;
    return (a & ~kFullMember) != 0 && (a | kFullMember) == (b | kFullMember) &&
           ((a | b) & kFullMember) != 0;
}

}  // namespace softhca
