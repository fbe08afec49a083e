// Finalizing, and starting again.
#include "tests/sim/scheduler.h"
#include "tests/unit/engine_rig.h"
#include "tests/unit/fabric_support.h"

namespace openib::engine_test {
namespace {

using fabric_test::mentions;

class Restart : public testing::TestWithParam<std::pair<const char*, bool>> {};
INSTANTIATE_TEST_SUITE_P(Engine, Restart,
                         testing::Values(std::pair("", false), std::pair("", true),
                                         std::pair(kIwarp, false), std::pair(kRcOnly, false)));

TEST_P(Restart, APeerThatStartsAgainIsReachedWhoeverSpeaksFirst) {
    Layout layout{.device = GetParam().first};
    layout.config.use_datagrams = GetParam().second;
    Cluster cluster(layout);
    for (const unsigned first : {0, 0, 1, 0}) {
        for (unsigned count = 0; count < 30; ++count) {
            cluster[first].send(1 - first, 8, [&] { cluster[1 - first].send(first, 3000); });
            ASSERT_TRUE(cluster.settle());
        }
        cluster[1].close();
        cluster[1].open();
    }
    EXPECT_EQ(cluster[0].reports(), std::vector<std::string>{});
}

// Keeps rank 0's progress thread from running, as a busy host might.
class HeldProgressThread {
public:
    HeldProgressThread() { sim::set_held(thread_, true); }
    ~HeldProgressThread() { sim::set_held(thread_, false); }

private:
    sim::Thread& thread_ = *sim::threads_named("openib").at(0);
};

TEST_P(Restart, WhatCrossesAGoodbyeReachesTheNextEngineUnlessNobodyWaitsForIt) {
    for (const unsigned earlier : {1, 40}) {  // enough for a ring
        Layout layout{.device = GetParam().first};
        layout.config.use_datagrams = GetParam().second;
        Cluster cluster(layout);
        for (unsigned count = 0; count < earlier; ++count) {
            cluster[0].send(1, 8, [&] { cluster[1].send(0, 8); });
            ASSERT_TRUE(cluster.settle());
        }
        ASSERT_TRUE(cluster.run_until(
            [&] { return cluster[1].engine->has_acknowledged_all(cluster[1].peer(0)); }));
        std::optional<HeldProgressThread> held(std::in_place);
        cluster[1].close();
        cluster[1].open();
        std::atomic<unsigned> stale = 0;
        cluster[1].on_other_message = [&](Peer&, uint8_t, ByteView) { ++stale; };
        Engine& engine = *cluster[0].engine;
        Peer& peer = cluster[0].peer(1);
        for (const size_t size : {8, 3000, 100'000, 8}) {
            engine.send(peer, engine.allocate(peer, 8), kDispensableTag, 8, nullptr);
            cluster[0].send(1, size);
        }
        held.reset();
        ASSERT_TRUE(cluster.settle());
        EXPECT_EQ(stale, 0U);
        EXPECT_EQ(cluster[0].reports(), std::vector<std::string>{});
    }
}

// Whichever adapter is read first, the old engine's goodbye must not be taken for the new one's.
TEST(Closing, AGoodbyeThatIsReadAfterTheNextEnginesDatagramIsIgnored) {
    for (const unsigned first_rail : {0, 1}) {
        Layout layout{.rails = 2};
        layout.config.use_datagrams = true;
        layout.adapter = [](unsigned, unsigned rail) {
            return fmt::format("[port 1]\nwire = {}", rail);
        };
        Cluster cluster(layout);
        cluster[1].set_link(SOFTHCA_LINK_DOWN, 1 - first_rail);
        cluster.run_for(1s);
        cluster[1].send(0, 8);
        ASSERT_TRUE(cluster.settle());
        cluster.run_for(1s);
        {
            const HeldProgressThread held;
            cluster[1].close();
            cluster[1].set_link(SOFTHCA_LINK_UP, 1 - first_rail);
            cluster[1].set_link(SOFTHCA_LINK_DOWN, first_rail);
            cluster[1].open();
            cluster[1].send(0, 8, [&] { cluster[0].send(1, 8); });
            sim::sleep_for(10ms);
        }
        sim::sleep_for(10ms);
        EXPECT_TRUE(cluster.settle());
    }
}

// Otherwise MPI_Wait would last until btl_openib_reconnect_timeout.
TEST_P(Restart, ACancelThatCrossesAGoodbyeDoesNotWaitForTheNextEngine) {
    Layout layout{.device = GetParam().first};
    layout.config.use_datagrams = GetParam().second;
    Cluster cluster(layout);
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    Engine& engine = *cluster[0].engine;
    Peer& peer = cluster[0].peer(1);
    std::optional<HeldProgressThread> held(std::in_place);
    cluster[1].close();
    for (unsigned count = 0; count < 3 && engine.presence_of(peer) == Presence::kPresent; ++count)
        engine.send(peer, engine.allocate(peer, 8), kCancelTag, 8, nullptr);
    held.reset();
    EXPECT_TRUE(cluster.run_until([&] { return engine.presence_of(peer) == Presence::kLeft; }));
    EXPECT_EQ(cluster[0].reports(), std::vector<std::string>{});
}

TEST(Closing, TheNextEngineNeverGetsTheRestOfAMessage) {
    Layout layout;
    layout.config.use_datagrams = true;
    Cluster cluster(layout);
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    ASSERT_TRUE(cluster.run_until(
        [&] { return cluster[0].engine->has_acknowledged_all(cluster[0].peer(1)); }));
    const uint64_t before = cluster[0].counters().datagram_messages;
    cluster[0].arm("datagram_loss after=2 count=1000000");
    cluster[0].send(1, 20'000);
    cluster[1].stop_expecting(0);
    ASSERT_TRUE(
        cluster.run_until([&] { return cluster[0].counters().datagram_messages > before + 2; }));
    cluster.run_for(400ms);
    cluster[1].close();
    cluster[1].open();
    ASSERT_TRUE(cluster.run_until([&] { return !cluster[0].reports("lost").empty(); }));
    EXPECT_TRUE(mentions(cluster[0].reports("lost")[0], "a long message to it was under way"));
}

// Otherwise the last message would wait for the peer's next engine, and arrive twice.
TEST(Closing, TheHandshakesGoodbyeAcknowledgesWhatHasArrived) {
    Layout layout;
    layout.config.carriers.has_name_service = true;
    layout.job_per_node = true;
    layout.config.use_datagrams = true;
    Cluster cluster(layout);
    cluster[1].send(0, 8);
    ASSERT_TRUE(cluster.settle());
    ASSERT_TRUE(cluster.run_until(
        [&] { return cluster[1].engine->has_acknowledged_all(cluster[1].peer(0)); }));
    cluster[1].arm("datagram_loss count=1000000");
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    cluster[1].close();
    Engine& engine = *cluster[0].engine;
    EXPECT_TRUE(cluster.run_until(
        [&] { return engine.presence_of(cluster[0].peer(1)) == Presence::kLeft; }));
    EXPECT_EQ(cluster[0].reports(), std::vector<std::string>{});
}

TEST_P(Restart, AnAttemptAtTheOldEngineGivesItsSlotBack) {
    Layout layout{.device = GetParam().first};
    layout.config.use_datagrams = false;
    layout.config.max_links = 2;
    Cluster cluster(layout);
    cluster[1].close();
    cluster[0].send(1, 8);
    cluster.run_for(400ms);
    cluster[1].open();
    cluster[1].send(0, 8);
    ASSERT_TRUE(cluster.settle());
    cluster[1].close();
    cluster[1].open();
    cluster[0].send(1, 8);
    EXPECT_TRUE(cluster.settle());
}

TEST(Closing, MessagesForAPeerThatNeverStartsAgainAreReported) {
    Cluster cluster;
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    cluster[1].close();
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.run_until([&] { return !cluster[0].reports().empty(); }));
    EXPECT_TRUE(mentions(cluster[0].reports()[0], "the peer had finalized"));
}

TEST(Closing, ACreditDoesNotWaitForAPeerToStartAgain) {
    Cluster cluster;
    cluster[1].send(0, 8);
    ASSERT_TRUE(cluster.settle());
    cluster[1].close();
    Engine& engine = *cluster[0].engine;
    Peer& gone = cluster[0].peer(1);
    ASSERT_TRUE(cluster.run_until([&] { return engine.presence_of(gone) == Presence::kLeft; }));
    engine.send(gone, engine.allocate(gone, 8), kDispensableTag, 8, nullptr);
    EXPECT_EQ(engine.presence_of(gone), Presence::kLeft);
}

// The launcher's fence does not cover a peer under srun, or one of another job.
std::vector<Layout> without_a_fence() {
    std::vector<Layout> layouts{{}, {.job_per_node = true}};
    layouts[0].config.carriers.has_name_service = false;
    return layouts;
}

TEST(Closing, ALastMessageOutlastsAnOutageThatIsLongerThanTheCloseTimeout) {
    for (const Layout& layout : without_a_fence()) {
        Cluster cluster(layout);
        cluster[0].send(1, 8);
        ASSERT_TRUE(cluster.settle());
        cluster[1].set_link(SOFTHCA_LINK_SILENT);
        cluster[0].send(1, 8);
        const std::jthread repair([&] {
            std::this_thread::sleep_for(3 * layout.config.close_timeout);
            cluster[1].set_link(SOFTHCA_LINK_UP);
        });
        cluster[0].close();
        ASSERT_TRUE(cluster.settle());
        EXPECT_EQ(cluster[0].reports(), std::vector<std::string>{});
    }
}

TEST(Closing, ALastMessageWithNoPathIsALossAfterTheReconnectTimeout) {
    std::vector<Layout> layouts = without_a_fence();
    layouts.emplace_back();
    for (const Layout& layout : layouts) {
        const bool is_fenced = &layout == &layouts.back();
        Cluster cluster(layout);
        cluster[0].send(1, 8);
        ASSERT_TRUE(cluster.settle());
        cluster[1].set_link(SOFTHCA_LINK_SILENT);
        cluster[0].send(1, 8);
        cluster[0].close();
        const std::vector<std::string> reports = cluster[0].reports();
        ASSERT_EQ(reports.size(), is_fenced ? 0U : 1U);
        EXPECT_TRUE(is_fenced || mentions(reports[0], "No path worked for 60 s"));
    }
}

// Otherwise a late credit or acknowledgement of the layer above would count as a lost message.
TEST(Closing, APeerWhoseLinkWasParkedHearsOfItWhereThereIsNoFence) {
    for (const Layout& layout : without_a_fence()) {
        Cluster cluster(layout);
        cluster[1].send(0, 8);
        ASSERT_TRUE(cluster.settle());
        ASSERT_TRUE(cluster.run_until([&] { return cluster.total(&Counters::parkings) == 2; }));
        cluster[1].close();
        cluster[0].send(1, 8);
        cluster[0].close();
        EXPECT_EQ(cluster[0].reports(), std::vector<std::string>{});
    }
}

// Nothing can carry a goodbye there once the link has gone.
TEST(Closing, ACreditForAPeerThatHasGoneInSilenceIsNoLoss) {
    for (const bool closes_at_once : {true, false}) {
        Layout layout{.device = kIwarp};
        layout.config.carriers.has_name_service = false;
        layout.config.carriers.name_service_priority = 0;
        Cluster cluster(layout);
        cluster[1].send(0, 8);
        ASSERT_TRUE(cluster.settle());
        ASSERT_TRUE(cluster.run_until([&] { return cluster.total(&Counters::parkings) == 2; }));
        cluster[1].close();
        Engine& engine = *cluster[0].engine;
        Peer& gone = cluster[0].peer(1);
        engine.send(gone, engine.allocate(gone, 8), kDispensableTag, 8, nullptr);
        if (!closes_at_once) cluster.run_for(4 * layout.config.reconnect_timeout);
        cluster[0].close();
        EXPECT_EQ(cluster[0].reports("lost"), std::vector<std::string>{});
    }
}

TEST(Closing, APeerOnDatagramsHearsOfItThoughTheFirstGoodbyesAreLost) {
    Layout layout;
    layout.config.carriers.has_name_service = false;
    layout.config.carriers.name_service_priority = 0;
    layout.config.use_datagrams = true;
    Cluster cluster(layout);
    cluster[1].send(0, 8);
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    cluster.run_for(1s);
    cluster[1].arm("datagram_loss count=4");
    cluster[1].close();
    cluster[0].send(1, 8);
    cluster[0].close();
    EXPECT_EQ(cluster[0].reports("lost"), std::vector<std::string>{});
}

TEST(Closing, ALinkThatFailsMeanwhileDoesNotMakeEitherEndWait) {
    for (const unsigned end : {0, 1}) {
        Cluster cluster;
        cluster[0].send(1, 8, [&] { cluster[1].send(0, 8); });
        ASSERT_TRUE(cluster.settle());
        cluster[end].arm("qp_error");
        const Time start = Clock::now();
        cluster[0].close();
        cluster[1].close();
        EXPECT_LT(Clock::now() - start, cluster.layout.config.close_timeout);
    }
}

}  // namespace
}  // namespace openib::engine_test
