// Short puts and gets, which have no completion, under faults and beside other operations.
#include <random>

#include "tests/unit/window_rig.h"

namespace openib::engine_test {
namespace {

// Rank 0 has a link to rank 1, and an epoch in which it needs no lock.
class ShortOrigin {
public:
    explicit ShortOrigin(Layout layout = {}) : all(without_datagrams(std::move(layout))) {
        EXPECT_EQ(all[0].epochs().lock_all(false), Status::kOk);
        connect();
    }
    ~ShortOrigin() { all[0].epochs().abandon(); }

    void connect() {
        const unsigned before = all[0].shortcuts;
        for (uint64_t word = 0; all[0].shortcuts == before && !testing::Test::HasFailure();) {
            get(0, word);
            EXPECT_EQ(flush(), Status::kOk);
        }
    }
    // Its buffer is gone when it returns.
    void put(size_t at, uint64_t value) {
        EXPECT_EQ(all[0].access(all[1], at, 1, Op::kReplace, false, &value, nullptr), Status::kOk);
        *static_cast<volatile uint64_t*>(&value) = 0;
    }
    void get(size_t at, uint64_t& value) {
        EXPECT_EQ(all[0].access(all[1], at, 1, Op::kNoOp, false, nullptr, &value), Status::kOk);
    }
    Status flush(bool local = false) { return all[0].epochs().flush(1, local); }
    uint64_t total(uint64_t Counters::*counter) { return all.cluster.total(counter); }

    WindowCluster all;

private:
    static Layout without_datagrams(Layout layout) {
        layout.config.use_datagrams = false;
        return layout;
    }
};

class ShortOperations : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Window, ShortOperations, testing::Values("", kIwarp, kTiny));

// The progress thread's probes are reads too, so one undisturbed round in twenty is enough.
TEST(Window, AFlushAddsOneReadUnlessAGetIsBehindThePuts) {
    ShortOrigin origin({.device = "vendor = 0x1234"});
    for (const bool ends_with_get : {false, true}) {
        int64_t fewest = INT64_MAX;
        for (uint64_t round = 1; round <= 20; ++round) {
            const int64_t before = device_counter("reads");
            uint64_t got = 1;
            for (size_t at = 1; at <= 5; ++at) origin.put(at, round);
            if (ends_with_get) origin.get(0, got);
            ASSERT_EQ(origin.flush(), Status::kOk);
            fewest = std::min(fewest, device_counter("reads") - before);
            EXPECT_EQ(origin.all[1].words[5], round);
            EXPECT_EQ(got, ends_with_get ? 0U : 1U);
        }
        EXPECT_EQ(fewest, 1);
    }
}

TEST(Window, AFlushProvesShortPutsWhereReadsOvertakeWrites) {
    ShortOrigin origin({.device = "vendor = 0x02c9\npart = 4123\nadaptive_routing = yes"});
    const int64_t late = device_counter("late_packets");
    softhca_set_hostile(1);
    for (uint64_t round = 1, got = 0; round <= 100; ++round) {
        origin.put(1, round);
        if (round % 2 == 0) origin.get(0, got);
        if (round % 4 == 0) origin.put(2, round);
        ASSERT_EQ(origin.flush(), Status::kOk);
        ASSERT_EQ(origin.all[1].words[1], round);
        ASSERT_EQ(origin.all[1].words[2], round / 4 * 4);
    }
    EXPECT_GT(device_counter("late_packets"), late);
}

TEST(Window, ALoopOfShortGetsStillPollsForEverythingElse) {
    ShortOrigin origin;
    bool delivered = false;
    origin.all.cluster[0].send(0, 8, [&] { delivered = true; });
    for (uint64_t round = 0, got = 0; round < 100; ++round) {
        origin.get(0, got);
        ASSERT_EQ(origin.flush(true), Status::kOk);
    }
    EXPECT_TRUE(delivered);
}

TEST_P(ShortOperations, AStreamLongerThanTheSendQueueArrives) {
    ShortOrigin origin({.device = GetParam()});
    std::vector<uint64_t> got(3000);
    for (size_t at = 0; at < got.size(); ++at) origin.put(at, at + 1);
    ASSERT_EQ(origin.flush(), Status::kOk);
    for (size_t at = 0; at < got.size(); ++at) origin.get(at, got[at]);
    ASSERT_EQ(origin.flush(true), Status::kOk);
    for (size_t at = 0; at < got.size(); ++at) ASSERT_EQ(got[at], at + 1);
}

TEST_P(ShortOperations, AreIssuedAgainAfterEachKindOfFault) {
    for (const unsigned rails : {1U, 2U}) {
        ShortOrigin origin({.rails = rails, .device = GetParam()});
        uint64_t value = 0;
        for (const char* fault : {"qp_error after=2", "lost_ack op=write", "half_write op=write",
                                  "delayed_write ms=20", "lost_ack op=read"}) {
            SCOPED_TRACE(fault);
            origin.connect();
            origin.all.cluster[0].arm(fault);
            const uint64_t old = std::exchange(value, value + 0x0101010101010101);
            // The two halves of the window take turns, so that no operation waits for another.
            const size_t written = value % 2 * 8;
            std::array<uint64_t, 4> got{1, 1, 1, 1};
            for (size_t at = 0; at < got.size(); ++at) {
                origin.put(written + at, value);
                origin.get(8 - written + at, got[at]);
            }
            ASSERT_EQ(origin.flush(), Status::kOk);
            for (size_t at = 0; at < got.size(); ++at) {
                EXPECT_EQ(origin.all[1].words[written + at], value);
                EXPECT_EQ(got[at], old);
            }
        }
        EXPECT_GT(origin.total(&Counters::reissued_transfers), 0U);
    }
}

// Short and long puts, gets and accumulates on a few words, with few flushes.
TEST_P(ShortOperations, KeepTheOrderOfOverlappingOperationsUnderFaults) {
    for (const uint64_t seed : seeds("OPENIB_SOAK_SEEDS", 1)) {
        SCOPED_TRACE(fmt::format("OPENIB_SOAK_SEEDS={}", seed));
        std::mt19937_64 random(seed);
        ShortOrigin origin({.rails = 2, .device = GetParam()});
        WindowCluster& all = origin.all;
        softhca_set_hostile(seed);
        all.cluster[0].arm("qp_error after=40; delayed_write after=60 ms=5; lost_ack after=300");
        using Words = std::vector<uint64_t>;
        Words model(64);
        struct Step {
            Words buffer;
            Words expected;
        };
        std::vector<Step> steps(400);
        for (Step& step : steps) {
            const size_t count = 1 + random() % (random() % 4 == 0 ? 32 : 3);
            const size_t first = random() % (model.size() - count);
            const Op op = std::array{Op::kReplace, Op::kNoOp, Op::kSum}[random() % 5 / 2];
            for (uint64_t& word : std::span(model).subspan(first, count)) {
                step.buffer.push_back(random());
                if (op != Op::kNoOp) word = step.buffer.back() + (op == Op::kSum ? word : 0);
                step.expected.push_back(op == Op::kNoOp ? word : step.buffer.back());
            }
            uint64_t* buffer = step.buffer.data();
            ASSERT_EQ(all[0].access(all[1], first, count, op, op == Op::kSum, buffer,
                                    op == Op::kNoOp ? buffer : nullptr),
                      Status::kOk);
            if (random() % 50 != 0) continue;
            ASSERT_EQ(origin.flush(true), Status::kOk);
            ASSERT_EQ(step.buffer, step.expected);
        }
        ASSERT_EQ(origin.flush(), Status::kOk);
        for (const Step& step : steps) ASSERT_EQ(step.buffer, step.expected);
        EXPECT_TRUE(std::ranges::equal(model, std::span(all[1].words).first(model.size())));
        EXPECT_GT(all[0].shortcuts, 1U);
        EXPECT_GT(origin.total(&Counters::failovers), 0U);
    }
}

TEST_P(ShortOperations, APutThatIsNeverFlushedOutlivesItsLink) {
    for (const char* fault : {"qp_error op=write", "port_silent op=write ms=30"}) {
        ShortOrigin origin({.device = GetParam()});
        Cluster& cluster = origin.all.cluster;
        cluster[0].in_mpi = false;
        cluster[0].arm(fault);
        origin.put(1, 42);
        EXPECT_TRUE(cluster.run_until([&] {
            return std::atomic_ref(origin.all[1].words[1]).load() == 42;
        })) << fault;
        cluster[0].in_mpi = true;
    }
}

TEST_P(ShortOperations, APutThatIsNeverFlushedDoesNotKeepItsLinkFromEviction) {
    Layout layout{.device = GetParam()};
    layout.config.idle_link_timeout = 20ms;
    ShortOrigin origin(layout);
    for (uint64_t round = 1; round <= 2; ++round) {
        origin.put(round, round);
        ASSERT_TRUE(origin.all.cluster.run_until([&] {
            return origin.total(&Counters::parkings) >= 2 * round &&
                   origin.total(&Counters::connections) == 0;
        }));
        ASSERT_EQ(origin.flush(), Status::kOk);
        EXPECT_EQ(origin.all[1].words[round], round);
    }
    EXPECT_EQ(origin.total(&Counters::reissued_transfers), 0U);
}

TEST_P(ShortOperations, ALostTargetFailsTheNextFlush) {
    for (const bool put : {true, false}) {
        Layout layout{.device = GetParam()};
        layout.config.reconnect_timeout = 100ms;
        ShortOrigin origin(layout);
        origin.all.cluster[1].set_link(SOFTHCA_LINK_SILENT);
        uint64_t got = 7;
        const unsigned before = origin.all[0].shortcuts;
        put ? origin.put(1, 42) : origin.get(1, got);
        EXPECT_EQ(origin.all[0].shortcuts, before + 1);
        // The target is idle once it has failed, and must not be forgotten for that.
        ASSERT_TRUE(origin.all.cluster.run_until(
            [&] { return !origin.all.cluster[0].lost_peers.empty(); }));
        EXPECT_EQ(origin.all[0].epochs().flush_all(false), Status::kLost);
        EXPECT_EQ(got, 7U);
    }
}

}  // namespace
}  // namespace openib::engine_test
