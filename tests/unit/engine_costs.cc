// What a real host charges: adapter commands that take time, look-ups that block, and queues that
// are slow to drain. The tests count and order events; the benchmark does the timing.
#include <semaphore>

#include "tests/unit/engine_rig.h"
#include "tests/unit/fabric_support.h"

namespace openib::engine_test {
namespace {

using fabric_test::mentions;

Layout unhurried(Layout layout) {
    layout.config = {};
    layout.config.fabric.ignore_locality = true;
    return layout;
}

void send_all_to_all(Cluster& cluster, size_t size) {
    for (unsigned from = 0; from < cluster.size(); ++from) {
        for (unsigned step = 1; step < cluster.size(); ++step)
            cluster[from].send((from + step) % cluster.size(), size);
    }
}

void expect_silence(Cluster& cluster) {
    for (unsigned rank = 0; rank < cluster.size(); ++rank)
        EXPECT_EQ(cluster[rank].reports(), std::vector<std::string>{});
    EXPECT_EQ(cluster.total(&Counters::failovers), 0U);
}

// The adapter is busy for longer than the reconnect timeout.
TEST(Costs, CrossedRequestsMakeOneQueuePairAtEachEnd) {
    constexpr unsigned kNodes = 8;
    Layout layout =
        unhurried({.nodes = kNodes, .device = "command_us = 8000", .nodes_per_host = kNodes});
    layout.config.reconnect_timeout = 1s;
    Cluster cluster(layout);
    const int64_t queue_pairs = device_counter("created_qps");
    const int64_t handles = device_counter("address_handles");
    send_all_to_all(cluster, 8);
    ASSERT_TRUE(cluster.settle());
    EXPECT_LE(device_counter("created_qps") - queue_pairs, kNodes * (kNodes - 1) * 9 / 8);
    EXPECT_EQ(device_counter("address_handles") - handles, kNodes);
    expect_silence(cluster);
}

TEST(Costs, APingPongGoesOnWhileTheAdapterIsInACommand) {
    Layout layout = unhurried({.nodes = 4});
    layout.adapter = [](unsigned host, unsigned) { return host == 0 ? "command_us = 50000" : ""; };
    Cluster cluster(layout);
    const auto round_trip = [&] {
        cluster[0].send(1, 8, [&] { cluster[1].send(0, 8); });
        bool back = false;
        cluster[1].send(0, 8, [&] { back = true; });
        return cluster.run_until([&] { return back; });
    };
    ASSERT_TRUE(round_trip());
    cluster[0].send(2, 8);
    cluster[3].send(0, 8);
    std::map<int64_t, unsigned> trips;  // by the number of commands so far
    while (cluster[0].counters().connections < 3) {
        ASSERT_TRUE(round_trip());
        ++trips[softhca_counter("commands", "n0r0", 0)];
    }
    const auto is_many = [](const auto& entry) { return entry.second > 2; };
    EXPECT_GE(std::ranges::count_if(trips, is_many), 5);
}

TEST(Costs, EachProcessHasOneLookUpInTheNameService) {
    Cluster cluster({.nodes = 8, .device = kRcOnly});
    send_all_to_all(cluster, 8);
    ASSERT_TRUE(cluster.settle());
    EXPECT_LE(cluster.board.look_ups_waiting(), cluster.size());
}

TEST(Costs, CreditsNeverExceedTheSharedReceives) {
    Layout layout = unhurried({.nodes = 12});
    Cluster cluster(layout);
    const int64_t not_ready = device_counter("rnrs");
    cluster[0].in_mpi = false;
    for (unsigned count = 0; count < 11 * 300; ++count) cluster[1 + count % 11].send(0, 2000);
    cluster.run_for(20ms);
    cluster[0].in_mpi = true;
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(device_counter("rnrs"), not_ready);
}

// Each piece takes longer than the link timeout.
TEST(Costs, CongestionIsNotFailure) {
    Layout layout{.port = "speed = 1\nwidth = 1\nbytes_per_second = 8M",
                  .window_size = size_t{4} << 20};
    layout.nodes = layout.nodes_per_host = 8;
    layout.config.link_timeout = 200ms;
    layout.config.queue_pair.ack_timeout = 18;
    Cluster cluster(layout);
    cluster[0].put(1, 0, sample(1, layout.window_size));
    ASSERT_TRUE(cluster.settle());
    expect_silence(cluster);
}

TEST(Costs, ACardThatNeverComesStopsNothingElse) {
    std::counting_semaphore<> answers(0);
    Layout layout{.nodes = 3};
    layout.config.reconnect_timeout = 300ms;
    layout.config.idle_link_timeout = 20ms;
    Cluster cluster(layout);
    // Rank 0 knows rank 1 only as a caller, and needs its card to call back.
    Peer* caller = nullptr;
    cluster[0].on_other_message = [&](Peer& from, uint8_t, ByteView) { caller = &from; };
    Engine& other = *cluster[1].engine;
    Peer& callee = cluster[1].peer(0);
    cluster.board.on_card_look_up = [&](unsigned asker, unsigned owner) {
        if (asker != 0 || owner != 1) return true;
        answers.acquire();
        return false;
    };
    other.send(callee, other.allocate(callee, 0), Node::kTags, 0, nullptr);
    ASSERT_TRUE(
        cluster.run_until([&] { return caller && cluster.total(&Counters::linked_peers) == 0; }));
    Engine& engine = *cluster[0].engine;
    engine.send(*caller, engine.allocate(*caller, 0), Node::kTags, 0, nullptr);
    cluster[0].send(2, 8);
    EXPECT_TRUE(cluster.settle());
    EXPECT_TRUE(cluster.run_until([&] { return !cluster[0].lost_peers.empty(); }));
    answers.release(100);
    EXPECT_TRUE(mentions(cluster[0].reports("lost").at(0), "could not be looked up"));
}

TEST(Costs, AnAdapterThatIgnoresInlineDataIsUsedWithout) {
    Cluster cluster({.nodes = 3, .device = "inline = ignored"});
    for (unsigned round = 0; round < 40; ++round) {
        send_all_to_all(cluster, 8);
        cluster[0].put(1, 8, sample(round, 16), false);
        ASSERT_TRUE(cluster.settle());
    }
    for (const unsigned rank : {0, 1, 2})
        EXPECT_EQ(cluster[rank].reports(), std::vector<std::string>{});
}

TEST(Costs, TimeoutsOfZeroAreNoLimit) {
    Layout layout;
    layout.config.link_timeout = layout.config.reconnect_timeout = layout.config.idle_link_timeout =
        0s;
    Cluster cluster(layout);
    cluster[0].arm("qp_error after=3");
    for (unsigned count = 0; count < 10; ++count) cluster[0].send(1, 2000);
    ASSERT_TRUE(cluster.settle());
    EXPECT_TRUE(cluster[0].lost_peers.empty());
}

TEST(Costs, TheRanksOfAHostUseDifferentCompletionVectors) {
    Cluster cluster({.nodes = 4, .device = "comp_vectors = 8", .nodes_per_host = 4});
    EXPECT_EQ(softhca_counter("comp_vector_mask", "n0r0", 0), 0xf);
}

TEST(Costs, TheBudgetCoversWhatTheAdapterPinsForQueues) {
    const int64_t before = device_counter("pinned_queue_bytes");
    Cluster cluster({.nodes = 6, .device = kCostly});
    send_all_to_all(cluster, 8);
    ASSERT_TRUE(cluster.settle());
    const auto pinned = static_cast<uint64_t>(device_counter("pinned_queue_bytes") - before);
    EXPECT_GE(cluster.total(&Counters::queue_bytes), pinned);
    EXPECT_LE(cluster.total(&Counters::queue_bytes), 2 * pinned);
}

}  // namespace
}  // namespace openib::engine_test
