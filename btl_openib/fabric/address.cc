#include "btl_openib/fabric/address.h"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <bit>
#include <cstring>

#include "btl_openib/base/text.h"

namespace openib {
namespace {

constexpr Gid kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
constexpr size_t kIpv4Offset = kIpv4MappedBits / 8;

std::optional<uint64_t> parse_netmask(const std::string& text) {
    in_addr mask{};
    if (inet_pton(AF_INET, text.c_str(), &mask) != 1) return std::nullopt;
    const uint32_t bits = ntohl(mask.s_addr);
    if (std::countl_one(bits) != std::popcount(bits)) return std::nullopt;
    return std::popcount(bits);
}

}  // namespace

Gid map_ipv4(const void* four_bytes) {
    Gid gid = kIpv4Prefix;
    std::memcpy(&gid[kIpv4Offset], four_bytes, sizeof(in_addr));
    return gid;
}

Gid gid_of(const sockaddr& address) {
    if (address.sa_family == AF_INET)
        return map_ipv4(&reinterpret_cast<const sockaddr_in&>(address).sin_addr);
    return std::bit_cast<Gid>(reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
}

bool is_ipv4(const Gid& gid) { return common_prefix_bits(gid, kIpv4Prefix) >= kIpv4MappedBits; }

bool is_link_local(const Gid& gid) { return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80; }

unsigned common_prefix_bits(const Gid& left, const Gid& right) {
    for (unsigned i = 0; i < left.size(); ++i)
        if (left[i] != right[i])
            return 8 * i + std::countl_zero(static_cast<uint8_t>(left[i] ^ right[i]));
    return 128;
}

std::string format_gid(const Gid& gid) {
    std::array<char, INET6_ADDRSTRLEN> text{};
    return is_ipv4(gid) ? inet_ntop(AF_INET, &gid[kIpv4Offset], text.data(), text.size())
                        : inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
}

std::string format_address(const PortAddress& address) {
    const int fixed_bits = is_ipv4(address.gid) ? kIpv4MappedBits : 0;
    return fmt::format("{}/{}", format_gid(address.gid), address.prefix_bits - fixed_bits);
}

std::optional<Network> parse_network(std::string_view text) {
    const auto fields = split_fields(text, '/');
    if (fields.size() > 2) return std::nullopt;
    const std::string host(fields[0]);

    Network network;
    in_addr ipv4{};
    const bool dotted = inet_pton(AF_INET, host.c_str(), &ipv4) == 1;
    if (dotted)
        network.address = map_ipv4(&ipv4);
    else if (inet_pton(AF_INET6, host.c_str(), network.address.data()) != 1)
        return std::nullopt;
    if (fields.size() == 1) return network;

    auto length = parse_decimal(fields[1]);
    if (!length && dotted) length = parse_netmask(std::string(fields[1]));
    const unsigned fixed_bits = dotted ? kIpv4MappedBits : 0;
    if (!length || *length > 128 - fixed_bits) return std::nullopt;
    network.prefix_bits = static_cast<uint8_t>(fixed_bits + *length);
    return network;
}

}  // namespace openib
