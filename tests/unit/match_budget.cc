// The budget of unexpected data: when it holds, and when it gives way.
#include "tests/unit/match_ranks.h"

namespace openib::match::test {
namespace {

constexpr Envelope kData{1, 0, 7};
constexpr size_t kLeastCredit = 64 << 10;

// Sends until one has to wait, with every refund delivered, and gives the count that did not.
size_t flood(Pair& pair, size_t size) {
    size_t count = 0;
    for (; pair.a.send(kData, Bytes(size)).over; ++count) pair.settle();
    pair.settle();
    return count;
}

TEST(Budget, EagerMessagesBecomeRendezvousUntilTheyAreReceived) {
    for (const size_t size : {0, 200}) {
        Pair pair;
        const size_t affordable = kLeastCredit / (size + kEagerOverhead);
        EXPECT_EQ(flood(pair, size), affordable);
        EXPECT_EQ(flood(pair, size), 0U);
        for (size_t count = 0; count < affordable + 2; ++count) pair.b.receive(kData, size);
        pair.settle();
        EXPECT_TRUE(pair.a.sends.back().over);
        EXPECT_GE(flood(pair, size), affordable * 3 / 4);
    }
}

// As MPI_Send does, each send waits to end before the next starts. Gives how many ended.
size_t send_until_blocked(Pair& pair, size_t size) {
    for (size_t count = 0;; ++count) {
        const TestSend& send = pair.a.send(kData, pattern(size, pair.a.sends.size()));
        pair.settle();
        if (!send.over) return count;
    }
}

TEST(Budget, ABlockedSendGetsTheReserve) {
    constexpr size_t kBudget = 1 << 20;
    constexpr size_t kSize = 200;
    constexpr size_t kMostMessages = (kBudget / 2 / 4 + kBudget / 2) / (kSize + kEagerOverhead);
    Pair pair({.unexpected_bytes = kBudget, .job_size = 4});
    const size_t ended = send_until_blocked(pair, kSize);
    EXPECT_GT(ended, kMostMessages * 9 / 10);
    EXPECT_LE(ended, kMostMessages);
    EXPECT_LT(pair.a.endpoint.sent[Opcode::kReadyToSend], ended / 50);

    // It ends once a few messages have been received, long before its own receive is posted.
    for (size_t at = 0; at <= ended; ++at) {
        ASSERT_EQ(pair.b.receive(kData, kSize).bytes, pattern(kSize, at));
        pair.settle();
        ASSERT_TRUE(at < 10 || pair.a.sends.back().over);
    }
    EXPECT_FALSE(pair.b.protocol.has_debtors());
    EXPECT_TRUE(pair.b.protocol.endpoints_in_use().empty());
}

TEST(Budget, ASynchronousSendIsNotBuffered) {
    Pair pair({.unexpected_bytes = 1 << 20});
    pair.a.endpoint.credit = 0;
    const TestSend& send = pair.a.send(kData, Bytes(8), true);
    pair.settle();
    EXPECT_EQ(pair.a.endpoint.sent[Opcode::kReadyToSend], 1U);
    EXPECT_FALSE(send.over);
}

TEST(Budget, ClosingAContextReturnsItsRoomAndEndsItsBlockedSends) {
    Pair pair({.unexpected_bytes = 1 << 18});
    const size_t ended = send_until_blocked(pair, 200);
    pair.b.locked()->close_context(kData.context);
    pair.settle();
    EXPECT_TRUE(pair.a.sends.back().over);
    EXPECT_TRUE(pair.b.protocol.endpoints_in_use().empty());
    EXPECT_GT(send_until_blocked(pair, 200), ended * 3 / 4);
}

// The lock is released while each extent is registered, and another thread delivers.
TEST(Budget, ABlockedSendMayBeEndedBetweenItsExtents) {
    Pair pair({.unexpected_bytes = 0, .extents = {64, 64}});
    pair.a.endpoint.credit = 0;
    pair.a.endpoint.meanwhile = [&] {
        pair.settle();
        pair.b.locked()->close_context(kData.context);
        pair.settle();
    };
    const TestSend& send = pair.a.send(kData, Bytes(128));
    pair.a.endpoint.meanwhile = {};
    EXPECT_TRUE(send.over);
    EXPECT_EQ(send.outcome, Outcome::kDone);
    pair.settle();
    EXPECT_TRUE(pair.a.endpoint.exposed.empty());
    EXPECT_TRUE(pair.b.protocol.endpoints_in_use().empty());
    EXPECT_FALSE(pair.a.send(kData, Bytes(1000)).over);
}

TEST(Budget, ASenderWithASmallerBudgetIsRefunded) {
    Process poor(kSmallLimits);
    Process rich({.unexpected_bytes = 1 << 30});
    poor.endpoint.other = &rich.endpoint;
    rich.endpoint.other = &poor.endpoint;
    for (int count = 0; count < 2000; ++count) {
        rich.receive(kData, 8);
        poor.send(kData, Bytes(8));
        while (poor.step() || rich.step()) continue;
    }
    EXPECT_LE(poor.endpoint.sent[Opcode::kReadyToSend], 6U);
}

constexpr Limits kTightBudget{.unexpected_bytes = 512 << 10, .job_size = 4};
constexpr int kBulk = 1;
constexpr int kGo = 2;

constexpr size_t messages_in(size_t bytes) { return bytes / Ranks::kCostOfMessage; }

double milliseconds_of(Duration time) { return seconds_of(time) * 1000; }

// The longest that it should take to get so far ahead: twice the sum of the waits.
double milliseconds_for(size_t bytes) {
    return 4.0 * static_cast<double>(bytes) / Loans::kBytesPerMillisecond +
           16 * milliseconds_of(Loans::kPatience);
}

TEST(Budget, GivesWayToWhatLiesBehindAndGetsAllBack) {
    constexpr size_t kAhead = 8 << 20;
    for (const size_t budget : {size_t{0}, kTightBudget.unexpected_bytes}) {
        Ranks ranks(3, {.unexpected_bytes = budget, .job_size = 3});
        ranks[0].send(1, kBulk, messages_in(kAhead)).send(2, kGo);
        ranks[2].receive(0, kGo).send(1, kGo);
        ranks[1].receive(2, kGo).receive(0, kBulk, messages_in(kAhead));
        ASSERT_TRUE(ranks.run());
        EXPECT_LT(milliseconds_of(ranks.elapsed()), milliseconds_for(kAhead));
        EXPECT_LT(ranks[0].announcements(), messages_in(kAhead) / 100);
        EXPECT_GT(ranks[1].overdrafts, 0U);
        ranks.expect_no_debts();
    }
}

TEST(Budget, GivesWayToRanksThatSendAheadToEachOtherAndThemselves) {
    constexpr size_t kCount = messages_in(2 << 20);
    Ranks ranks(3, kTightBudget);
    for (const auto& [rank, other] : {std::pair{0, 1}, {1, 0}, {2, 2}})
        ranks[rank].send(other, kBulk, kCount).receive(other, kBulk, kCount);
    ASSERT_TRUE(ranks.run());
    ranks.expect_no_debts();
}

TEST(Budget, OverdrawnSendersThatHaveFinishedDelayNoOther) {
    constexpr int kFinished = 8;
    constexpr size_t kAhead = 4 << 20;
    constexpr int kLast = kFinished + 1;
    Ranks ranks(kLast + 1, {.unexpected_bytes = 0, .job_size = kLast + 1});
    for (int rank = 1; rank <= kFinished; ++rank) {
        ranks[rank].send(0, kBulk, messages_in(2 * kLeastCredit)).send(0, kGo);
        ranks[0].receive(rank, kGo);
    }
    ASSERT_TRUE(ranks.run());
    const Duration start = ranks.elapsed();
    ranks[kLast].send(0, kBulk, messages_in(kAhead));
    ASSERT_TRUE(ranks.run());
    EXPECT_LT(milliseconds_of(ranks.elapsed() - start), milliseconds_for(kAhead) / 2);
}

// Each message of the second kind is waited for, and is older than the next that is blocked.
TEST(Budget, WaitsOnlyOnceForEachDoubling) {
    constexpr size_t kSteps = 200;
    constexpr size_t kStep = 64 << 10;
    Ranks ranks(2, kTightBudget);
    for (size_t step = 0; step < kSteps; ++step)
        ranks[0].send(1, kBulk, messages_in(kStep)).send(1, kGo);
    ranks[1].receive(0, kGo, kSteps).receive(0, kBulk, kSteps * messages_in(kStep));
    ASSERT_TRUE(ranks.run());
    EXPECT_LT(milliseconds_of(ranks.elapsed()), milliseconds_for(kSteps * kStep));
}

// Rank 2 floods rank 1 too, which receives that all the while.
TEST(Budget, GivesWayOnlyToTheSenderThatIsNeglected) {
    constexpr size_t kAhead = 2 << 20;
    constexpr size_t kFlood = 20000;
    for (const int source : {2, kAnySource}) {
        Ranks ranks(3, kTightBudget);
        ranks[0].send(1, kBulk, messages_in(kAhead));
        ranks[2].send(1, kGo, kFlood);
        for (size_t at = 0; at < kFlood; ++at) ranks[1].receive(source, kGo).poll(1);
        ASSERT_TRUE(ranks.run_until([&] { return ranks[0].is_done(); }));
        EXPECT_LT(ranks[1].received_from[2], kFlood / 4);
        ASSERT_TRUE(ranks.run());
        EXPECT_LT(ranks[2].most_ahead, messages_in(kTightBudget.unexpected_bytes));
    }
}

// The second sends stand for another thread of the sender. They are received for ever.
TEST(Budget, LaterMessagesOfTheSameSenderDoNotKeepItBlocked) {
    Pair pair;
    send_until_blocked(pair, 200);
    const TestSend& blocked = pair.a.sends.back();
    Time now;
    for (int round = 0; round < 10 && !blocked.over; ++round) {
        pair.a.send({1, 0, kGo}, Bytes(8));
        pair.settle();
        pair.b.receive({1, 0, kGo}, 8);
        pair.b.locked()->on_polling(now += Loans::kLongestPoll);
        pair.settle();
    }
    EXPECT_TRUE(blocked.over);
}

TEST(Budget, HoldsWhileTheReceiverIsOutsideMpi) {
    Pair pair;
    send_until_blocked(pair, 200);
    Time now;
    EXPECT_EQ(pair.b.locked()->on_polling(now += std::chrono::hours(1)), 0U);
    pair.settle();
    EXPECT_FALSE(pair.a.sends.back().over);
}

TEST(Budget, HoldsForASlowReceiverThatPolls) {
    constexpr size_t kCount = 8000;
    constexpr int kProducers = 3;
    for (const bool wildcard : {false, true}) {
        Ranks ranks(kProducers + 1, kTightBudget);
        for (int rank = 1; rank <= kProducers; ++rank) ranks[rank].send(0, kBulk, kCount);
        for (size_t at = 0; at < kCount * kProducers; ++at)
            ranks[0].receive(wildcard ? kAnySource : 1 + at % kProducers, kBulk).poll(2);
        ASSERT_TRUE(ranks.run());
        EXPECT_EQ(ranks[0].overdrafts, 0U);
        EXPECT_LE(ranks[0].most_held, messages_in(kTightBudget.unexpected_bytes));
        ranks.expect_no_debts();
    }
}

// Between two receives it waits for something else, as in a collective with a straggler.
TEST(Budget, TheOverdraftIsBoundedByTheLongestPauseAndNotByTheirNumber) {
    constexpr size_t kCount = messages_in(32 << 20);
    constexpr int kPauseMilliseconds = 4;
    Ranks ranks(2, kTightBudget);
    ranks[0].send(1, kBulk, kCount);
    for (int pause = 0; pause < 300; ++pause)
        ranks[1].receive(0, kBulk).poll(kPauseMilliseconds * Ranks::kPollsPerMillisecond);
    ASSERT_TRUE(ranks.run_until([&] { return ranks[1].is_done(); }));
    EXPECT_GT(ranks[1].overdrafts, 0U);
    EXPECT_LT(ranks[1].most_held,
              messages_in(kTightBudget.unexpected_bytes +
                          2 * Loans::kBytesPerMillisecond * kPauseMilliseconds));
}

TEST(Budget, AnOverdraftIsPaidBackWhileItsSenderKeepsOutrunningTheReceiver) {
    constexpr size_t kAhead = messages_in(2 << 20);
    Ranks ranks(2, kTightBudget);
    ranks[0].send(1, kBulk, kAhead).send(1, kGo).send(1, kBulk, 10 * kAhead);
    ranks[1].receive(0, kGo);
    for (size_t at = 0; at < 4 * kAhead; ++at) ranks[1].receive(0, kBulk).poll(1);
    ASSERT_TRUE(ranks.run_until([&] { return ranks[1].is_done(); }));
    EXPECT_GT(ranks[1].most_held, kAhead);
    EXPECT_LT(ranks[1].held, messages_in(2 * kTightBudget.unexpected_bytes));
}

// The steps are written in an order in which they could run with unbounded buffering. One tag is
// for the receives from any source.
void run_random_program(uint32_t seed) {
    std::minstd_rand random(seed);
    const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
    const int size = 1 + below(4);
    Ranks ranks(size,
                {.unexpected_bytes = std::array<size_t, 3>{0, 4000, 300000}[below(3)],
                 .job_size = static_cast<size_t>(size)},
                seed);
    constexpr int kWildTag = 0;
    std::map<std::tuple<int, int, int>, size_t> unreceived;  // by receiver, source and tag
    for (int step = 0; step < 30; ++step) {
        if (unreceived.empty() || below(2) == 0) {
            const int from = below(size);
            const int to = below(size);
            const int tag = below(3);
            const size_t count = 1 + below(below(2) == 0 ? 3 : 600);
            ranks[from].send(to, tag, count, below(3) == 0 ? 1 + below(200) : 1);
            unreceived[{to, tag == kWildTag ? kAnySource : from, tag}] += count;
            continue;
        }
        const auto some = std::next(unreceived.begin(), below(unreceived.size()));
        const auto [to, source, tag] = some->first;
        const size_t count = 1 + below(some->second);
        ranks[to].receive(source, tag, count).poll(below(3) * below(50));
        if ((some->second -= count) == 0) unreceived.erase(some);
    }
    for (const auto& [what, count] : unreceived)
        ranks[std::get<0>(what)].receive(std::get<1>(what), std::get<2>(what), count);
    ASSERT_TRUE(ranks.run());
    ranks.expect_no_debts();
}

TEST(Budget, WhatFinishesWithUnboundedBufferingFinishes) {
    for (uint32_t seed = 1; seed <= 40 && !HasFailure(); ++seed) {
        SCOPED_TRACE(seed);
        run_random_program(seed);
    }
}

}  // namespace
}  // namespace openib::match::test
