// Failures that are survived, and those that end in one message.
#include "tests/unit/engine_rig.h"
#include "tests/unit/fabric_support.h"

namespace openib::engine_test {
namespace {

using fabric_test::mentions;

// Leaves each end with a ring for the other.
void warm_up(Cluster& cluster) {
    const auto has_ring = [&](unsigned rank) {
        cluster[rank].send(1 - rank, 8);
        return cluster.settle() && cluster[rank].counters().ring_messages != 0;
    };
    ASSERT_TRUE(cluster.run_until([&] { return has_ring(0) && has_ring(1); }));
}

testing::AssertionResult exchange(Cluster& cluster, unsigned messages = 40) {
    static uint64_t key = 0;
    const ByteView bytes = sample(++key, 100'000);
    for (unsigned count = 0; count < messages; ++count) {
        cluster[0].send(1, count % 4 ? 32 : 20'000);
        cluster[1].send(0, count % 4 ? 700 : 8);
    }
    cluster[0].put(1, 8, bytes, true, [&] { cluster[0].get(1, 8, bytes); });
    if (auto settled = cluster.settle(); !settled) return settled;
    if (cluster[0].failed_transfers == 0) return testing::AssertionSuccess();
    return testing::AssertionFailure() << cluster[0].reports().back();
}

testing::AssertionResult rail_carries(Cluster& cluster, unsigned rail) {
    const uint64_t before = cluster[0].counters().rail_bytes(rail);
    return cluster.run_until(
        [&] { return exchange(cluster, 0) && cluster[0].counters().rail_bytes(rail) > before; });
}

// Traffic goes on, over a connection that is newer than `count` says.
testing::AssertionResult reconnects(Cluster& cluster, uint64_t& count) {
    const uint64_t before = count;
    return cluster.run_until([&] {
        return exchange(cluster) && (count = cluster[0].counters().reconnections) > before;
    });
}

// The text of the one message with which rank 0 gives rank 1 up.
std::string only_loss(Cluster& cluster) {
    EXPECT_TRUE(cluster.run_until([&] { return !cluster[0].lost_peers.empty(); }));
    EXPECT_EQ(cluster[0].send(1, 8), Engine::Sent::kLost);
    cluster.run_for(5s);
    EXPECT_EQ(cluster[0].lost_peers, std::vector<unsigned>{1});
    const std::vector<std::string> reports = cluster[0].reports("lost");
    EXPECT_EQ(reports.size(), 1U);
    return reports.empty() ? "" : reports[0];
}

class Recovery : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Engine, Recovery, testing::Values("", kRoce, kIwarp, kRcOnly));

TEST_P(Recovery, EachKindOfBrokenRequestIsReplayed) {
    Cluster cluster({.device = GetParam()});
    warm_up(cluster);
    uint64_t count = 0;
    for (const char* fault : {"qp_error after=5", "lost_ack op=send", "half_write op=write",
                              "delayed_write ms=20", "lost_ack op=read", "fail_post errno=EIO"}) {
        cluster[0].arm(fault);
        ASSERT_TRUE(reconnects(cluster, count)) << fault;
    }
    // A fault can strike the engine's own requests instead, such as a probe.
    EXPECT_TRUE(cluster.run_until([&] {
        const Counters counters = cluster[0].counters();
        if (counters.replayed_messages != 0 && counters.reissued_transfers != 0) return true;
        cluster[0].arm("qp_error");
        cluster[0].send(1, 8);
        cluster[0].put(1, 8, sample(1, 1000));
        return !static_cast<bool>(cluster.settle());
    }));
    EXPECT_TRUE(
        mentions(describe(cluster[0].events(health::Kind::kRecovery).at(0)), "No data was lost"));
}

TEST_P(Recovery, ADriverThatIsSlowToDestroyAQueuePairHoldsNothingUp) {
    Cluster cluster({.device = GetParam()});
    warm_up(cluster);
    const auto queue_pairs = [] { return softhca_counter("live_qps", nullptr, 0); };
    const int64_t before = queue_pairs();
    cluster[0].arm("qp_error; slow_destroy_qp ms=1000");
    uint64_t count = 0;
    ASSERT_TRUE(reconnects(cluster, count));
    EXPECT_GT(queue_pairs(), before);
    EXPECT_TRUE(cluster.run_until([&] { return queue_pairs() <= before; }));
}

TEST_P(Recovery, OneRailOutlastsAnOutageAtEitherEnd) {
    Cluster cluster({.device = GetParam()});
    warm_up(cluster);
    for (const softhca_link outage : {SOFTHCA_LINK_DOWN, SOFTHCA_LINK_SILENT}) {
        for (const unsigned end : {0, 1}) {
            const uint64_t before = cluster.total(&Counters::failovers);
            cluster[end].set_link(outage);
            cluster[0].send(1, 8);
            cluster[1].send(0, 2000);
            cluster.run_for(20s);
            cluster[end].set_link(SOFTHCA_LINK_UP);
            ASSERT_TRUE(exchange(cluster, 8));
            EXPECT_GT(cluster.total(&Counters::failovers), before);
        }
    }
}

TEST_P(Recovery, EitherOfTwoRailsTakesOverAndTheOtherIsUsedAgain) {
    Cluster cluster({.rails = 2, .device = GetParam()});
    for (const unsigned rail : {0, 1}) {
        ASSERT_TRUE(rail_carries(cluster, rail));
        cluster[0].set_link(rail == 0 ? SOFTHCA_LINK_DOWN : SOFTHCA_LINK_SILENT, rail);
        ASSERT_TRUE(exchange(cluster));
        cluster[0].set_link(SOFTHCA_LINK_UP, rail);
        ASSERT_TRUE(rail_carries(cluster, rail));
    }
}

TEST_P(Recovery, NeitherProcessHasToBeInMpi) {
    Cluster cluster({.device = GetParam()});
    warm_up(cluster);
    cluster[0].in_mpi = cluster[1].in_mpi = false;
    cluster[0].arm("qp_error");
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.run_until([&] { return cluster[0].counters().replayed_messages != 0; }));
    cluster[1].in_mpi = true;
    EXPECT_TRUE(cluster.settle());
}

TEST_P(Recovery, FailingVerbsAreTriedAgain) {
    Cluster cluster({.device = GetParam()});
    for (const unsigned rank : {0, 1})
        cluster[rank].arm("fail_create_qp; fail_create_cq; fail_modify_qp after=1; fail_create_ah");
    ASSERT_TRUE(exchange(cluster));
    ASSERT_EQ(softhca_arm_faults("fail_register count=always; fail_post rate=0.1"), 0);
    ASSERT_TRUE(exchange(cluster, 100));
    EXPECT_GT(cluster[0].counters().registration_failures, 0U);
}

TEST_P(Recovery, APathThatNeverReturnsEndsAllWorkWithOneMessage) {
    Cluster cluster({.nodes = 3, .device = GetParam()});
    warm_up(cluster);
    cluster[1].set_link(SOFTHCA_LINK_SILENT);
    cluster[0].send(1, 8);
    cluster[0].get(1, 0, sample(1, 5000));
    cluster[0].put(1, 0, sample(1, 5000), false);
    const std::string text = only_loss(cluster);
    for (const char* part : {"rank 0 on ", "(n0r0:1)", "rank 1 on ", "(n1r0:1)",
                             GetParam() == kIwarp ? "retry counter exceeded" : "no answer for 8 s",
                             "btl_openib_reconnect_timeout"})
        EXPECT_TRUE(mentions(text, part));
    EXPECT_TRUE(cluster.run_until([&] { return cluster[0].failed_transfers == 2; }));
    bool arrived = false;
    cluster[0].send(2, 8, [&] { arrived = true; });
    EXPECT_TRUE(cluster.run_until([&] { return arrived; }));
}

TEST(Recovery, APeerThatNeverAnswersAHandshakeIsGivenUp) {
    Cluster cluster;
    cluster[1].set_link(SOFTHCA_LINK_SILENT);
    cluster[0].send(1, 8);
    const std::string text = only_loss(cluster);
    EXPECT_TRUE(mentions(text, "(n1r0:1): no answer to the handshake"));
}

TEST(Recovery, ASenderWithNoCreditLeftNoticesThatThePeerHasGone) {
    Cluster cluster({.device = kRcOnly});
    ASSERT_TRUE(exchange(cluster));
    cluster[1].arm("fail_post count=always");
    for (unsigned count = 0; count < 40; ++count) cluster[0].send(1, 2000);
    cluster.run_for(2s);
    cluster[1].set_link(SOFTHCA_LINK_SILENT);
    EXPECT_TRUE(mentions(only_loss(cluster), "No path worked"));
}

TEST(Recovery, AHelloThatIsNeverAnsweredIsGivenUpAfterTheLinkTimeout) {
    std::atomic<unsigned> links = 0;
    Cluster cluster({.device = kRcOnly});
    cluster.board.tamper = [&, last = uint64_t{0}](Bytes& bytes) mutable {
        const Handshake message = *read_plain<Handshake>(bytes);
        if (message.step == Handshake::Step::kRequest && message.from.rank == 0)
            links += std::exchange(last, message.link_id) != message.link_id;
    };
    cluster[1].arm("fail_post count=always");
    const Time start = Clock::now();
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.run_until([&] { return links > 1; }));
    EXPECT_LT(Clock::now() - start, cluster.layout.config.reconnect_timeout);
    softhca_clear_faults();
    EXPECT_TRUE(cluster.settle());
}

TEST(Recovery, AShortOutageIsLeftToTheAdapter) {
    Cluster cluster;
    warm_up(cluster);
    cluster[0].arm("port_silent ms=5000");
    ASSERT_TRUE(exchange(cluster));
    EXPECT_EQ(cluster.total(&Counters::failovers), 0U);
}

TEST(Recovery, TheDeadlineFindsALinkThatTheAdapterWouldRetryForGood) {
    Layout layout{.rails = 2};
    layout.config.queue_pair.ack_timeout = 0;
    Cluster cluster(layout);
    warm_up(cluster);
    cluster[1].set_link(SOFTHCA_LINK_SILENT, cluster[0].counters().rail0_bytes != 0 ? 0 : 1);
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    EXPECT_TRUE(mentions(describe(cluster[0].events(health::Kind::kRecovery).at(0)),
                         "btl_openib_link_timeout"));
}

TEST(Recovery, ALateWriteCannotLandOnTheReplay) {
    Cluster cluster;
    warm_up(cluster);
    const ByteView last = sample(2, 4000);
    cluster[0].arm("delayed_write ms=60");
    cluster[0].put(1, 0, sample(1, 4000), true, [&] { cluster[0].put(1, 0, last); });
    ASSERT_TRUE(cluster.settle());
    cluster.run_for(80ms);
    EXPECT_EQ(std::memcmp(cluster[1].window(), last.data(), last.size()), 0);
}

TEST(Recovery, APausedSenderOutlivesAFailure) {
    Cluster cluster;
    warm_up(cluster);
    cluster[1].in_mpi = false;
    for (unsigned count = 0; count < 1000; ++count) cluster[0].send(1, 16'000);
    uint64_t sent = 0;
    ASSERT_TRUE(cluster.run_until([&] {
        cluster.run_for(1s);
        const uint64_t before = std::exchange(sent, cluster[0].counters().send_bytes);
        // The mailbox's 8 MiB include a header for each message, which `sent` leaves out.
        return sent > 8'000'000 && sent == before;
    }));
    cluster[0].arm("lost_ack");
    ASSERT_TRUE(cluster.run_until([&] { return cluster[0].counters().failovers != 0; }));
    cluster[1].in_mpi = true;
    EXPECT_TRUE(cluster.settle());
}

TEST(Recovery, ALongQueueOutlivesManyFailures) {
    Cluster cluster;
    std::memcpy(cluster[1].window(), sample(1, 64).data(), 64);
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    std::string faults;
    for (unsigned count = 1; count <= 40; ++count)
        faults += fmt::format("qp_error op=read after={};", 3 * count);
    cluster[0].arm(faults);
    for (unsigned count = 0; count < 130; ++count) cluster[0].get(1, 0, sample(1, 64));
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].failed_transfers, 0U);
    EXPECT_GT(cluster[0].counters().failovers, 32U);
}

TEST(Recovery, NewAddressesAndPartitionsAreFollowed) {
    Cluster cluster({.port = "pkeys = 0xffff, 0x8001"});
    uint64_t count = 0;
    ASSERT_TRUE(exchange(cluster));
    ASSERT_EQ(softhca_set_lid("n1r0", 1, 999), 0);
    ASSERT_TRUE(reconnects(cluster, count));
    ASSERT_EQ(softhca_set_lid("n0r0", 1, 777), 0);
    ASSERT_EQ(softhca_set_lid("n1r0", 1, 888), 0);
    ASSERT_TRUE(reconnects(cluster, count));
    ASSERT_EQ(softhca_set_pkey("n0r0", 1, 1, 0xffff), 0);
    ASSERT_EQ(softhca_set_pkey("n0r0", 1, 0, 0x8001), 0);
    ASSERT_TRUE(reconnects(cluster, count));
    ASSERT_EQ(softhca_set_pkey(nullptr, 1, 0, 0x8002), 0);
    ASSERT_EQ(softhca_set_pkey(nullptr, 1, 1, 0), 0);
    ASSERT_TRUE(reconnects(cluster, count));
}

// The lower rank's request usually stands, but here it goes to the old LID.
TEST(Recovery, RequestsThatCrossAfterANewLidMakeALink) {
    Layout layout;
    layout.config.carriers.has_name_service = false;
    layout.config.carriers.name_service_priority = 0;
    Cluster cluster(layout);
    cluster[0].peer(1);
    ASSERT_EQ(softhca_set_lid("n1r0", 1, 999), 0);
    cluster[0].send(1, 8);
    cluster.run_for(100ms);
    const Time start = Clock::now();
    cluster[1].send(0, 8);
    ASSERT_TRUE(cluster.settle());
    EXPECT_LT(Clock::now() - start, 1s);
}

// Through the name service a handshake succeeds on any path, and brings the new LID.
TEST(Recovery, ADeadRailWithANewLidIsLeftForTheOther) {
    Cluster cluster({.rails = 2, .device = kRcOnly});
    cluster[0].peer(1);
    ASSERT_EQ(softhca_set_lid("n1r0", 1, 999), 0);
    cluster[0].set_link(SOFTHCA_LINK_SILENT);
    cluster.run_for(1s);
    cluster[0].send(1, 8);
    EXPECT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].lost_peers, std::vector<unsigned>{});
}

TEST(Recovery, AnAttemptInAPartitionThatWasLeftDoesNotHoldUpTheNext) {
    Layout layout;
    layout.config.carriers.datagram_priority = 0;
    Cluster cluster(layout);
    ASSERT_EQ(softhca_set_pkey("n1r0", 1, 0, 0x8002), 0);
    cluster.run_for(1s);
    cluster[0].send(1, 8);
    cluster.run_for(1s);
    ASSERT_EQ(softhca_set_pkey("n0r0", 1, 0, 0x8002), 0);
    EXPECT_TRUE(cluster.settle());
}

TEST(Recovery, ANewIpAddressIsFollowed) {
    Cluster cluster({.device = kRoce, .port = "gid.0 = ipv4 v2"});
    uint64_t count = 0;
    ASSERT_TRUE(exchange(cluster));
    const ibv_gid address = {.raw = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10, 9, 9, 9}};
    ASSERT_EQ(softhca_set_gid("n1r0", 1, 0, &address), 0);
    EXPECT_TRUE(reconnects(cluster, count));
}

TEST(Recovery, ADeadAdapterLeavesTheOther) {
    for (const unsigned end : {0, 1}) {
        Cluster cluster({.rails = 2});
        ASSERT_TRUE(rail_carries(cluster, 1));
        cluster[end].arm("device_fatal after=3");
        ASSERT_TRUE(exchange(cluster));
        ASSERT_TRUE(exchange(cluster));
        cluster[0].atomic(1, 1, {}, [](uint64_t old) { EXPECT_EQ(old, 0U); });
        ASSERT_TRUE(cluster.settle());
        EXPECT_EQ(cluster[1].first_word(), 1U);
        EXPECT_GT(cluster[0].counters().failovers, 0U);
    }
}

TEST(Recovery, TheDeathOfTheOnlyAdapterIsNamed) {
    Cluster cluster;
    warm_up(cluster);
    cluster[0].arm("device_fatal");
    cluster[0].send(1, 8);
    EXPECT_TRUE(mentions(only_loss(cluster), "the adapter failed"));
}

TEST(Recovery, AnAdapterAtomicOfUnknownOutcomeIsNeverRepeated) {
    Cluster cluster;
    cluster[0].arm("lost_ack op=atomic");
    cluster[0].atomic(1, 1, {}, [](uint64_t) { ADD_FAILURE() << "the outcome was guessed"; });
    EXPECT_TRUE(mentions(only_loss(cluster), "--mca btl_openib_atomics software"));
    EXPECT_EQ(cluster[0].failed_transfers, 1U);
    EXPECT_EQ(cluster[1].first_word(), 1U);
}

TEST(Recovery, ASoftwareAtomicTakesEffectOnce) {
    Cluster cluster({.device = kNoAtomics});
    warm_up(cluster);
    uint64_t count = 0;
    for (const char* fault : {"lost_ack op=send", "qp_error op=send"}) {
        for (const unsigned end : {0, 1}) {
            cluster[end].arm(fault);
            cluster[0].atomic(1, 1, {}, [&](uint64_t old) { EXPECT_EQ(old, count++); });
            ASSERT_TRUE(exchange(cluster, 1));
        }
    }
    EXPECT_EQ(cluster[1].first_word(), 4U);
}

TEST(Recovery, ABadKeyIsNotTriedForGood) {
    for (const char* device : {"", kIwarp}) {
        Cluster cluster({.device = device});
        cluster[1].engine->deregister_memory(cluster[1].window_region);
        cluster[0].put(1, 0, sample(1, 1000));
        EXPECT_TRUE(mentions(only_loss(cluster), "a put of 1000 bytes"));
    }
}

TEST(Recovery, WithoutFailoverTheFirstFailureIsTheEnd) {
    Layout layout;
    layout.config.failover = false;
    Cluster cluster(layout);
    warm_up(cluster);
    cluster[0].arm("qp_error");
    cluster[0].send(1, 8);
    EXPECT_TRUE(mentions(only_loss(cluster), "btl_openib_failover"));
}

}  // namespace
}  // namespace openib::engine_test
