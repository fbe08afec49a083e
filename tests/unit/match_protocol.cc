// The eager and rendezvous protocols, and messages that no sender would send.
#include "tests/unit/match_support.h"

namespace openib::match::test {
namespace {

constexpr Envelope kEnvelope{1, 0, 7};

void exchange_at_random(uint32_t seed, size_t budget) {
    std::minstd_rand random(seed);
    const auto size = [&] { return random() % std::array{4, 300, 6000}[random() % 3]; };
    const auto sometimes = [&] { return random() % 3 == 0; };
    Limits limits = kSmallLimits;
    limits.unexpected_bytes = budget;
    Pair pair(limits);
    if (budget != 0) pair.a.endpoint.credit = pair.b.endpoint.credit = -(int64_t{1} << 20);
    constexpr uint32_t kMessages = 24;
    // A second thread takes messages and completions while the first has released the lock.
    for (Process* one : {&pair.a, &pair.b}) {
        one->endpoint.meanwhile = [&, one] {
            while (sometimes())
                sometimes() ? one->run_one(one->endpoint.reads) : one->take_message();
        };
    }
    const std::array both{&pair.a, &pair.b};
    const auto more_to_start = [](const Process* one) {
        return one->sends.size() < kMessages || one->receives.size() < kMessages;
    };
    while (std::ranges::any_of(both, more_to_start)) {
        Process& one = *both[random() % 2];
        one.endpoint.holds_back = sometimes();
        one.endpoint.most_exposed =
            sometimes() ? one.endpoint.exposed.size() + random() % 3 : SIZE_MAX;
        one.endpoint.read_status = static_cast<Endpoint::ReadStatus>(random() % 3);
        const auto action = random() % 8;
        if (action == 0 && one.sends.size() < kMessages) {
            one.send(kEnvelope, pattern(size(), one.sends.size()), sometimes(), sometimes());
        } else if (action == 1 && one.receives.size() < kMessages) {
            one.receive(kEnvelope, sometimes() ? size() : 6000, sometimes());
        } else if (action == 2) {
            one.run_one(one.endpoint.reads, random());
        } else if (action == 3) {
            one.run_one(one.endpoint.local_completions, random());
        } else {
            one.take_message();
        }
    }
    pair.settle();

    for (size_t end = 0; end < 2; ++end) {
        RC_ASSERT(both[end]->endpoint.exposed.empty());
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

TEST(Protocol, DeliversWhateverTheEndpointRefusesOrDelays) {
    EXPECT_TRUE(holds([] { exchange_at_random(pick(1, 1U << 30), 0); }));
}

TEST(Protocol, DeliversWithoutCreditAndWithRoomForAFewMessages) {
    EXPECT_TRUE(holds([] { exchange_at_random(pick(1, 1U << 30), pick(1000, 12000)); }));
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
    EXPECT_EQ(pair.a.endpoint.exposed.size(), 5U);
    pair.b.take_message();
    EXPECT_EQ(pair.b.endpoint.reads.size(), 1U);
    while (pair.b.step()) continue;
    EXPECT_TRUE(receive.over);
    EXPECT_EQ(receive.bytes, pattern(4096, 0));
}

TEST(Protocol, AnotherThreadMaySendBetweenTwoExtents) {
    Pair pair;
    int exposures = 0;
    pair.a.endpoint.meanwhile = [&] {
        if (++exposures == 2) pair.a.send(kEnvelope, pattern(4096, 1));
    };
    for (int count = 0; count < 2; ++count) pair.b.receive(kEnvelope, 4096);
    pair.a.send(kEnvelope, pattern(4096, 0));
    pair.settle();
    for (uint32_t at = 0; at < 2; ++at) EXPECT_EQ(pair.b.receives[at].bytes, pattern(4096, at));
    EXPECT_TRUE(pair.a.protocol.endpoints_in_use().empty());
}

TEST(Protocol, SendsToALostPeerFail) {
    Pair pair;
    pair.a.endpoint.lost = true;
    for (const size_t size : {8, 3000}) {
        for (const bool synchronous : {false, true}) {
            const TestSend& send = pair.a.send(kEnvelope, Bytes(size), synchronous);
            EXPECT_TRUE(send.over && send.outcome == Outcome::kPeerLost);
        }
    }
    EXPECT_TRUE(pair.a.endpoint.exposed.empty());
}

template <class... Plain>
Bytes joined(const Plain&... parts) {
    Bytes bytes;
    (std::ranges::copy(bytes_of(parts), std::back_inserter(bytes)), ...);
    return bytes;
}

TEST(Protocol, RefusesMalformedMessages) {
    const ReadyToSend offer{kEnvelope, 0, 100, 0};
    const std::vector<std::pair<Opcode, Bytes>> malformed = {
        {static_cast<Opcode>(kLastOpcode + 1), Bytes(64)},
        {Opcode::kEager, joined(Envelope{1, kAnySource, 0})},
        {Opcode::kEager, joined(Envelope{kFirstNamedContext, 0, 0})},
        {Opcode::kReadyToSend, joined(offer)},
        {Opcode::kReadyToSend, joined(offer, Loan{0, 4096, 101})},
        {Opcode::kReadyToSend,
         joined(offer, Loan{0, 4096, 100}, std::array<char, kMaxKeySize + 1>{})},
        {Opcode::kExtent, joined(Loan{0, 4096, 1})},
        {Opcode::kData, Bytes(8)},
        {Opcode::kFin, joined(SendId{3})},
        {Opcode::kClearToSend, joined(ClearToSend{3, 0, 0, 8})},
        {Opcode::kClearToSend, joined(ClearToSend{0, 0, 0, 8})},     // of the synchronous send
        {Opcode::kClearToSend, joined(ClearToSend{1, 0, 0, 3001})},  // past the end
        {Opcode::kClearToSend, joined(ClearToSend{1, 0, 9, 8})},
        {Opcode::kClearToSend, joined(ClearToSend{2, 0, 120, 240})},  // a packer cannot skip
        {Opcode::kClearToSend, joined(ClearToSend{2, 0, 0, 240})},    // nor go back
        {Opcode::kReadyToSend,
         joined(ReadyToSend{kEnvelope, 0, 8, ReadyToSend::kHasHead}, uint64_t{})},
        {Opcode::kCredit, joined(INT64_MAX)},
        {Opcode::kCredit, joined(INT64_MIN)},
    };
    for (const auto& [opcode, bytes] : malformed) {
        Pair pair;
        pair.a.send(kEnvelope, Bytes(8), true);
        pair.a.send(kEnvelope, Bytes(3000));
        pair.a.send(kEnvelope, Bytes(3000), false, true);
        EXPECT_FALSE(pair.a.deliver(opcode, bytes)) << int(opcode) << " of " << bytes.size();
        EXPECT_TRUE(pair.a.deliver(Opcode::kFin, joined(SendId{1})));
        EXPECT_FALSE(pair.a.deliver(Opcode::kFin, joined(SendId{1})));
    }
    for (uint8_t opcode = kFirstOpcode; opcode <= kLastOpcode; ++opcode) {
        EXPECT_FALSE(Pair().a.deliver(static_cast<Opcode>(opcode), Bytes(3))) << int{opcode};
    }
}

// A message is either cancelled or received, whatever state it is in, and ids are used again.
void cancel_at_random(uint32_t seed, size_t budget) {
    std::minstd_rand random(seed);
    Limits limits = kSmallLimits;
    limits.unexpected_bytes = budget;
    Pair pair(limits);
    if (seed % 2 == 0) pair.a.endpoint.credit = -(int64_t{1} << 20);
    const auto receive = [&](Message* claimed) {
        TestReceive& next = pair.b.prepare(kEnvelope, 3000, random() % 3 == 0);
        claimed ? pair.b.locked()->receive_claimed(*claimed, next) : pair.b.locked()->receive(next);
    };
    Message* claimed = nullptr;
    for (int step = 0; step < 200; ++step) {
        auto& sends = pair.a.sends;
        const auto action = random() % 10;
        if (action == 0) {
            const size_t size = random() % 2 == 0 ? 100 : 3000;
            pair.a.send(kEnvelope, pattern(size, sends.size()), random() % 2 == 0);
        } else if (action == 1 && !sends.empty()) {
            pair.a.locked()->cancel(sends[sends.size() - 1 - random() % 2 % sends.size()]);
        } else if (action == 2 && claimed) {
            receive(std::exchange(claimed, nullptr));
        } else if (action == 2 && pair.b.locked()->probe(kEnvelope)) {
            claimed = pair.b.locked()->probe(kEnvelope);
            pair.b.locked()->claim(*claimed);
        } else {
            (random() % 2 == 0 ? pair.a : pair.b).step();
        }
    }
    if (claimed) receive(claimed);
    for (pair.settle(); pair.b.locked()->probe(kEnvelope); pair.settle()) receive(nullptr);
    pair.b.collect();

    auto next = pair.b.receives.begin();
    for (const TestSend& send : pair.a.sends) {
        ASSERT_TRUE(send.over);
        if (send.outcome == Outcome::kCancelled) continue;
        ASSERT_TRUE(next != pair.b.receives.end() && next->over);
        next->bytes.resize(next->data.size);
        ASSERT_EQ(next++->bytes, send.bytes);
    }
    EXPECT_TRUE(next == pair.b.receives.end());
    EXPECT_TRUE(pair.a.endpoint.exposed.empty());
    EXPECT_TRUE(pair.b.locked()->endpoints_in_use().empty());
}

TEST(Protocol, ASendIsCancelledOrReceived) {
    for (uint32_t seed = 1; seed <= 300 && !HasFailure(); ++seed) {
        SCOPED_TRACE(seed);
        cancel_at_random(seed, seed % 4 < 2 ? 0 : 4000);
    }
}

TEST(Protocol, CancelsASendWhoseContextHasBeenClosed) {
    for (const size_t size : {8, 3000}) {
        Pair pair;
        const TestSend& send = pair.a.send(kEnvelope, Bytes(size), true);
        pair.settle();
        pair.b.locked()->close_context(kEnvelope.context);
        pair.a.locked()->cancel(send);
        pair.settle();
        EXPECT_TRUE(send.over);
        EXPECT_EQ(send.outcome, Outcome::kCancelled);
    }
}

// The progress thread has seen that receive, and then a thread of the application collects it.
TEST(Protocol, FinishesNothingInTheBackgroundAfterItsLastReceive) {
    Pair pair;
    Process& receiver = pair.b;
    TestReceive& large = receiver.prepare(kEnvelope, 8);
    receiver.locked()->background.add(large);
    receiver.locked()->receive(large);
    const TestReceive& small = receiver.receive(kEnvelope, 8);
    pair.a.send(kEnvelope, pattern(8, 1));
    pair.a.send(kEnvelope, pattern(8, 2));
    const auto offer = [&](size_t index) {
        const auto& [opcode, bytes] = pair.a.endpoint.outbox.at(index);
        return receiver.locked()->deliver_in_background(receiver.endpoint,
                                                        static_cast<uint8_t>(opcode), bytes);
    };

    EXPECT_EQ(offer(0), Protocol::Delivery::kDone);
    receiver.collect();
    EXPECT_TRUE(large.over);
    ASSERT_EQ(offer(1), Protocol::Delivery::kHeld);

    pair.a.endpoint.outbox.pop_front();
    pair.settle();
    EXPECT_TRUE(small.over);
    EXPECT_EQ(small.bytes, pattern(8, 2));
}

TEST(Protocol, RefusesAnotherPeersSendIdAndSurplusData) {
    Pair pair;
    pair.a.endpoint.credit = 0;  // for no head
    pair.a.send(kEnvelope, Bytes(300), false, true);
    TestEndpoint stranger(pair.a.protocol);
    EXPECT_FALSE(
        pair.a.locked()->deliver(stranger, static_cast<uint8_t>(Opcode::kFin), joined(SendId{0})));

    pair.b.receive(kEnvelope, 300);
    pair.b.take_message();
    EXPECT_FALSE(pair.b.deliver(Opcode::kData, Bytes(301)));
    EXPECT_TRUE(pair.b.deliver(Opcode::kData, Bytes(300)));
}

}  // namespace
}  // namespace openib::match::test
