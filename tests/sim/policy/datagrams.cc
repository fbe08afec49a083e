// Messages to peers that have no link.
#include <random>
#include <thread>

#include "tests/sim/scheduler.h"
#include "tests/unit/engine_rig.h"
#include "tests/unit/fabric_support.h"

namespace openib::engine_test {
namespace {

using fabric_test::mentions;

Layout unlinked(Layout layout = {}) {
    layout.config.use_datagrams = true;
    layout.config.promotion_threshold = INT32_MAX;
    return layout;
}

TEST(Datagrams, AFirstMessageNeedsNoQueuePairAndNoRoundTrip) {
    Cluster cluster(unlinked());
    const int64_t before = device_counter("created_qps");
    cluster[1].arm("datagram_loss count=always");  // nothing comes back
    cluster[0].send(1, 256);
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(device_counter("created_qps"), before);
}

// Whatever the fabric does to datagrams, each message arrives once, whole and in order.
TEST(Datagrams, AnyLossRepetitionAndReorderingIsRepaired) {
    uint64_t retransmissions = 0;
    for (const uint64_t seed : seeds("OPENIB_DATAGRAM_SEEDS", 20)) {
        SCOPED_TRACE(fmt::format("OPENIB_DATAGRAM_SEEDS={}", seed));
        std::mt19937_64 random(seed);
        const auto below = [&](size_t limit) { return random() % limit; };
        Layout layout = unlinked({.nodes = 3, .device = below(2) ? kRoce : ""});
        layout.config.fabric.mtu_bytes = 256U << below(5);
        // Half of them change to a link on the way, with datagrams still in flight.
        if (below(2)) layout.config.promotion_threshold = 1 + below(300);
        Cluster cluster(layout);
        const std::string faults = fmt::format(
            "seed={}; datagram_loss rate={}%; datagram_repeat rate={}%; datagram_reorder rate={}%",
            seed, 1 + below(20), 1 + below(40), 1 + below(40));
        ASSERT_EQ(softhca_arm_faults(faults.c_str()), 0);
        for (unsigned count = 0; count < 200; ++count) {
            const unsigned from = below(3);
            cluster[from].send((from + 1 + below(2)) % 3, below(below(10) ? 300 : 10'000));
            cluster[below(3)].in_mpi = below(4) != 0;
            if (below(3) == 0) cluster.step();
        }
        for (const unsigned rank : {0, 1, 2}) cluster[rank].in_mpi = true;
        ASSERT_TRUE(cluster.settle());
        retransmissions += cluster.total(&Counters::retransmissions);
        for (const unsigned rank : {0, 1, 2})
            EXPECT_EQ(cluster[rank].reports(), std::vector<std::string>{});
    }
    EXPECT_GT(retransmissions, 0U);
}

TEST(Datagrams, ARankThatIsComputingAcknowledges) {
    Cluster cluster(unlinked());
    cluster[1].in_mpi = false;
    cluster[0].send(1, 1'000'000);  // many windows
    ASSERT_TRUE(
        cluster.run_until([&] { return cluster[0].counters().datagram_bytes == 1'000'000; }));
    cluster[1].in_mpi = true;
    EXPECT_TRUE(cluster.settle());
    EXPECT_EQ(cluster.total(&Counters::connections), 0U);
}

// irdma cannot bring a queue pair back from RESET.
TEST(Datagrams, TheirQueuePairOutlastsAFlapUnchanged) {
    Layout layout;
    layout.config.use_datagrams = true;
    Cluster cluster(layout);
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    cluster[0].arm("fail_modify_qp count=always");
    cluster[0].set_link(SOFTHCA_LINK_DOWN);
    cluster.run_for(400ms);
    cluster[0].set_link(SOFTHCA_LINK_UP);
    cluster[0].send(1, 8);
    EXPECT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].lost_peers, std::vector<unsigned>{});
}

TEST(Datagrams, TheyMoveToTheRailThatWorks) {
    for (const softhca_link outage : {SOFTHCA_LINK_DOWN, SOFTHCA_LINK_SILENT}) {
        for (const unsigned end : {0, 1}) {
            Cluster cluster(unlinked({.rails = 2}));
            cluster[0].send(1, 5000);
            ASSERT_TRUE(cluster.settle());
            cluster[end].set_link(outage, cluster[0].counters().rail0_bytes != 0 ? 0 : 1);
            cluster[0].send(1, 50'000, [&] { cluster[1].send(0, 50'000); });
            ASSERT_TRUE(cluster.settle());
            EXPECT_EQ(cluster.total(&Counters::connections), 0U);
        }
    }
}

TEST(Datagrams, TheyLeaveAPortThatIsKnownToBeDownWithoutATimeout) {
    Cluster cluster(unlinked({.rails = 2}));
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    cluster[0].set_link(SOFTHCA_LINK_DOWN, cluster[0].counters().rail0_bytes != 0 ? 0 : 1);
    cluster.run_for(1s);
    const Time start = Clock::now();
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    EXPECT_LT(Clock::now() - start, Timeouts(cluster.layout.config).retransmit);
}

// The ranks of a host share one line for the port, which holds fewer than this burst.
TEST(Datagrams, ABurstThatFillsThePortLosesNone) {
    constexpr unsigned kRanks = 129;
    Cluster cluster(unlinked({.nodes = kRanks, .nodes_per_host = kRanks, .window_size = 4096}));
    for (unsigned round = 0; round < 40; ++round) {
        for (unsigned rank = 1; rank < kRanks; ++rank)
            cluster[0].send(rank, 8, [&cluster, rank] { cluster[rank].send(0, 8); });
        ASSERT_TRUE(cluster.settle());
    }
    const uint64_t before = cluster[0].counters().retransmissions;
    sim::Thread& progress_thread = *sim::threads_named("openib").at(0);
    sim::set_held(progress_thread, true);
    for (unsigned count = 0; count < 12 * (kRanks - 1); ++count)
        cluster[0].send(1 + count % (kRanks - 1), 8);
    sim::set_held(progress_thread, false);
    EXPECT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].counters().retransmissions, before);
}

TEST(Datagrams, OneLargeMessageEarnsALinkAndAFewSmallOnesDoNot) {
    for (const size_t size : {size_t{2000}, size_t{32} << 10}) {
        Layout layout;
        layout.config.use_datagrams = true;
        Cluster cluster(layout);
        cluster[0].send(1, size);
        ASSERT_TRUE(cluster.settle());
        cluster.run_for(1s);
        EXPECT_EQ(cluster[0].counters().connections, size == 2000 ? 0U : 1U);
    }
}

// As when an accumulate waits for a stopped neighbour's lock, or a registration takes seconds.
TEST(Datagrams, ALayerThatBlocksInTheBackgroundStopsNoRetransmission) {
    struct {
        std::atomic<bool> has_begun = false;
        std::atomic<bool> may_end = false;
    } static call;
    Cluster cluster(unlinked({.nodes = 3}));
    const auto block = [](void*, Peer&, uint8_t, ByteView) {
        call.has_begun = true;
        while (!call.may_end) std::this_thread::sleep_for(1ms);
    };
    cluster[1].engine->add_layer({kFirstBackgroundTag, kFirstBackgroundTag, nullptr, block});
    cluster[1].in_mpi = false;
    Engine& origin = *cluster[0].engine;
    Peer& target = cluster[0].peer(1);
    origin.send(target, origin.allocate(target, 0), kFirstBackgroundTag, 0, nullptr);
    EXPECT_TRUE(cluster.run_until([] { return call.has_begun.load(); }));

    cluster[1].arm("datagram_loss count=3");
    cluster[1].send(2, 8);
    EXPECT_TRUE(cluster.settle());
    EXPECT_NE(cluster[1].counters().retransmissions, 0U);
    call.may_end = true;
}

TEST(Datagrams, ThoseOfAStrangerOrAnEarlierJobAreDropped) {
    Cluster cluster(unlinked());
    cluster.board.edit_card(1, [](Bytes& bytes) {
        Card card = decode_card(bytes);
        ++card.secret;
        bytes = encode_card(card);
    });
    cluster[0].send(1, 8, [] { ADD_FAILURE() << "a stranger was heard"; });
    ASSERT_TRUE(cluster.run_until([&] { return !cluster[0].lost_peers.empty(); }));
    EXPECT_TRUE(mentions(cluster[0].reports("lost").at(0), "No path worked"));
    EXPECT_EQ(cluster[1].counters().peers, 0U);
}

TEST(Datagrams, ALinkIsOpenedWhenAllOfThemAreLost) {
    Cluster cluster(unlinked());
    ASSERT_EQ(softhca_arm_faults("datagram_loss count=always"), 0);
    cluster[0].send(1, 8);
    EXPECT_TRUE(cluster.settle());
}

TEST(Datagrams, ClosingDeliversWhatWasSentAndIsSilent) {
    Cluster cluster(unlinked());
    ASSERT_EQ(softhca_arm_faults("seed=1; datagram_loss rate=10%"), 0);
    cluster[1].in_mpi = false;
    for (unsigned count = 0; count < 100; ++count) cluster[0].send(1, count % 2 ? 8 : 3000);
    cluster[0].close();
    cluster[1].in_mpi = true;
    ASSERT_TRUE(cluster.settle());
    cluster[1].close();
    EXPECT_TRUE(cluster[0].reports().empty() && cluster[1].reports().empty());
}

TEST(Mailbox, ItIsBoundedForAllSendersTogether) {
    constexpr unsigned kSenders = 6;
    constexpr size_t kEach = 6'400'000;  // well below the limit, one by one
    for (const bool datagrams : {true, false}) {
        Layout layout{.nodes = kSenders + 1};
        Cluster cluster(datagrams ? unlinked(layout) : layout);
        cluster[0].in_mpi = false;
        for (unsigned count = 0; count < kSenders * kEach / 16'000; ++count)
            cluster[1 + count % kSenders].send(0, 16'000);
        uint64_t sent = 0;
        ASSERT_TRUE(cluster.run_until([&] {
            cluster.run_for(2s);
            const uint64_t before =
                std::exchange(sent, cluster.total(&Counters::send_bytes) +
                                        cluster.total(&Counters::datagram_bytes));
            // The mailbox's 8 MiB include a header for each message, which `sent` leaves out.
            return sent > 8'000'000 && sent == before;
        }));
        EXPECT_LT(sent, size_t{24} << 20);
        cluster[0].in_mpi = true;
        ASSERT_TRUE(cluster.settle());
        EXPECT_EQ(cluster.total(&Counters::failovers), 0U);
    }
}

}  // namespace
}  // namespace openib::engine_test
