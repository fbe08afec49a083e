// Several ports: which are used, for how much, and what is remembered.
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

// An InfiniBand adapter, and an Ethernet adapter whose port has these keys.
Layout with_ethernet(const std::string& port, unsigned nodes = 2) {
    Layout layout{.nodes = nodes, .rails = 2};
    layout.adapter = [port](unsigned, unsigned rail) {
        return rail == 0 ? "" : "transport = roce\n[port 1]\ngid.0 = ipv4 v2\n" + port;
    };
    return layout;
}

// The part of one large put that went through the second port.
double second_share(Cluster& cluster, unsigned to = 1) {
    const size_t size = cluster.layout.window_size;
    const uint64_t before = cluster[0].counters().rail1_bytes;
    cluster[0].put(to, 0, sample(before, size));
    EXPECT_TRUE(cluster.settle());
    return static_cast<double>(cluster[0].counters().rail1_bytes - before) /
           static_cast<double>(size);
}

TEST(Rails, ASecondRailOfTheSameSpeedEarnsHalf) {
    Cluster cluster({.rails = 2, .port = "bytes_per_second = 200M"});
    EXPECT_LT(second_share(cluster), 0.2);
    EXPECT_TRUE(cluster.run_until([&] { return std::abs(second_share(cluster) - 0.5) < 0.05; }));
}

TEST(Rails, ADeadRailCostsNoQueuePair) {
    Cluster cluster(with_ethernet("silent = yes\narp_timeout_ms = 300", 4));
    const int64_t before = device_counter("created_qps");
    for (unsigned round = 0; round < 9; ++round) EXPECT_EQ(second_share(cluster, 1 + round % 3), 0);
    EXPECT_EQ(device_counter("created_qps") - before, 6);
}

TEST(Rails, APortThatReportsALowSpeedTakesNoShare) {
    Cluster cluster(with_ethernet("speed = 1\nwidth = 1"));
    for (unsigned round = 0; round < 5; ++round) EXPECT_EQ(second_share(cluster), 0);
    EXPECT_EQ(cluster[0].counters().connections, 1U);
}

TEST(Rails, APortThatIsSlowerThanItReportsLosesItsShare) {
    Cluster cluster(with_ethernet("bytes_per_second = 2M"));
    ASSERT_TRUE(cluster.run_until([&] { return second_share(cluster) > 0; }));
    EXPECT_TRUE(cluster.run_until([&] { return second_share(cluster) < 0.02; }));
}

// The hosts' first ports are on different wires, and so are their second.
TEST(Rails, ThePathThatWorkedIsTriedFirstForTheRestOfTheHost) {
    constexpr unsigned kPerHost = 4;
    Layout layout{.nodes = 2 * kPerHost, .rails = 2, .nodes_per_host = kPerHost};
    layout.adapter = [](unsigned host, unsigned rail) {
        return fmt::format("[port 1]\nwire = plane{}", (host + rail) % 2);
    };
    Cluster cluster(layout);
    cluster[0].send(kPerHost, 8);
    ASSERT_TRUE(cluster.settle());
    const int64_t before = device_counter("created_qps");
    for (unsigned peer = kPerHost + 1; peer < 2 * kPerHost; ++peer) cluster[0].send(peer, 8);
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(device_counter("created_qps") - before, 2 * (kPerHost - 1));
}

TEST(Rails, APortThatComesUpAfterTheStartIsUsed) {
    Layout layout{.rails = 2};
    layout.adapter = [](unsigned, unsigned rail) {
        return rail == 0 ? "" : "[port 1]\nstate = down";
    };
    Cluster cluster(layout);
    EXPECT_EQ(second_share(cluster), 0);
    for (const unsigned rank : {0, 1}) cluster[rank].set_link(SOFTHCA_LINK_UP, 1);
    // The window has no key for the new adapter, so its puts stay where they were.
    std::vector<std::byte> buffer(size_t{1} << 20);
    ASSERT_TRUE(cluster.run_until([&] {
        Region* region =
            cluster[1].engine->register_memory(buffer.data(), buffer.size(), kRemoteRead);
        cluster[0].get(1, buffer.data(), region->remote, buffer, true, {});
        const bool arrived = cluster.settle();
        cluster[1].engine->deregister_memory(region);
        return arrived && cluster[0].counters().rail1_bytes != 0;
    }));
    EXPECT_EQ(second_share(cluster), 0);
    cluster[0].set_link(SOFTHCA_LINK_DOWN, 0);
    cluster[0].send(1, 5000);
    EXPECT_TRUE(cluster.settle());
}

TEST(Rails, AtomicsAreServedByTheAdapterThatCarriesTheTraffic) {
    Layout layout{.rails = 2};
    layout.adapter = [](unsigned, unsigned rail) {
        return rail == 0 ? "transport = roce\n[port 1]\nwidth = 1" : "";
    };
    Cluster cluster(layout);
    cluster[0].atomic(1, 1, {}, [](uint64_t) {});
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].counters().atomics, 1U);
    EXPECT_EQ(cluster[0].counters().software_atomics, 0U);
}

TEST(Rails, ASpareRailThatRefusesARequestIsDropped) {
    Cluster cluster({.rails = 2});
    ASSERT_TRUE(cluster.run_until([&] { return second_share(cluster) > 0; }));
    const ByteView bytes = sample(1, size_t{1} << 20);
    std::ranges::copy(bytes, cluster[1].window());
    RemoteKey key = cluster[1].window_region->remote;
    key.keys[1] ^= 0x5a5a00;
    cluster[0].get(1, cluster[1].window(), key, bytes, true, {});
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].failed_transfers, 0U);
    for (unsigned round = 0; round < 5; ++round) EXPECT_EQ(second_share(cluster), 0);
}

}  // namespace
}  // namespace openib::engine_test
