// Heartbeats between jobs. Each node is a job of its own.
#include "tests/unit/engine_rig.h"
#include "tests/unit/fabric_support.h"

namespace openib::engine_test {
namespace {

using fabric_test::mentions;

class OtherJobs : public testing::TestWithParam<const char*> {
protected:
    // As in making a communicator, both ends do it together.
    void depend() {
        const std::jthread other([this] {
            cluster_[1].engine->depend_on(std::array{ProcessName{1, 0}});
        });
        cluster_[0].engine->depend_on(std::array{ProcessName{2, 1}});
    }

    // Neither the fabric nor the name service reaches it any more.
    void kill() {
        is_dead_ = true;
        cluster_[1].set_link(SOFTHCA_LINK_SILENT);
    }

    void SetUp() override {
        cluster_.board.tamper = [this](Bytes& message) {
            if (is_dead_ || name_service_is_dead_) message.clear();
        };
    }

    void expect_no_alarm() {
        cluster_.run_for(cluster_.layout.config.reconnect_timeout * 3 / 2);
        EXPECT_EQ(cluster_[0].reports(), std::vector<std::string>{});
    }

    std::atomic<bool> is_dead_ = false;
    std::atomic<bool> name_service_is_dead_ = false;
    Cluster cluster_{{.device = GetParam(), .job_per_node = true}};
};
INSTANTIATE_TEST_SUITE_P(Engine, OtherJobs, testing::Values("", kIwarp));

TEST_P(OtherJobs, AQuietPeerCostsNoLinkAndItsDeathIsALoss) {
    depend();
    cluster_[1].in_mpi = false;
    expect_no_alarm();
    EXPECT_EQ(cluster_.total(&Counters::connections), 0U);
    kill();
    ASSERT_TRUE(cluster_.run_until([&] { return !cluster_[0].lost_peers.empty(); }));
    EXPECT_TRUE(mentions(cluster_[0].reports("lost").at(0), "no sign of life"));
}

TEST_P(OtherJobs, AnIdleLinkDoesNotHideADeath) {
    depend();
    cluster_[1].send(0, 8);
    ASSERT_TRUE(cluster_.settle());
    kill();
    EXPECT_TRUE(cluster_.run_until([&] { return !cluster_[0].lost_peers.empty(); }));
}

TEST_P(OtherJobs, APeerThatOnlyItsAdapterAnswersForIsKept) {
    depend();
    cluster_[1].send(0, 8);
    ASSERT_TRUE(cluster_.settle());
    name_service_is_dead_ = true;
    cluster_[1].arm("datagram_loss count=always");
    expect_no_alarm();
}

TEST_P(OtherJobs, APeerThatFinalizesWithoutAWordCausesNoAlarm) {
    depend();
    cluster_[1].close();
    expect_no_alarm();
}

TEST_P(OtherJobs, APeerThatWeHavePartedFromMayDieAndIsFreed) {
    depend();
    depend();
    cluster_[0].engine->part_from(2);
    cluster_[0].engine->part_from(2);
    kill();
    expect_no_alarm();
    EXPECT_TRUE(cluster_.run_until([&] { return cluster_[0].counters().peers == 0; }));
}

// The look-ups of cards show how many are chosen.
TEST(LargeOtherJob, AFewStandForAJobUnlessItOutlivesItsRanks) {
    for (const bool launcher_ends_job : {true, false}) {
        Layout layout;
        layout.config.wait_for_stopped = launcher_ends_job;
        Cluster cluster(layout);
        size_t look_ups = 0;
        cluster.board.on_card_look_up = [&](unsigned, unsigned) { return ++look_ups == 0; };
        std::vector<ProcessName> members;
        for (uint32_t rank = 0; rank < 5000; ++rank) members.push_back({7, rank});
        cluster[0].engine->depend_on(members);
        cluster[0].engine->depend_on(members);
        EXPECT_EQ(look_ups, launcher_ends_job ? 8 : members.size());
    }
}

}  // namespace
}  // namespace openib::engine_test
