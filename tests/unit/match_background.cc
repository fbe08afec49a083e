// Matching on real engines, whose progress threads stand in while the application is outside MPI.
#include "btl_openib/match/engine_endpoint.h"
#include "btl_openib/match/matcher.h"
#include "tests/unit/engine_rig.h"
#include "tests/unit/match_support.h"

namespace openib::match::test {
namespace {

using namespace std::chrono_literals;
using engine_test::Cluster;

constexpr Envelope kBetween{1, 0, 7};
constexpr size_t kLarge = 40'000;
constexpr Limits kLimits{.extents = {kLarge, kLarge}, .background_bytes = kLarge};

// What the MTL does around a Matcher, for one of two ranks. Its calls are that rank's MPI calls.
class Rank final : public Matcher {
public:
    Rank(engine_test::Node& node, const bool& threaded)
        : Matcher(*node.engine, kLimits, kPacker, threaded),
          endpoint(protocol, engine, node.peer(1 - node.rank), std::nullopt) {
        node.in_mpi = false;
        open();
    }

    TestSend& send(Bytes bytes, bool packed = false, bool synchronous = false) {
        TestSend& send = sends.emplace_back(std::move(bytes), packed);
        const auto guard = protocol.guard();
        if (protocol.send(endpoint, kBetween, send, synchronous)) note_over(send);
        return send;
    }

    TestReceive& receive(size_t size, bool packed = false) {
        TestReceive& receive = receives.emplace_back(Bytes(size), packed);
        receive.envelope = kBetween;
        post_receive(receive);
        collect();
        return receive;
    }

    void poll() {
        const auto deliver = [this](Peer& peer, uint8_t tag, ByteView bytes) {
            if (!protocol.deliver(endpoint, tag, bytes)) on_malformed(peer);
        };
        if (!protocol.is_locked()) {
            engine.progress(deliver);
            collect();
        } else if (const auto events = poll_locked(deliver)) {
            if (*events != 0 || may_finish_unseen()) collect();
        }
    }

    EngineEndpoint endpoint;
    std::deque<TestSend> sends;
    std::deque<TestReceive> receives;
    std::atomic<size_t> ended = 0;  // of both

private:
    Endpoint& endpoint_from(Peer& /*peer*/) override { return endpoint; }
    void on_malformed(Peer& /*peer*/) override { ADD_FAILURE() << "a malformed message"; }

    void note_over(Request& request) {
        bool& over = request.is_receive ? static_cast<TestReceive&>(request).over
                                        : static_cast<TestSend&>(request).over;
        EXPECT_FALSE(std::exchange(over, true)) << "finished twice";
        ++ended;
    }
    void collect() {
        if (protocol.is_locked()) {
            complete_locked([this](Request& request) { note_over(request); });
        } else {
            while (Request* request = protocol.take_finished_unlocked()) note_over(*request);
        }
    }
};

// The parameter is whether the application has threads.
class StandIn : public testing::TestWithParam<bool> {
protected:
    // It connects, and gets the sender a ring, which no completion queue reports.
    void SetUp() override {
        ASSERT_TRUE(cluster.run_until([&] {
            receiver.receive(8);
            sender.send(Bytes(8));
            return settle() && cluster[0].counters().ring_messages != 0;
        }));
    }
    void TearDown() override {
        for (Rank* rank : {&sender, &receiver}) rank->close();
        const std::jthread other([&] { cluster[1].close(); });
        cluster[0].close();
    }

    template <class Done>
    testing::AssertionResult poll_until(std::initializer_list<Rank*> ranks, const Done& done) {
        return cluster.run_until([&] {
            for (Rank* rank : ranks) rank->poll();
            return done();
        });
    }
    testing::AssertionResult settle() {
        return poll_until({&sender, &receiver}, [&] {
            return sender.ended == sender.sends.size() &&
                   receiver.ended == receiver.receives.size();
        });
    }
    // The send cannot end unless the receiver's progress thread has done everything.
    void expect_arrival_in_absence(const TestSend& send, const TestReceive& receive) {
        ASSERT_TRUE(poll_until({&sender}, [&] { return send.over; }));
        ASSERT_TRUE(settle());
        EXPECT_TRUE(receive.bytes == send.bytes);
        EXPECT_EQ(receiver.protocol.is_locked(), threaded);
    }
    // As by blocking receives, which are no business of the progress thread.
    void be_seen_polling() {
        for (unsigned count = 0; count < Attendance::kMessagesToTrust; ++count) {
            TestReceive& receive = receiver.receives.emplace_back(Bytes(kLarge), false);
            receive.envelope = kBetween;
            auto guard = receiver.protocol.guard();
            receiver.protocol.receive(receive);
            guard = {};
            sender.send(Bytes(kLarge));
            ASSERT_TRUE(settle());
        }
        ASSERT_TRUE(sender.endpoint.is_expected_to_poll(kLarge));
    }

    const bool threaded = GetParam();
    Cluster cluster;
    Rank sender{cluster[0], threaded};
    Rank receiver{cluster[1], threaded};
};
INSTANTIATE_TEST_SUITE_P(Match, StandIn, testing::Bool());

TEST_P(StandIn, ReceivesForAnAbsentApplicationBehindSmallMessages) {
    receiver.receive(8);
    const TestReceive& receive = receiver.receive(3 * kLarge);
    sender.send(pattern(8, 1));
    expect_arrival_in_absence(sender.send(pattern(3 * kLarge, 2)), receive);
}

TEST_P(StandIn, FindsAnAnnouncementThatWokeItBeforeTheReceive) {
    const TestSend& send = sender.send(pattern(kLarge, 1));
    cluster.run_for(30ms);
    expect_arrival_in_absence(send, receiver.receive(kLarge));
}

TEST_P(StandIn, IsStillWokenWhenAPollingReceiverLeavesAndThenPromptlyAgain) {
    for (const bool posted_first : {true, false}) {
        be_seen_polling();
        const uint64_t before = cluster[1].counters().get_bytes;
        if (posted_first) receiver.receive(kLarge);
        const TestSend& send = sender.send(pattern(kLarge, 1));
        if (!posted_first) receiver.receive(kLarge);
        // Neither is in MPI, so only the sender's progress thread can bring the read about.
        ASSERT_TRUE(cluster.run_until([&] { return cluster[1].counters().get_bytes > before; }));
        expect_arrival_in_absence(send, receiver.receives.back());

        for (int count = 0; count < 2; ++count) {
            const TestReceive& receive = receiver.receive(kLarge);
            cluster.run_for(1ms);
            expect_arrival_in_absence(sender.send(pattern(kLarge, 2)), receive);
        }
        EXPECT_FALSE(sender.endpoint.is_expected_to_poll(kLarge));
    }
}

// More than the engine's mailbox holds.
constexpr size_t kHuge = size_t{12} << 20;

Bytes huge_message() {
    Bytes bytes;
    for (uint64_t key = 0; bytes.size() < kHuge; ++key) {
        const ByteView part = engine_test::sample(key, engine_test::kLargestSample);
        bytes.insert(bytes.end(), part.begin(), part.end());
    }
    return bytes;
}

TEST_P(StandIn, StoresPulledDataForAnAbsentApplication) {
    const TestReceive& receive = receiver.receive(kHuge);
    expect_arrival_in_absence(sender.send(huge_message(), true), receive);
}

// The others never take their data, as if they were computing.
TEST_P(StandIn, PacksLittleAheadForEachOfManyReceivers) {
    const auto ask = [&](Endpoint& from, const Send& send) {
        const ClearToSend all{send.id, ClearToSend::kEnds, send.sent, send.data.size};
        const auto guard = sender.protocol.guard();
        EXPECT_TRUE(sender.protocol.deliver(from, static_cast<uint8_t>(Opcode::kClearToSend),
                                            bytes_of(all)));
    };
    std::deque<TestEndpoint> others;
    std::deque<TestSend> to_others;
    for (int count = 0; count < 100; ++count) {
        TestEndpoint& other = others.emplace_back(sender.protocol);
        other.holds_back = true;
        TestSend& send = to_others.emplace_back(Bytes(3000), true);
        auto guard = sender.protocol.guard();
        sender.protocol.send(other, kBetween, send, false);
        guard = {};
        ask(other, send);
    }

    const TestReceive& receive = receiver.receive(kHuge, true);
    const TestSend& send = sender.send(huge_message(), true);
    const uint64_t sent_before = cluster[0].counters().send_bytes - send.position;
    uint64_t most_waiting = 0;
    ASSERT_TRUE(poll_until({&receiver, &sender}, [&] {
        const uint64_t sent = cluster[0].counters().send_bytes - sent_before;
        most_waiting = std::max(most_waiting, send.position - std::min(sent, send.position));
        return send.over && receive.over;
    }));
    EXPECT_LE(most_waiting, 4 * sender.endpoint.fragment_size);
    EXPECT_TRUE(receive.bytes == send.bytes);
}

// Every buffer could take any message, and the application comes and goes.
TEST_P(StandIn, KeepsTheOrderOfMessages) {
    constexpr std::array<size_t, 5> kSizes{8, 3000, 20'000, kLarge, 2 * kLarge};
    std::minstd_rand random(1);
    std::jthread other_thread([&](const std::stop_token& stop) {
        for (; threaded && !stop.stop_requested(); std::this_thread::sleep_for(50us))
            receiver.poll();
    });
    const size_t first = sender.sends.size();
    for (int round = 0; round < 12; ++round) {
        for (int count = 0; count < 6; ++count) {
            receiver.receive(2 * kLarge, random() % 8 == 0);
            const ByteView bytes = engine_test::sample(random(), kSizes[random() % kSizes.size()]);
            sender.send({bytes.begin(), bytes.end()}, random() % 4 == 0, random() % 4 == 0);
            if (random() % 3 == 0) std::this_thread::sleep_for(random() % 600 * 1us);
            if (random() % 3 == 0) receiver.poll();
        }
        ASSERT_TRUE(settle());
    }
    for (size_t at = first; at < sender.sends.size(); ++at) {
        TestReceive& receive = receiver.receives[at];
        receive.bytes.resize(receive.data.size);
        ASSERT_TRUE(receive.bytes == sender.sends[at].bytes) << at;
    }
}

TEST(RunLater, WorkThatRepostsItselfRunsOnceACallAndLetsMessagesThrough) {
    struct Endless : Completion {
        Engine* engine = nullptr;
        int runs = 0;
    } work;
    Cluster cluster;
    ASSERT_TRUE(cluster.run_until([&] {
        cluster[1].send(0, 8);
        return cluster.settle() && cluster[1].counters().ring_messages != 0;
    }));
    work.engine = &*cluster[0].engine;
    work.run = [](Completion& completion) {
        auto& self = static_cast<Endless&>(completion);
        ++self.runs;
        self.engine->run_later(self);
    };
    work.engine->run_later(work);
    cluster[0].progress();
    ASSERT_EQ(work.runs, 1);
    for (const size_t size : {8, 10'000}) {
        cluster[1].send(0, size);
        ASSERT_TRUE(cluster.settle());
    }
}

TEST(Wake, APollingReceiverIsNotWokenForEachMessage) {
    Pair pair({.background_bytes = 1000});
    for (int count = 0; count < 100; ++count) {
        pair.b.receive(kBetween, 1000, count % 2 == 0);
        pair.a.send(kBetween, Bytes(1000));
        pair.settle();
    }
    EXPECT_EQ(pair.a.endpoint.wakes, Attendance::kMessagesToTrust);
    EXPECT_EQ(pair.a.endpoint.late_wakes, 100 - Attendance::kMessagesToTrust);
}

TEST(Wake, OnlyTimeOutsideMpiCountsAsAbsence) {
    Attendance attendance;
    for (unsigned count = 0; count < Attendance::kMessagesToTrust; ++count)
        attendance.count_message();
    Time now{1s};
    attendance.enter(now);
    attendance.check(now += 1s);
    attendance.leave(now);
    attendance.enter(now += Attendance::kShortestAbsence);
    EXPECT_TRUE(attendance.is_trusted());
    attendance.leave(now);
    attendance.check(now + 2 * Attendance::kShortestAbsence);
    EXPECT_FALSE(attendance.is_trusted());
}

}  // namespace
}  // namespace openib::match::test
