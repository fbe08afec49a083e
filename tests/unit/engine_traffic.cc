// Messages, transfers and closing, with no fault.
#include <set>

#include "tests/unit/engine_rig.h"
#include "tests/unit/fabric_support.h"

namespace openib::engine_test {
namespace {

using fabric_test::mentions;

class EveryAdapter : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Engine, EveryAdapter, testing::Values("", kRoce, kIwarp, kRcOnly, kTiny));

TEST_P(EveryAdapter, MessagesKeepTheirOrderAcrossAllPaths) {
    Cluster cluster({.device = GetParam()});
    softhca_set_hostile(1);
    const size_t whole = cluster[0].engine->largest_whole_message();
    const std::vector<size_t> sizes = {0,    1, 8,     kRingPayload, 16, kRingPayload + 1,
                                       2000, 8, whole, whole + 1,    40, 3 * whole};
    for (const size_t burst : {60, 1, 1, 300}) {
        for (size_t count = 0; count < burst; ++count) {
            cluster[0].send(1, sizes[count % sizes.size()]);
            cluster[1].send(0, sizes[count % 3]);
        }
        ASSERT_TRUE(cluster.settle());
        cluster.run_for(2ms);
    }
    // Only messages that must wait are coalesced, and on a busy machine the receiver can keep up.
    for (int flood = 0; flood < 20 && cluster[0].counters().coalesced_messages == 0; ++flood) {
        for (int count = 0; count < 2000; ++count) cluster[0].send(1, 8);
        ASSERT_TRUE(cluster.settle());
    }
    const Counters counters = cluster[0].counters();
    EXPECT_GT(counters.ring_messages, 0U);
    EXPECT_GT(counters.send_messages, 0U);
    EXPECT_GT(counters.coalesced_messages, 0U);
    EXPECT_EQ(cluster.total(&Counters::replayed_messages), 0U);
}

TEST_P(EveryAdapter, PutsGetsAndAtomicsNeedNothingOfTheTarget) {
    Cluster cluster({.device = GetParam()});
    softhca_set_hostile(2);
    cluster[1].in_mpi = false;
    uint64_t key = 0;
    for (const size_t size : {0, 1, 200, 5000, 300'000}) {
        for (const bool registered : {true, false}) {
            const ByteView bytes = sample(++key, size);
            cluster[0].put(1, 8, bytes, registered,
                           [&] { cluster[0].get(1, 8, bytes, registered); });
            ASSERT_TRUE(cluster.settle());
        }
    }
    std::vector<uint64_t> seen;
    const auto note = [&](uint64_t old) { seen.push_back(old); };
    cluster[0].atomic(1, 5, {}, note);
    cluster[0].atomic(1, 7, 4, note);
    cluster[0].atomic(1, 9, 5, note);
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(seen, (std::vector<uint64_t>{0, 5, 5}));
    EXPECT_EQ(cluster[1].first_word(), 9U);
    const bool in_software = GetParam() == kIwarp || GetParam() == kRcOnly;
    EXPECT_EQ(cluster[0].counters().software_atomics, in_software ? 3U : 0U);
    EXPECT_EQ(cluster[0].counters().atomics, in_software ? 0U : 3U);
}

TEST_P(EveryAdapter, ClosingDeliversWhatWasSentAndIsSilent) {
    Cluster cluster({.device = GetParam()});
    cluster[1].in_mpi = false;
    for (unsigned count = 0; count < 400; ++count) cluster[0].send(1, count % 2 ? 8 : 3000);
    cluster[0].close();
    cluster[1].in_mpi = true;
    ASSERT_TRUE(cluster.settle());
    // The peer that stays gives its link back without being closed itself.
    ASSERT_TRUE(cluster.run_until([&] { return cluster[1].counters().connections == 0; }));
    EXPECT_EQ(cluster[1].send(0, 8), Engine::Sent::kDone);
    cluster[1].close();
    EXPECT_TRUE(cluster[0].reports().empty() && cluster[1].reports().empty());
}

TEST(Engine, AtomicsOfTheTargetItselfAndOfOthersShareOneOrder) {
    for (const char* device : {"", kNoAtomics}) {
        Cluster cluster({.nodes = 3, .device = device});
        softhca_set_hostile(3);
        std::set<uint64_t> seen;
        for (unsigned count = 0; count < 150; ++count) {
            cluster[count % 3].atomic(0, 1, {}, [&](uint64_t old) { seen.insert(old); });
            if (count % 30 == 0) cluster.run_for(1ms);
        }
        ASSERT_TRUE(cluster.settle());
        EXPECT_EQ(seen.size(), 150U);
        EXPECT_EQ(cluster[0].first_word(), 150U);
    }
}

TEST(Engine, ASenderOutsideMpiStillDelivers) {
    Cluster cluster;
    cluster[0].in_mpi = false;
    for (unsigned count = 0; count < 1000; ++count) cluster[0].send(1, count % 4 ? 16 : 9000);
    EXPECT_TRUE(cluster.settle());
}

TEST(Engine, AFloodedSleeperMakesItsSendersWait) {
    Cluster cluster({.nodes = 4, .device = kIwarp});
    const int64_t not_ready = softhca_counter("rnrs", nullptr, 0);
    cluster[0].in_mpi = false;
    for (unsigned count = 0; count < 900; ++count) cluster[1 + count % 3].send(0, 12'000);
    cluster.run_for(50ms);
    cluster[0].in_mpi = true;
    ASSERT_TRUE(cluster.settle());
    EXPECT_GT(cluster.total(&Counters::credit_stalls), 0U);
    EXPECT_EQ(cluster.total(&Counters::failovers), 0U);
    EXPECT_EQ(softhca_counter("rnrs", nullptr, 0), not_ready);
}

TEST(Engine, ThreadsSendAndReceiveAtOnceThroughAFailure) {
    constexpr uint32_t kThreads = 4;
    constexpr uint32_t kEach = 300;
    Cluster cluster;
    cluster[0].arm("qp_error after=20; lost_ack after=60");
    std::vector<std::atomic<unsigned>> arrivals(size_t{kThreads} * kEach);
    std::atomic<size_t> arrived = 0;
    const auto size_of = [](uint32_t number) { return number % 5 ? size_t{24} : 5000; };
    const auto deliver = [&](Peer&, uint8_t, ByteView bytes) {
        const uint32_t number = *read_plain<uint32_t>(bytes);
        EXPECT_EQ(bytes.size(), size_of(number));
        EXPECT_EQ(std::memcmp(&bytes[4], &sample(number, bytes.size())[4], bytes.size() - 4), 0);
        ++arrivals.at(number);
        ++arrived;
    };
    const auto work = [&](uint32_t thread) {
        Engine& engine = *cluster[thread % 2].engine;
        Peer& peer = engine.reach({1, 1 - thread % 2});
        for (uint32_t number = thread * kEach; number < (thread + 1) * kEach; ++number) {
            const size_t size = size_of(number);
            const auto fill = [&](std::byte* to) {
                std::memcpy(to, sample(number, size).data(), size);
                std::memcpy(to, &number, sizeof number);
            };
            if (!engine.try_send(peer, 0, size, fill)) {
                Buffer* buffer = engine.allocate(peer, size);
                fill(payload_of(*buffer));
                engine.send(peer, buffer, 0, size, nullptr);
            }
            if (engine.progress(deliver) == 0) std::this_thread::sleep_for(20us);
        }
        for (const Time end = Clock::now() + 30s;
             arrived < arrivals.size() && Clock::now() < end;) {
            if (engine.progress(deliver) == 0) std::this_thread::sleep_for(100us);
        }
    };
    {
        std::vector<std::jthread> threads;
        for (uint32_t thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
    }
    EXPECT_TRUE(std::ranges::all_of(arrivals, [](const auto& count) { return count == 1; }));
    EXPECT_GT(cluster.total(&Counters::failovers), 0U);
}

TEST(Engine, ATransferToAPeerThatHasClosedFailsWithOneMessage) {
    Cluster cluster;
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.settle());
    cluster[1].close();
    cluster[0].put(1, 0, sample(1, 64));
    cluster[0].put(1, 0, sample(1, 64));
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].failed_transfers, 2U);
    ASSERT_EQ(cluster[0].reports().size(), 1U);
    EXPECT_TRUE(mentions(cluster[0].reports()[0], "finalized"));
}

}  // namespace
}  // namespace openib::engine_test
