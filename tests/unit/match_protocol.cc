// The eager and rendezvous protocols, the budget, and messages that no sender would send.
#include "tests/unit/match_support.h"

namespace openib::match::test {
namespace {

constexpr Envelope kEnvelope{1, 0, 7};
constexpr size_t kLeastCredit = 64 << 10;

void exchange_at_random(uint32_t seed) {
    std::minstd_rand random(seed);
    const auto size = [&] { return random() % std::array{4, 300, 6000}[random() % 3]; };
    const auto sometimes = [&] { return random() % 3 == 0; };
    Pair pair;
    constexpr uint32_t kMessages = 24;
    const std::array both{&pair.a, &pair.b};
    const auto more_to_start = [](const Process* one) {
        return one->sends.size() < kMessages || one->receives.size() < kMessages;
    };
    while (std::ranges::any_of(both, more_to_start)) {
        Process& one = *both[random() % 2];
        one.route.holds_back = sometimes();
        one.route.most_exposed = sometimes() ? one.route.exposed.size() + random() % 3 : SIZE_MAX;
        one.route.reading = static_cast<Route::Reading>(random() % 3);
        const auto action = random() % 8;
        if (action == 0 && one.sends.size() < kMessages) {
            one.send(kEnvelope, pattern(size(), one.sends.size()), sometimes(), sometimes());
        } else if (action == 1 && one.receives.size() < kMessages) {
            one.receive(kEnvelope, sometimes() ? size() : 6000, sometimes());
        } else if (action == 2) {
            one.run_one(one.route.reads, random());
        } else if (action == 3) {
            one.run_one(one.route.departures, random());
        } else {
            one.take_message();
        }
    }
    pair.settle();

    for (size_t end = 0; end < 2; ++end) {
        RC_ASSERT(both[end]->route.exposed.empty());
        for (uint32_t at = 0; at < kMessages; ++at) {
            const TestSend& send = both[end]->sends[at];
            const TestReceive& receive = both[1 - end]->receives[at];
            RC_ASSERT(send.over && send.outcome == Outcome::kDone && receive.over);
            const bool fits = send.bytes.size() <= receive.bytes.size();
            RC_ASSERT(receive.outcome == (fits ? Outcome::kDone : Outcome::kTruncated));
            RC_ASSERT(receive.data.size == std::min(send.bytes.size(), receive.bytes.size()));
            Bytes expected = send.bytes;
            expected.resize(receive.bytes.size());
            RC_ASSERT(receive.bytes == expected);
        }
    }
}

TEST(Protocol, DeliversWhateverTheRouteRefusesOrDelays) {
    EXPECT_TRUE(holds([] { exchange_at_random(pick(1, 1U << 30)); }));
}

TEST(Protocol, SynchronousSendEndsOnlyWhenMatched) {
    for (const size_t size : {0, 8, 3000}) {
        Pair pair;
        const TestSend& send = pair.a.send(kEnvelope, pattern(size, 0), true);
        pair.settle();
        ASSERT_NE(pair.b.protocol.probe(kEnvelope), nullptr);
        pair.settle();
        EXPECT_FALSE(send.over);
        pair.b.receive(kEnvelope, size);
        pair.settle();
        EXPECT_TRUE(send.over);
    }
}

TEST(Protocol, ReadsBeginBeforeTheLastExtentAndNeedNothingOfTheSender) {
    Pair pair;
    const TestReceive& receive = pair.b.receive(kEnvelope, 4096);
    pair.a.send(kEnvelope, pattern(4096, 0));
    EXPECT_EQ(pair.a.route.exposed.size(), 5U);
    pair.b.take_message();
    EXPECT_EQ(pair.b.route.reads.size(), 1U);
    while (pair.b.step()) continue;
    EXPECT_TRUE(receive.over);
    EXPECT_EQ(receive.bytes, pattern(4096, 0));
}

TEST(Protocol, PacksNoMoreThanTheWindowAhead) {
    Pair pair;
    for (int count = 0; count < 10; ++count) {
        pair.a.send(kEnvelope, pattern(12000, 0), false, true);
        pair.b.receive(kEnvelope, 12000);
    }
    while (pair.b.step()) continue;
    while (pair.a.step()) continue;
    size_t packed = 0;
    for (const TestSend& send : pair.a.sends) packed += send.position;
    EXPECT_GE(packed, kSmallLimits.pull_window);
    EXPECT_LT(packed, kSmallLimits.pull_window + TestRoute::kFragment);
}

// Sends until one has to wait, with every refund delivered, and gives the count that did not.
size_t flood(Pair& pair, size_t size) {
    size_t count = 0;
    for (; pair.a.send(kEnvelope, Bytes(size)).over; ++count) pair.settle();
    pair.settle();
    return count;
}

TEST(Budget, EagerMessagesBecomeRendezvousUntilTheyAreReceived) {
    for (const size_t size : {0, 200}) {
        Pair pair;
        const size_t affordable = kLeastCredit / (size + kEagerOverhead);
        EXPECT_EQ(flood(pair, size), affordable);
        EXPECT_EQ(flood(pair, size), 0U);
        for (size_t count = 0; count < affordable + 2; ++count) pair.b.receive(kEnvelope, size);
        pair.settle();
        EXPECT_TRUE(pair.a.sends.back().over);
        EXPECT_GE(flood(pair, size), affordable * 3 / 4);
    }
}

TEST(Budget, ASenderThatRunsDryGetsTheSpareHalfOnce) {
    constexpr size_t kBudget = 1 << 20;
    constexpr size_t kCost = 96 + kEagerOverhead;
    Pair pair({.unexpected_bytes = kBudget, .job_size = 4});
    EXPECT_EQ(flood(pair, 96), kBudget / 2 / 4 / kCost);
    EXPECT_EQ(flood(pair, 96), kBudget / 2 / kCost);
    EXPECT_EQ(flood(pair, 96), 0U);
}

TEST(Budget, ASenderWithASmallerBudgetIsRefunded) {
    Process poor(kSmallLimits);
    Process rich({.unexpected_bytes = 1 << 30});
    poor.route.other = &rich.route;
    rich.route.other = &poor.route;
    for (int count = 0; count < 2000; ++count) {
        rich.receive(kEnvelope, 8);
        poor.send(kEnvelope, Bytes(8));
        while (poor.step() || rich.step()) continue;
    }
    EXPECT_LE(poor.route.sent[Kind::kOffer], 6U);
}

TEST(Protocol, SendsToALostPeerFail) {
    Pair pair;
    pair.a.route.lost = true;
    for (const size_t size : {8, 3000}) {
        for (const bool synchronous : {false, true}) {
            const TestSend& send = pair.a.send(kEnvelope, Bytes(size), synchronous);
            EXPECT_TRUE(send.over && send.outcome == Outcome::kPeerLost);
        }
    }
    EXPECT_TRUE(pair.a.route.exposed.empty());
}

template <class... Plain>
Bytes joined(const Plain&... parts) {
    Bytes bytes;
    (std::ranges::copy(bytes_of(parts), std::back_inserter(bytes)), ...);
    return bytes;
}

TEST(Protocol, RefusesMalformedMessages) {
    const Offer offer{kEnvelope, 0, 100, 0};
    const std::vector<std::pair<Kind, Bytes>> malformed = {
        {static_cast<Kind>(kLastKind + 1), Bytes(64)},
        {Kind::kEager, joined(Envelope{1, kAnySource, 0})},
        {Kind::kEager, joined(Envelope{kFirstNamedContext, 0, 0})},
        {Kind::kEager, joined(Envelope{kFirstNamedContext | kAliasBit, 0, 0})},
        {Kind::kOffer, joined(offer)},
        {Kind::kOffer, joined(offer, ExtentHeader{4096, 101})},
        {Kind::kOffer, joined(offer, ExtentHeader{4096, 100}, std::array<char, kMaxKeySize + 1>{})},
        {Kind::kExtent, joined(ExtentHeader{4096, 1})},
        {Kind::kData, Bytes(8)},
        {Kind::kDone, joined(Ticket{3})},
        {Kind::kPull, joined(Pull{3, 0, 8})},
        {Kind::kPull, joined(Pull{0, 0, 8})},     // of the synchronous send
        {Kind::kPull, joined(Pull{1, 0, 3001})},  // past the end
        {Kind::kPull, joined(Pull{1, 9, 8})},
        {Kind::kPull, joined(Pull{2, 120, 240})},  // a packer cannot skip
        {Kind::kCredit, joined(UINT64_MAX)},
    };
    for (const auto& [kind, bytes] : malformed) {
        Pair pair;
        pair.a.send(kEnvelope, Bytes(8), true);
        pair.a.send(kEnvelope, Bytes(3000));
        pair.a.send(kEnvelope, Bytes(3000), false, true);
        EXPECT_FALSE(pair.a.deliver(kind, bytes)) << int(kind) << " of " << bytes.size();
        EXPECT_TRUE(pair.a.deliver(Kind::kDone, joined(Ticket{1})));
        EXPECT_FALSE(pair.a.deliver(Kind::kDone, joined(Ticket{1})));
    }
    for (uint8_t kind = kFirstKind; kind <= kLastKind; ++kind) {
        EXPECT_FALSE(Pair().a.deliver(static_cast<Kind>(kind), Bytes(3))) << int{kind};
    }
}

TEST(Protocol, RefusesAnotherPeersTicketAndSurplusData) {
    Pair pair;
    pair.a.send(kEnvelope, Bytes(300), false, true);
    TestRoute stranger(pair.a.protocol);
    EXPECT_FALSE(
        pair.a.protocol.deliver(stranger, static_cast<uint8_t>(Kind::kDone), joined(Ticket{0})));

    pair.b.receive(kEnvelope, 300);
    pair.b.take_message();
    EXPECT_FALSE(pair.b.deliver(Kind::kData, Bytes(301)));
    EXPECT_TRUE(pair.b.deliver(Kind::kData, Bytes(300)));
}

}  // namespace
}  // namespace openib::match::test
