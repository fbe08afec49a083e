// The cap on links: parking, promotion from datagrams, and rings that follow the traffic.
#include "tests/unit/engine_rig.h"
#include "tests/unit/fabric_support.h"

namespace openib::engine_test {
namespace {

using fabric_test::mentions;

Layout capped(unsigned nodes, uint32_t cap, const char* device = "") {
    Layout layout{.nodes = nodes, .device = device};
    layout.config.max_links = cap;
    return layout;
}

testing::AssertionResult ping_pong(Cluster& cluster, unsigned one, unsigned other) {
    cluster[one].send(other, 8, [&cluster, one, other] { cluster[other].send(one, 8); });
    return cluster.settle();
}

class Capped : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Engine, Capped, testing::Values("", kRoce, kIwarp, kRcOnly));

TEST_P(Capped, AllReachAllWithTwoLinksEach) {
    Layout layout = capped(6, 2, GetParam());
    // The adapter itself holds them to it: two links, the datagram port, and one for the probe.
    layout.device += "\nadapter_qps = 3";
    Cluster cluster(layout);
    for (const size_t size : {8, 3000, 70'000}) {
        for (unsigned from = 0; from < cluster.size(); ++from) {
            for (unsigned to = 0; to < cluster.size(); ++to) {
                if (from == to) continue;
                cluster[from].send(to, size);
                cluster[from].put(to, 8 + from * 70'000, sample(from + size, size));
            }
        }
        ASSERT_TRUE(cluster.settle());
    }
    for (unsigned rank = 0; rank < cluster.size(); ++rank) {
        EXPECT_LE(cluster[rank].counters().connections, 2U);
        EXPECT_EQ(cluster[rank].failed_transfers, 0U);
        EXPECT_EQ(cluster[rank].reports(), std::vector<std::string>{});
    }
    EXPECT_GT(cluster.total(&Counters::parkings), 0U);
    EXPECT_EQ(cluster.total(&Counters::reissued_transfers), 0U);
}

TEST_P(Capped, AnIdleLinkIsParkedAndOpensAgain) {
    Cluster cluster({.device = GetParam()});
    for (uint64_t round = 1; round <= 2; ++round) {
        ASSERT_TRUE(cluster.run_until(
            [&] { return ping_pong(cluster, 0, 1) && cluster.total(&Counters::rings) == 2; }));
        ASSERT_TRUE(cluster.run_until([&] {
            return cluster.total(&Counters::linked_peers) + cluster.total(&Counters::rings) == 0;
        }));
        EXPECT_GE(cluster.total(&Counters::parkings), 2 * round);
    }
    EXPECT_EQ(cluster.total(&Counters::failovers), 0U);
}

TEST_P(Capped, ACycleOverMorePeersThanTheCapKeepsMostOfItsLinks) {
    constexpr unsigned kPeers = 10;
    constexpr unsigned kRounds = 6;
    Layout layout = capped(kPeers + 1, 8, GetParam());
    // A new link is spared for 4 ms. If links cost nothing, a whole round can take less.
    layout.device += "\ncommand_us = 1000";
    Cluster cluster(layout);
    for (unsigned round = 0; round < kRounds; ++round) {
        for (unsigned peer = 1; peer <= kPeers; ++peer) ASSERT_TRUE(ping_pong(cluster, 0, peer));
    }
    // Least recently used would park one for every peer in every round.
    const bool has_datagrams = GetParam() != kIwarp && GetParam() != kRcOnly;
    EXPECT_LE(cluster[0].counters().parkings, has_datagrams ? 0 : kRounds * kPeers / 2);
}

TEST(Links, BusyPeersGetLinksAndQuietOnesGiveThemUp) {
    Cluster cluster(capped(6, 3));
    const auto is_linked = [&](unsigned peer) { return cluster[peer].counters().connections != 0; };
    for (unsigned peer = 1; peer < 6; ++peer) ASSERT_TRUE(ping_pong(cluster, 0, peer));
    EXPECT_EQ(cluster[0].counters().datagram_peers, 5U);
    EXPECT_EQ(cluster.total(&Counters::connections), 0U);
    for (const unsigned first : {1, 3}) {
        ASSERT_TRUE(cluster.run_until([&] {
            return ping_pong(cluster, 0, first) && ping_pong(cluster, 0, first + 1) &&
                   is_linked(first) && is_linked(first + 1);
        }));
    }
    EXPECT_TRUE(cluster.run_until([&] { return !is_linked(1) && !is_linked(2); }));
    EXPECT_TRUE(ping_pong(cluster, 1, 0));
}

TEST(Links, AJobThatFitsUnderTheCapSendsNoMessageAsADatagram) {
    Cluster cluster(capped(4, 3));
    for (unsigned peer = 1; peer < 4; ++peer) ASSERT_TRUE(ping_pong(cluster, 0, peer));
    EXPECT_EQ(cluster.total(&Counters::datagram_messages), 0U);
    EXPECT_EQ(cluster[0].counters().linked_peers, 3U);
}

TEST(Links, RingsMoveToThePeersThatAreBusyNow) {
    Layout layout{.nodes = 5};
    layout.config.max_rings = 2;
    Cluster cluster(layout);
    for (const unsigned first : {1, 3, 1}) {
        const auto written = [&](unsigned peer) { return cluster[peer].counters().ring_messages; };
        const std::array before{written(first), written(first + 1)};
        ASSERT_TRUE(cluster.run_until([&] {
            return ping_pong(cluster, first, 0) && ping_pong(cluster, first + 1, 0) &&
                   written(first) > before[0] && written(first + 1) > before[1];
        }));
        EXPECT_EQ(cluster[0].counters().rings, 2U);
    }
}

TEST(Links, TheCapComesDownWhenTheAdapterRefusesEarly) {
    Cluster cluster({.nodes = 8, .device = std::string(kRcOnly) + "\nadapter_qps = 3"});
    const uint64_t advertised = cluster[0].counters().link_cap;
    for (unsigned round = 0; round < 2; ++round) {
        for (unsigned peer = 1; peer < 8; ++peer) cluster[0].send(peer, 100);
        ASSERT_TRUE(cluster.settle());
    }
    EXPECT_LT(cluster[0].counters().link_cap, advertised / 2);
    EXPECT_EQ(cluster[0].reports(), std::vector<std::string>{});
}

TEST(Links, TheRanksOfAHostShareItsQueuePairs) {
    Cluster cluster({.nodes = 4, .device = "max_qp = 48", .nodes_per_host = 4});
    EXPECT_LE(cluster[0].counters().link_cap, 12U);
}

TEST(Links, ARefusalNamesTheLimitAndNotThePeer) {
    Cluster cluster;
    cluster[0].arm("fail_create_qp count=always");
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.run_until([&] { return !cluster[0].lost_peers.empty(); }));
    const std::string text = cluster[0].reports("lost").at(0);
    EXPECT_TRUE(mentions(text, "the adapter has no more queue pairs"));
    EXPECT_FALSE(mentions(text, "Check that the peer"));
}

TEST(Links, APeerOfAnotherJobThatCannotBeReachedIsFreed) {
    Cluster cluster({.job_per_node = true});
    cluster.board.on_card_look_up = [](unsigned, unsigned) { return false; };
    EXPECT_THROW(cluster[0].peer(1), std::runtime_error);
    EXPECT_TRUE(cluster.run_until([&] { return cluster[0].counters().peers == 0; }));
}

TEST(Links, ThePeersOfAJobThatHasDisconnectedAreFreed) {
    for (const bool datagrams : {false, true}) {
        Layout layout{.job_per_node = true};
        layout.config.use_datagrams = datagrams;
        Cluster cluster(layout);
        // The second time, only one end has forgotten the other.
        for (const bool both : {true, false, true}) {
            for (unsigned count = 0; count < 20; ++count) ASSERT_TRUE(ping_pong(cluster, 0, 1));
            cluster[0].release(1);
            if (both) cluster[1].release(0);
            ASSERT_TRUE(
                cluster.run_until([&] { return cluster.total(&Counters::peers) == !both; }));
            EXPECT_TRUE(
                cluster.run_until([&] { return cluster.total(&Counters::connections) == 0; }));
        }
    }
}

TEST(Links, APeerIsFreedThoughAnotherPeersMessageWaitsForTheApplication) {
    Cluster cluster({.nodes = 3, .job_per_node = true});
    ASSERT_TRUE(ping_pong(cluster, 0, 1));
    ASSERT_TRUE(ping_pong(cluster, 0, 2));
    cluster[0].in_mpi = false;
    cluster[2].send(0, 8);
    cluster[2].engine->wake_behind_messages(cluster[2].peer(0));
    ASSERT_TRUE(cluster.run_until(
        [&] { return cluster[2].engine->has_acknowledged_all(cluster[2].peer(0)); }));
    cluster[0].release(1);
    cluster[1].close();
    EXPECT_TRUE(cluster.run_until([&] { return cluster[0].counters().peers == 1; }));
    cluster[0].in_mpi = true;
    EXPECT_TRUE(cluster.settle());
}

}  // namespace
}  // namespace openib::engine_test
