// What a window's operations send, and what they do under faults.
#include <random>

#include "tests/unit/window_rig.h"

namespace openib::engine_test {
namespace {

TEST(Window, LockPutAndUnlockAreOneRoundTrip) {
    WindowCluster all;
    const uint64_t value = 42;
    ASSERT_EQ(all[0].epochs().lock(1, true, true), Status::kOk);
    ASSERT_EQ(all[0].access(all[1], 3, 1, Op::kReplace, false, &value, nullptr), Status::kOk);
    ASSERT_EQ(all[0].epochs().unlock(1), Status::kOk);
    all.cluster.run_for(5ms);
    EXPECT_EQ(all[1].messages, 1U);
    EXPECT_EQ(all[0].messages, 1U);
    EXPECT_EQ(all[1].words[3], value);
    EXPECT_EQ(all.cluster.total(&Counters::put_messages), 0U);
}

TEST(Window, FetchAndFlushAreOneRoundTrip) {
    WindowCluster all;
    ASSERT_EQ(all[0].epochs().lock_all(true), Status::kOk);
    for (uint64_t round = 0; round < 3; ++round) {
        uint64_t old = 99;
        ASSERT_EQ(all[0].add(all[1], 1, &old), Status::kOk);
        ASSERT_EQ(all[0].epochs().flush(1, false), Status::kOk);
        EXPECT_EQ(old, round);
    }
    all.cluster.run_for(5ms);
    EXPECT_EQ(all[1].messages, 3U);
    EXPECT_EQ(all[0].messages, 3U);
}

TEST(Window, OnlyAnOverlapKeepsAPutOrGetFromRdma) {
    WindowCluster all;
    const auto total = [&](uint64_t Counters::*counter) { return all.cluster.total(counter); };
    const uint64_t one = 1;
    std::array<uint64_t, 3> got{9, 9, 9};
    ASSERT_EQ(all[0].epochs().lock_all(false), Status::kOk);
    ASSERT_EQ(all[0].access(all[1], 0, 1, Op::kNoOp, false, nullptr, got.data()), Status::kOk);
    ASSERT_EQ(all[0].epochs().flush(1, false), Status::kOk);
    const uint64_t gets = total(&Counters::get_messages);
    for (const size_t word : {0, 2})
        ASSERT_EQ(all[0].access(all[1], word, 1, Op::kSum, true, &one, nullptr), Status::kOk);
    ASSERT_EQ(all[0].access(all[1], 1, 1, Op::kReplace, false, &one, nullptr), Status::kOk);
    ASSERT_EQ(all[0].access(all[1], 3, 1, Op::kNoOp, false, nullptr, got.data()), Status::kOk);
    ASSERT_EQ(all[0].access(all[1], 2, 1, Op::kNoOp, false, nullptr, &got[1]), Status::kOk);
    ASSERT_EQ(all[0].epochs().flush(1, true), Status::kOk);
    ASSERT_EQ(all[0].access(all[1], 0, 1, Op::kNoOp, false, nullptr, &got[2]), Status::kOk);
    ASSERT_EQ(all[0].epochs().flush(1, false), Status::kOk);
    EXPECT_EQ(got, (std::array<uint64_t, 3>{0, 1, 1}));
    EXPECT_EQ(total(&Counters::put_messages), 1U);
    EXPECT_EQ(total(&Counters::get_messages) - gets, 2U);
}

// The target has no other use for the waiting rank, and would otherwise forget it.
TEST(Window, PeersOfOtherJobsLastWhileTheyWaitForTheLock) {
    for (const bool datagrams : {false, true}) {
        Layout layout{.job_per_node = true};
        layout.config.use_datagrams = datagrams;
        layout.config.idle_link_timeout = 5ms;
        WindowCluster all(layout);
        all.cluster[0].peer(1);
        ASSERT_EQ(all[0].epochs().lock(0, true, true), Status::kOk);
        ASSERT_EQ(all[1].epochs().lock(0, true, true), Status::kOk);
        ASSERT_EQ(all[1].add(all[0], 1), Status::kOk);
        all[1].epochs().advance_deferred_lock();
        ASSERT_TRUE(all.cluster.run_until([&] { return all[0].messages == 3; }));
        all.cluster[0].release(1);
        ASSERT_TRUE(
            all.cluster.run_until([&] { return all.cluster.total(&Counters::connections) == 0; }));
        all.cluster.run_for(300ms);
        ASSERT_EQ(all.cluster[0].counters().peers, 1U);

        ASSERT_EQ(all[0].epochs().unlock(0), Status::kOk);
        ASSERT_EQ(all[1].epochs().unlock(0), Status::kOk);
        for (WindowRank& rank : all.ranks) rank.window.reset();
        EXPECT_EQ(all[0].words[0], 1U);
        EXPECT_TRUE(
            all.cluster.run_until([&] { return all.cluster.total(&Counters::peers) == 0; }));
    }
}

TEST(Window, MalformedMessagesChangeNothing) {
    using namespace window;
    WindowCluster all;
    struct Message {
        Header header{1, 1, 0};
        AccessHeader access{static_cast<uint8_t>(Op::kSum), Element::kUint64, 1, 8, 0};
        WireRun run{0, 8, 8, 1};
        uint64_t operand = 1;
    };
    const auto deliver = [&](uint8_t tag, const Message& message, size_t size = sizeof(Message)) {
        all[0].dispatcher.deliver(all.cluster[0].peer(1), tag,
                                  std::as_bytes(std::span(&message, 1)).first(size));
    };
    const std::array<void (*)(Message&), 11> edits = {
        [](Message& message) { message.header.rank = 2; },
        [](Message& message) { message.header.word = kUnlock | kWantsReply; },
        [](Message& message) { message.header.word = kLockFlags | kWantsReply; },
        [](Message& message) { message.header.word = kQuery | kWantsReply; },
        [](Message& message) { message.access.action = static_cast<uint8_t>(Op::kCount); },
        [](Message& message) { message.access.action |= AccessHeader::kFetches; },
        [](Message& message) { message.access.element = Element::kCount; },
        [](Message& message) { message.access.element = Element::kOpaque; },
        [](Message& message) { message.access.runs = 2; },
        [](Message& message) { message.access.size = 16; },
        [](Message& message) { message.run.count = 2; },
    };
    for (const auto edit : edits) {
        Message message;
        edit(message);
        deliver(kRequestTag, message);
    }
    deliver(kRequestTag, {}, sizeof(Header) - 1);
    deliver(kRequestTag, {}, sizeof(Message) - 8);
    deliver(kReplyTag, {});
    deliver(kNoticeTag, {});
    EXPECT_EQ(all[0].malformed, edits.size() + 4);
    EXPECT_EQ(all[0].words[0], 0U);
    deliver(kRequestTag, {});
    EXPECT_EQ(all[0].words[0], 1U);
}

TEST(Window, ALostTargetIsAnErrorAndNoHang) {
    Layout layout;
    layout.config.reconnect_timeout = 100ms;
    WindowCluster all(layout);
    uint64_t old = 0;
    ASSERT_EQ(all[0].epochs().lock_all(true), Status::kOk);
    ASSERT_EQ(all[0].add(all[1], 1, &old), Status::kOk);
    ASSERT_EQ(all[0].epochs().flush(1, false), Status::kOk);
    all.cluster[1].set_link(SOFTHCA_LINK_DOWN);
    ASSERT_EQ(all[0].add(all[1], 1, &old), Status::kOk);
    EXPECT_EQ(all[0].epochs().flush(1, false), Status::kLost);
    EXPECT_EQ(all[0].add(all[1], 1), Status::kLost);
}

// Origins take turns, so a plain array says what each window must hold. The target may be outside
// MPI.
class WindowSchedule {
public:
    explicit WindowSchedule(uint64_t seed) : random_(seed), all_(choose_layout(), below(3) == 0) {
        if (below(2) == 0) softhca_set_hostile(seed);
        std::string faults = fmt::format("seed={};", seed);
        for (size_t count = 3 + below(6); count != 0; --count)
            faults += fmt::format("random after={} ms={};", below(150), 1 + below(20));
        if (below(3) == 0) faults += "lost_ack rate=5% count=3;";
        if (below(3) == 0) faults += "fail_register rate=30%;";
        if (below(3) == 0) faults += "datagram_loss rate=10%; datagram_repeat rate=20%;";
        EXPECT_EQ(softhca_arm_faults(faults.c_str()), 0);
    }

    void run(Counters& sums) {
        const unsigned nodes = all_.cluster.size();
        for (int count = 0; count < 40 && !testing::Test::HasFailure(); ++count) {
            const unsigned from = below(nodes);
            const unsigned to = (from + 1 + below(nodes - 1)) % nodes;
            all_.cluster[to].in_mpi = below(3) != 0;
            run_epoch(all_[from], all_[to]);
            all_.cluster[to].in_mpi = true;
        }
        for (WindowRank& rank : all_.ranks) {
            EXPECT_EQ(rank.malformed, 0U);
            EXPECT_TRUE(rank.origin == 0 || rank.window->detach(rank.words.data()) == Status::kOk);
            rank.window.reset();  // which waits for the progress thread
            EXPECT_TRUE(rank.words == models_[rank.rank()]);
        }
        for (const CounterField& field : kCounterFields)
            sums.*field.member += all_.cluster.total(field.member);
    }

private:
    using Words = std::vector<uint64_t>;

    struct Step {
        Words operand;
        Words result;
        Words expected;
    };

    size_t below(size_t limit) { return random_() % limit; }

    Layout choose_layout() {
        const bool crowded = below(2) == 0;
        Layout layout{.nodes = crowded ? 5U : 3U, .rails = static_cast<unsigned>(1 + below(2))};
        layout.device = std::array{"", "", kRoce, kIwarp, kRcOnly, kTiny}[below(6)];
        layout.job_per_node = below(4) == 0;
        Config& config = layout.config;
        config.ring_threshold = 2;
        config.promotion_threshold = 1 + below(40);
        if (crowded) config.max_links = 2;
        if (below(3) == 0) config.use_datagrams = below(2) == 0;
        if (below(3) == 0) config.idle_link_timeout = 1ms * (1 + below(20));
        return layout;
    }

    void run_epoch(WindowRank& origin, WindowRank& target) {
        window::Epochs& epochs = origin.epochs();
        const bool whole = below(3) == 0;
        ASSERT_EQ(whole ? epochs.lock_all(true) : epochs.lock(target.rank(), below(2), true),
                  Status::kOk);
        std::vector<Step> steps(1 + below(6));
        for (Step& step : steps) {
            if (below(8) == 0) {
                ASSERT_EQ(epochs.flush(target.rank(), below(2) == 0), Status::kOk);
            }
            ASSERT_EQ(start(origin, target, below(2) == 0, step), Status::kOk);
        }
        ASSERT_EQ(whole ? epochs.unlock_all() : epochs.unlock(target.rank()), Status::kOk);
        for (const Step& step : steps) EXPECT_TRUE(step.result == step.expected);
    }

    Status start(WindowRank& origin, WindowRank& target, bool atomic, Step& step) {
        const size_t count = 1 + below(std::array<size_t, 4>{1, 8, 500, 8000}[below(4)]);
        const size_t first = below(2) * below(WindowRank::kWords - count);
        const bool fetches = below(2) == 0;
        const Op op = atomic ? Op::kSum : fetches ? Op::kNoOp : Op::kReplace;
        const std::span model = std::span(models_[target.rank()]).subspan(first, count);
        if (fetches) step.expected.assign(model.begin(), model.end());
        step.result.resize(step.expected.size());
        for (uint64_t& word : op == Op::kNoOp ? model.first(0) : model) {
            step.operand.push_back(random_());
            word = step.operand.back() + (atomic ? word : 0);
        }
        return origin.access(target, first, count, op, atomic, step.operand.data(),
                             fetches ? step.result.data() : nullptr);
    }

    std::mt19937_64 random_;
    WindowCluster all_;
    std::vector<Words> models_{all_.cluster.size(), Words(WindowRank::kWords)};
};

TEST(Soak, WindowsApplyEachOperationOnce) {
    Counters sums;
    unsigned count = 0;
    for (const uint64_t seed : seeds("OPENIB_SOAK_SEEDS", 4)) {
        SCOPED_TRACE(fmt::format("OPENIB_SOAK_SEEDS={}", seed));
        WindowSchedule(seed).run(sums);
        ASSERT_FALSE(HasFailure());
        ++count;
    }
    fmt::print("window soak: {} schedules, {} failovers, {} parkings, {} datagrams\n", count,
               sums.failovers, sums.parkings, sums.datagram_messages);
    EXPECT_TRUE(count == 1 || sums.failovers >= count);
}

}  // namespace
}  // namespace openib::engine_test
