// What the engine tells the account of link health.
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

using health::Kind;

// `keys` gives those of each host's second port.
Layout two_rails(const std::function<std::string(unsigned host)>& keys) {
    Layout layout{.rails = 2};
    layout.adapter = [keys](unsigned host, unsigned rail) {
        return "[port 1]\n" + (rail == 0 ? "wire = first" : keys(host));
    };
    return layout;
}

// Keeps large puts going from rank 0, which makes it want every rail.
testing::AssertionResult put_until(Cluster& cluster, const std::function<bool()>& done) {
    return cluster.run_until([&] {
        cluster[0].put(1, 0, sample(1, 256 << 10));
        cluster[0].send(1, 8);
        EXPECT_TRUE(cluster.settle());
        cluster.run_for(50ms);
        return done();
    });
}

testing::AssertionResult put_for(Cluster& cluster, Duration time) {
    return put_until(cluster, [end = Clock::now() + time] { return Clock::now() > end; });
}

TEST(Health, RailsOnSeparateNetworksAreNotDead) {
    Cluster cluster(two_rails([](unsigned) { return "wire = second"; }));
    ASSERT_TRUE(put_for(cluster, 12s));
    EXPECT_NE(cluster[0].counters().rail1_bytes, 0U);
    EXPECT_TRUE(cluster[0].events(Kind::kDeadRail).empty());
}

TEST(Health, AStrayEthernetPortIsNoDeadRail) {
    Layout layout{.rails = 2};
    layout.adapter = [](unsigned, unsigned rail) {
        return rail == 0 ? "" : "transport = roce\n[port 1]\nsilent = yes";
    };
    Cluster cluster(layout);
    ASSERT_TRUE(put_for(cluster, 12s));
    EXPECT_TRUE(cluster[0].events(Kind::kDeadRail).empty());
}

// On one network our second port still reaches the peer's first, and the rail is dead all the same.
TEST(Health, ASilentPortIsToldOnceAndSoIsItsReturn) {
    for (const char* wire : {"wire = first", "wire = second"}) {
        Cluster cluster(two_rails([&](unsigned) { return wire; }));
        cluster[1].set_link(SOFTHCA_LINK_SILENT, 1);
        ASSERT_TRUE(
            put_until(cluster, [&] { return !cluster[0].events(Kind::kDeadRail).empty(); }));
        ASSERT_TRUE(put_for(cluster, 6s));
        const std::vector<health::Event> dead = cluster[0].events(Kind::kDeadRail);
        ASSERT_EQ(dead.size(), 1U);
        EXPECT_EQ(dead[0].local.port, cluster[0].adapter(1) + ":1");
        EXPECT_EQ(dead[0].remote->port, cluster[1].adapter(1) + ":1");
        cluster[1].set_link(SOFTHCA_LINK_UP, 1);
        EXPECT_TRUE(
            put_until(cluster, [&] { return cluster[0].events(Kind::kRailBack).size() == 1; }));
    }
}

TEST(Health, ADeadRailIsFoundWithoutDatagrams) {
    Layout layout{.rails = 2, .device = kRcOnly};
    Cluster cluster(layout);
    cluster[1].set_link(SOFTHCA_LINK_SILENT, 1);
    ASSERT_TRUE(put_until(cluster, [&] { return !cluster[0].events(Kind::kDeadRail).empty(); }));
    EXPECT_EQ(cluster[0].events(Kind::kDeadRail)[0].remote->port, cluster[1].adapter(1) + ":1");
}

TEST(Health, AnIdlePortThatFlapsIsTold) {
    Cluster cluster;
    for (size_t flaps = 1; flaps <= 3; ++flaps) {
        cluster[0].set_link(SOFTHCA_LINK_DOWN);
        ASSERT_TRUE(
            cluster.run_until([&] { return cluster[0].events(Kind::kPortDown).size() == flaps; }));
        cluster.run_for(20ms);
        cluster[0].set_link(SOFTHCA_LINK_UP);
        ASSERT_TRUE(
            cluster.run_until([&] { return cluster[0].events(Kind::kPortUp).size() == flaps; }));
        EXPECT_GE(cluster[0].events(Kind::kPortUp).back().pause, 20ms);
    }
}

}  // namespace
}  // namespace openib::engine_test
