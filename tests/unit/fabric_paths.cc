#include <fmt/format.h>

#include <algorithm>

#include "btl_openib/fabric/address.h"
#include "btl_openib/fabric/paths.h"
#include "tests/unit/fabric_support.h"

namespace openib::fabric_test {
namespace {

using Strings = std::vector<std::string>;
using enum AddressKind;

PortAddress address(const std::string& text, AddressKind kind = kRoceV2) {
    const Network network = parse_network(text).value();
    return {network.address, kind, network.prefix_bits, 0};
}

CardPort port(std::vector<PortAddress> addresses) {
    CardPort port;
    const AddressKind kind = addresses.front().kind;
    port.name = "dev0:1";
    port.link_layer = kind == kInfiniBand ? LinkLayer::kInfiniBand
                      : kind == kIwarp    ? LinkLayer::kIwarp
                                          : LinkLayer::kRoce;
    port.mtu = IBV_MTU_4096;
    port.megabits = 1;
    port.addresses = std::move(addresses);
    port.pkeys = {0xffff};
    return port;
}

CardPort infiniband(const std::string& gid = "fe80::1/64") {
    return port({address(gid, kInfiniBand)});
}

Card card(const std::string& host, std::vector<CardPort> ports) {
    Card card;
    card.host = host;
    card.datagram_priority = 63;
    card.rdmacm_priority = 30;
    card.name_service_priority = 1;
    card.ports = std::move(ports);
    return card;
}

Strings port_pairs(const Card& a, const Card& b) {
    Strings pairs;
    for (const Path& path : candidate_paths(a, b, {}))
        pairs.push_back(fmt::format("{}-{}", path.local_port, path.remote_port));
    return pairs;
}

Strings targets(const Card& a, const Card& b) {
    Strings gids;
    for (const Path& path : candidate_paths(a, b, {}))
        gids.push_back(fmt::format("{} {}", name_of(path.kind), format_gid(path.remote_gid)));
    return gids;
}

Strings carriers(const Card& a, const Card& b) {
    Strings names;
    for (const Path& path : candidate_paths(a, b, {})) names.emplace_back(name_of(path.carrier));
    return names;
}

CardPort any_port() {
    const auto family = static_cast<LinkLayer>(pick(0, 2));
    std::vector<PortAddress> addresses;
    for (uint32_t n = pick(1, kMaxAddressesPerPort); n > 0; --n) {
        const std::string text = fmt::format(
            fmt::runtime(pick_one({"10.0.{}.{}/24", "fd00:{}::{}/64", "fe80::{}:{}/64"})),
            pick(0, 2), n);
        const AddressKind roce = pick(0, 1) == 1 ? kRoceV2 : kRoceV1;
        addresses.push_back(
            address(text, std::array{kInfiniBand, roce, kIwarp}.at(static_cast<size_t>(family))));
        addresses.back().listening_port = pick(0, 1) * pick(1, 65535);
    }
    CardPort result = port(addresses);
    result.device = pick(0, kMaxDevices - 1);
    result.lid = pick(0, 65535);
    result.mtu = pick(IBV_MTU_256, IBV_MTU_4096);
    result.needs_grh = pick(0, 1) == 1;
    result.megabits = pick(1, UINT32_MAX);
    result.datagram_qpn = pick(0, 1) * pick(1, 0xffffff);
    result.pkeys.clear();
    for (uint32_t n = pick(0, 3), first = pick(0, 2); n > 0; --n)
        result.pkeys.push_back(((first + n) % 3 + 1) | pick(0, 1) * kFullMember);
    return result;
}

Card any_card(const std::string& host) {
    Card result = card(host, {});
    result.secret = uint64_t{pick(0, UINT32_MAX)} << 32 | pick(0, 9);
    result.datagram_priority = pick(0, 3);
    result.rdmacm_priority = pick(0, 3);
    result.name_service_priority = pick(0, 3);
    result.datagram_mtu = pick(0, IBV_MTU_4096);
    if (pick(0, 1) == 1) result.atomic_device = pick(0, kMaxDevices - 1);
    for (uint32_t n = pick(0, 1) == 1 ? pick(0, kMaxPorts) : 2; n > 0; --n)
        result.ports.push_back(any_port());
    return result;
}

TEST(Card, SurvivesEncodingAndRefusesEveryOtherLength) {
    EXPECT_TRUE(holds([] {
        const Card original = any_card("node-1");
        Bytes bytes = encode_card(original);
        RC_ASSERT(decode_card(bytes) == original);
        bytes.resize(pick(0, 3) == 0 ? bytes.size() + 1 : pick(0, bytes.size() - 1));
        RC_ASSERT(refusal([&] { decode_card(bytes); }) != "accepted");
    }));
}

TEST(Card, DamageIsRefusedOrStaysWithinBounds) {
    EXPECT_TRUE(holds([] {
        const Card local = any_card("a");
        Bytes bytes = encode_card(any_card("b"));
        bytes[pick(0, bytes.size() - 1)] = static_cast<std::byte>(pick(0, 255));
        Card remote;
        if (refusal([&] { remote = decode_card(bytes); }) != "accepted") return;
        for (const Path& path : candidate_paths(local, remote, {})) {
            RC_ASSERT(remote.ports.at(path.remote_port).device < kMaxDevices);
            RC_ASSERT(path.mtu >= IBV_MTU_256 && path.mtu <= IBV_MTU_4096);
        }
    }));
}

TEST(Card, AnotherVersionIsNamedWithItsHost) {
    const std::string_view future = "OIBC\x09\x01\x02n7 and whatever follows";
    const std::string text = refusal([&] { decode_card(std::as_bytes(std::span(future))); });
    EXPECT_TRUE(mentions(text, "host \"n7\" speaks wire version 265"));
    EXPECT_TRUE(mentions(text, fmt::format("this one speaks version {}", kWireVersion)));
}

TEST(Paths, SubnetsComeBeforeRoutesAndLinkLocalAddresses) {
    const auto host = [](const char* name, int number, const char* ipv4) {
        const std::string local = fmt::format("fe80::{}/64", number);
        return card(name, {port({address(local, kRoceV1), address(local), address(ipv4),
                                 address(fmt::format("fd00::{}/64", number))})});
    };
    const Card a = host("a", 1, "10.0.0.1/24");
    EXPECT_EQ(
        targets(a, host("b", 2, "10.0.0.2/24")),
        (Strings{"RoCE v2 10.0.0.2", "RoCE v2 fd00::2", "RoCE v2 fe80::2", "RoCE v1 fe80::2"}));
    EXPECT_EQ(
        targets(a, host("b", 2, "10.0.9.2/24")),
        (Strings{"RoCE v2 fd00::2", "RoCE v2 10.0.9.2", "RoCE v2 fe80::2", "RoCE v1 fe80::2"}));
}

TEST(Paths, AnAddressThatBothHostsHoldIsPassedOver) {
    const auto host = [](const char* name, const char* own) {
        return card(name, {port({address("172.17.0.1/16"), address(own)})});
    };
    EXPECT_EQ(targets(host("a", "10.0.0.1/24"), host("b", "10.0.0.2/24")).front(),
              "RoCE v2 10.0.0.2");
}

TEST(Paths, StraightPairsComeBeforeCrosswiseOnes) {
    const Card a = card("a", {infiniband(), infiniband()});
    EXPECT_EQ(port_pairs(a, card("b", {infiniband(), infiniband()})),
              (Strings{"0-0", "1-1", "0-1", "1-0"}));
    EXPECT_EQ(port_pairs(a, card("b", {port({address("10.0.0.1/8")}), infiniband(), infiniband()})),
              (Strings{"0-1", "1-2", "0-2", "1-1"}));
}

TEST(Paths, ATriangleUsesTheDirectCable) {
    const Card a = card("a", {port({address("10.0.1.1/24")}), port({address("10.0.2.1/24")})});
    const Card c = card("c", {port({address("10.0.2.3/24")}), port({address("10.0.3.3/24")})});
    EXPECT_EQ(port_pairs(a, c).front(), "1-0");
}

TEST(Paths, PartitionsMatchByValueAndNeedAFullMember) {
    Card a = card("a", {infiniband()});
    Card b = card("b", {infiniband()});
    a.ports[0].pkeys = {0x8005, 0x8002, 0x7fff};
    b.ports[0].pkeys = {0x7fff, 0x0002};
    EXPECT_EQ(candidate_paths(a, b, {}).at(0).pkey, 2);
    b.ports[0].pkeys = {0x7fff};
    EXPECT_TRUE(candidate_paths(a, b, {}).empty());
    EXPECT_TRUE(mentions(explain_no_path(a, b, {}), "no partition key with a full member"));
    EXPECT_TRUE(mentions(explain_no_path(a, b, {}), "b has dev0:1 (0x7fff)"));
}

TEST(Paths, InfiniBandSubnetsArePairedOnlyOnRequest) {
    const Card a = card("a", {infiniband("fec0:0:0:1::1/64")});
    const Card b = card("b", {infiniband("fec0:0:0:2::2/64")});
    FabricConfig config;
    EXPECT_FALSE(candidate_paths(a, a, config).at(0).global);
    EXPECT_TRUE(candidate_paths(a, b, config).empty());
    EXPECT_TRUE(mentions(explain_no_path(a, b, config), "btl_openib_allow_different_subnets"));
    config.allow_different_subnets = true;
    EXPECT_TRUE(candidate_paths(a, b, config).at(0).global);
}

TEST(Paths, CarriersFollowWhatBothPortsOffer) {
    Card a = card("a", {port({address("10.0.0.1/8")})});
    a.ports[0].datagram_qpn = 5;
    a.ports[0].addresses[0].listening_port = 7;
    Card b = a;
    EXPECT_EQ(carriers(a, b), (Strings{"udcm", "rdmacm", "pmix"}));
    b.rdmacm_priority = 90;
    EXPECT_EQ(carriers(a, b), (Strings{"rdmacm", "udcm", "pmix"}));
    b.ports[0].pkeys = {0x8001, 0xffff};
    EXPECT_EQ(carriers(a, b), (Strings{"rdmacm", "pmix"}));
    b.ports[0].addresses[0].listening_port = 0;
    EXPECT_EQ(carriers(a, b), (Strings{"pmix"}));
    b.name_service_priority = 0;
    EXPECT_TRUE(mentions(explain_no_path(a, b, {}), "no connection method"));

    const Card iwarp = card("c", {port({address("10.0.0.3/8", kIwarp)})});
    EXPECT_EQ(carriers(iwarp, iwarp), Strings{});
    EXPECT_TRUE(mentions(explain_no_path(a, iwarp, {}), "no link layer"));
    EXPECT_TRUE(mentions(explain_no_path(a, card("d", {}), {}), "d has no usable port"));
}

TEST(Paths, BothEndsListTheSameUsablePaths) {
    EXPECT_TRUE(holds([] {
        const Card a = any_card("a");
        const Card b = any_card("b");
        const auto forth = candidate_paths(a, b, {});
        const auto back = candidate_paths(b, a, {});
        RC_ASSERT(forth.size() == back.size());
        RC_ASSERT(forth.size() <= 32U);
        for (size_t i = 0; i < forth.size(); ++i) {
            const Path& path = forth[i];
            const Path& mirror = back[i];
            RC_ASSERT(path.local_port == mirror.remote_port && path.local_gid == mirror.remote_gid);
            RC_ASSERT(path.remote_port == mirror.local_port && path.remote_gid == mirror.local_gid);
            RC_ASSERT(path.kind == mirror.kind && path.carrier == mirror.carrier);
            RC_ASSERT(path.pkey == mirror.pkey && path.global == mirror.global);
            RC_ASSERT(std::count(forth.begin(), forth.end(), path) == 1);

            const CardPort& mine = a.ports.at(path.local_port);
            const CardPort& theirs = b.ports.at(path.remote_port);
            const auto is_full = [&](const CardPort& side) {
                return std::count(side.pkeys.begin(), side.pkeys.end(), path.pkey | kFullMember) >
                       0;
            };
            RC_ASSERT(mine.link_layer == theirs.link_layer);
            RC_ASSERT(path.mtu == std::min(mine.mtu, theirs.mtu));
            RC_ASSERT(path.remote_lid == theirs.lid);
            RC_ASSERT(is_full(mine) || is_full(theirs));
            RC_ASSERT(path.carrier != CarrierKind::kDatagram || path.remote_datagram_qpn != 0U);
            RC_ASSERT(path.carrier != CarrierKind::kRdmacm || path.remote_listening_port != 0);
        }
    }));
}

}  // namespace
}  // namespace openib::fabric_test
