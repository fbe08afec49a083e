// Data that cannot be read by RDMA: how many trips it takes, and how much waits packed.
#include "tests/unit/match_support.h"

namespace openib::match::test {
namespace {

constexpr Envelope kPulled{1, 0, 7};

// Everything that is on its way arrives, as after one latency of a link.
void fly(Pair& pair) {
    const size_t to_a = pair.b.endpoint.outbox.size();
    for (size_t left = pair.a.endpoint.outbox.size(); left != 0; --left) pair.b.take_message();
    for (size_t left = to_a; left != 0; --left) pair.a.take_message();
}

// The announcement, the answer and the data, as under pml/ob1.
TEST(Pull, AnyNumberOfMessagesOfAnySizeTakeThreeTripsAndTheirSendsTwo) {
    for (const size_t size : {300, 1 << 20}) {
        for (const auto& [packs, unpacks] : {std::pair(true, true), {true, false}, {false, true}}) {
            Pair pair(Limits{});
            for (uint32_t count = 0; count < 2; ++count) {
                pair.b.receive(kPulled, size, unpacks);
                pair.a.send(kPulled, pattern(size, count), false, packs);
            }
            fly(pair);
            fly(pair);
            EXPECT_TRUE(pair.a.sends.back().over) << size;
            fly(pair);
            ASSERT_TRUE(pair.b.receives.back().over) << size;
            EXPECT_TRUE(pair.b.receives.back().bytes == pair.a.sends.back().bytes);
            EXPECT_TRUE(pair.a.endpoint.outbox.empty() && pair.b.endpoint.outbox.empty());
        }
    }
}

size_t packed_by(const Process& process) {
    size_t sum = 0;
    for (const TestSend& send : process.sends) sum += send.position;
    return sum;
}

// It would wait in the engine's mailbox, which pauses every peer once it holds 8 MiB.
TEST(Pull, AReceiverThatLeavesHasAskedForAFewMebibytesAtMost) {
    constexpr size_t kTotal = 6 << 20;
    for (const size_t count : {1, 20}) {
        Pair pair(Limits{});
        for (size_t at = 0; at < count; ++at) {
            pair.b.receive(kPulled, kTotal / count);
            pair.a.send(kPulled, pattern(kTotal / count, at), false, true);
        }
        fly(pair);
        while (pair.a.step()) continue;
        EXPECT_GT(packed_by(pair.a), size_t{3} << 20);
        EXPECT_LT(packed_by(pair.a), size_t{5} << 20);
        pair.settle();
        for (size_t at = 0; at < count; ++at) {
            EXPECT_TRUE(pair.a.sends[at].over && pair.b.receives[at].over);
            EXPECT_TRUE(pair.b.receives[at].bytes == pair.a.sends[at].bytes);
        }
    }
}

TEST(Pull, SendersShareThatButOneThatComputesStopsNoOther) {
    Pair pair(Limits{});
    pair.b.receive(kPulled, 5 << 20);
    pair.a.send(kPulled, Bytes(5 << 20), false, true);
    fly(pair);

    Process other(Limits{});
    TestEndpoint to_other(pair.b.protocol);
    other.endpoint.other = &to_other;
    const TestReceive& receive = pair.b.receive(kPulled, (2 << 20) - 1000);
    const TestSend& send = other.send(kPulled, pattern(2 << 20, 1), false, true);
    for (auto& inbox = other.endpoint.outbox; !inbox.empty(); inbox.pop_front()) {
        const auto& [opcode, bytes] = inbox.front();
        ASSERT_TRUE(pair.b.locked()->deliver(to_other, static_cast<uint8_t>(opcode), bytes));
        while (other.step()) continue;
        ASSERT_LT(inbox.size() * TestEndpoint::kFragment, size_t{1} << 20);
    }
    pair.b.collect();
    ASSERT_TRUE(send.over && receive.over);
    EXPECT_EQ(receive.outcome, Outcome::kTruncated);
    EXPECT_TRUE(
        std::ranges::equal(receive.bytes, ByteView(send.bytes).first(receive.bytes.size())));
}

TEST(Pull, NothingMoreIsPackedWhileTheEndpointHoldsBack) {
    Pair pair;
    const auto packed = [&] { return packed_by(pair.a); };
    for (int count = 0; count < 10; ++count) {
        pair.a.send(kPulled, pattern(12000, count), false, true);
        pair.b.receive(kPulled, 12000);
    }
    pair.a.endpoint.holds_back = true;
    size_t before = packed();
    fly(pair);
    fly(pair);
    do {
        ASSERT_LE(packed(), before + TestEndpoint::kFragment);
        before = packed();
    } while (pair.a.run_one(pair.a.endpoint.local_completions));
    pair.settle();
    for (size_t at = 0; at < 10; ++at) {
        EXPECT_TRUE(pair.a.sends[at].over);
        EXPECT_EQ(pair.b.receives[at].bytes, pair.a.sends[at].bytes);
    }
}

TEST(Pull, SendsFailIfThePeerIsLostWhileTheyAreHeldBack) {
    Pair pair;
    for (int count = 0; count < 2; ++count) {
        pair.a.send(kPulled, Bytes(3000), false, true);
        pair.b.receive(kPulled, 3000);
    }
    pair.a.endpoint.holds_back = true;
    fly(pair);
    fly(pair);
    pair.a.endpoint.local_completions.at(0)->failed = true;
    pair.a.run_one(pair.a.endpoint.local_completions);
    for (const TestSend& send : pair.a.sends)
        EXPECT_TRUE(send.over && send.outcome == Outcome::kPeerLost);
}

TEST(Pull, TheHeadTakesCreditWhichComesBackHoweverTheMessageEnds) {
    Pair pair;
    const auto total = [&] { return pair.a.endpoint.credit - pair.b.endpoint.until_refund; };
    const int64_t at_first = total();
    for (int round = 0; round < 400; ++round) {
        if (round % 4 == 0) pair.b.receive(kPulled, 3000);
        const TestSend& send = pair.a.send(kPulled, Bytes(3000), false, true);
        ASSERT_GT(send.position, 0U);
        ASSERT_LE(send.position, TestEndpoint::kEagerLimit);
        ASSERT_LT(total(), at_first);
        pair.settle();
        if (round % 4 == 1) pair.b.receive(kPulled, 8);
        if (round % 4 == 2) pair.a.locked()->cancel(send);
        if (round % 4 == 3) pair.b.locked()->close_context(kPulled.context);
        pair.settle();
        ASSERT_EQ(total(), at_first) << round;
    }
    pair.a.endpoint.credit = 0;
    EXPECT_EQ(pair.a.send(kPulled, Bytes(3000), false, true).position, 0U);
}

}  // namespace
}  // namespace openib::match::test
