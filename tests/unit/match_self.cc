// Messages of a process to itself.
#include "tests/unit/match_support.h"

namespace openib::match::test {
namespace {

constexpr Envelope kToSelf{1, 0, 7};

TestSend& send_to_self(Process& process, size_t size, bool synchronous, bool packed = false) {
    TestSend& send = process.sends.emplace_back(pattern(size, process.sends.size()), packed);
    send.over = process.locked()->send(process.protocol.self(), kToSelf, send, synchronous);
    process.collect();
    return send;
}

TEST(Self, EveryLayoutAndSizeArrivesInOrderWithNoPoll) {
    std::minstd_rand random(1);
    const auto size = [&] { return random() % std::array{4, 300, 60000}[random() % 3]; };
    Process process(kSmallLimits);
    constexpr size_t kCount = 300;
    while (process.sends.size() < kCount || process.receives.size() < kCount) {
        if (random() % 2 == 0 && process.sends.size() < kCount) {
            const bool synchronous = random() % 3 == 0;
            const TestSend& send = send_to_self(process, size(), synchronous, random() % 2 == 0);
            const bool matched = process.sends.size() <= process.receives.size();
            ASSERT_EQ(send.over, matched || (!synchronous && send.bytes.size() <= kSelfEagerLimit));
        } else if (process.receives.size() < kCount) {
            process.receive({1, kAnySource, kAnyTag}, random() % 2 == 0 ? size() : 60000,
                            random() % 2 == 0);
        }
    }
    for (size_t at = 0; at < kCount; ++at) {
        const TestSend& send = process.sends[at];
        const TestReceive& receive = process.receives[at];
        ASSERT_TRUE(send.over && receive.over && receive.envelope == kToSelf);
        const bool fits = send.bytes.size() <= receive.bytes.size();
        ASSERT_EQ(receive.outcome, fits ? Outcome::kDone : Outcome::kTruncated);
        ASSERT_EQ(receive.data.size, std::min(send.bytes.size(), receive.bytes.size()));
        Bytes expected = send.bytes;
        expected.resize(receive.bytes.size());
        ASSERT_TRUE(receive.bytes == expected) << at;
    }
}

TEST(Self, ASendCanBeCancelledUntilItIsClaimed) {
    Process process(kSmallLimits);
    const TestSend& first = send_to_self(process, 50000, false);
    const TestSend& second = send_to_self(process, 8, true);
    Message& claimed = *process.locked()->probe(kToSelf);
    EXPECT_EQ(claimed.size, 50000U);
    process.locked()->claim(claimed);
    process.locked()->cancel(first);
    process.locked()->cancel(second);
    process.collect();
    EXPECT_FALSE(first.over);
    EXPECT_TRUE(second.over && second.outcome == Outcome::kCancelled);
    EXPECT_EQ(process.locked()->probe(kToSelf), nullptr);

    TestReceive& receive = process.prepare(kToSelf, 50000);
    process.locked()->receive_claimed(claimed, receive);
    process.collect();
    EXPECT_TRUE(first.over && first.outcome == Outcome::kDone && receive.bytes == first.bytes);
}

}  // namespace
}  // namespace openib::match::test
