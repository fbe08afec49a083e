// Calls that must cost the same however many messages, receives or sends wait. Each test makes as
// many calls as there are waiting, at two depths. The case unit/linear-in-depth counts
// instructions.
#include "tests/unit/match_support.h"

namespace openib::match::test {

// Callgrind finds it by name. The volatile keeps the compiler from making a jump of the call.
extern "C" [[gnu::noinline]] void counted_job(const std::function<void()>& job) {
    job();
    [[maybe_unused]] const volatile bool returned = true;
}

namespace {

constexpr uint32_t kBusyContext = 1;
constexpr size_t kAnnouncedSize = TestEndpoint::kEagerLimit + 1;

// `prepare(pair, depth)` is not counted, and `job(pair, depth)` is.
void at_two_depths(const std::function<void(Pair&, int)>& prepare,
                   const std::function<void(Pair&, int)>& job, int shallow = 250) {
    for (const int depth : {shallow, 4 * shallow}) {
        Pair pair({.unexpected_bytes = size_t{1} << 30});
        prepare(pair, depth);
        pair.settle();
        counted_job([&] { job(pair, depth); });
    }
}

// Every other one has a tag of a collective.
void send_many_tags(Pair& pair, int depth) {
    for (int at = 0; at < depth; ++at)
        pair.a.send({kBusyContext, at % 7, at % 2 == 0 ? at : -1 - at}, Bytes(8));
}

void cancel_sends_newest_first(Pair& pair, int /*depth*/) {
    for (auto send = pair.a.sends.rbegin(); send != pair.a.sends.rend(); ++send)
        pair.a.locked()->cancel(*send);
    while (pair.b.take_message()) continue;
}

TEST(Depth, ClosingOtherContexts) {
    at_two_depths(send_many_tags, [](Pair& pair, int depth) {
        for (int at = 1; at <= depth; ++at) pair.b.locked()->close_context(kBusyContext + at);
        EXPECT_FALSE(pair.b.protocol.nothing_unexpected());
        pair.b.locked()->close_context(kBusyContext);
        EXPECT_TRUE(pair.b.protocol.nothing_unexpected());
    });
}

TEST(Depth, ProbingInVain) {
    at_two_depths(send_many_tags, [](Pair& pair, int depth) {
        for (int at = 0; at < depth; ++at) {
            for (Shape shape = 0; shape < kShapes; ++shape)
                EXPECT_FALSE(pair.b.protocol.probe(pattern_for({kBusyContext + 1, 0, at}, shape)));
        }
    });
}

TEST(Depth, MatchingAndCancellingPostedReceives) {
    const auto post = [](Pair& pair, int depth) {
        for (int at = 0; at < 2 * depth; ++at)
            pair.b.receive({kBusyContext, at % 3 == 0 ? kAnySource : 0, at}, 0);
    };
    at_two_depths(post, [](Pair& pair, int depth) {
        for (int at = 2 * depth - 1; at > 0; at -= 2) {
            pair.b.locked()->cancel(pair.b.receives[at]);
            pair.a.send({kBusyContext, 0, at - 1}, {});
            pair.settle();
        }
        EXPECT_TRUE(pair.b.protocol.nothing_posted());
    });
}

TEST(Depth, CancellingSends) {
    const auto send = [](Pair& pair, int depth) {
        for (int at = 0; at < depth; ++at)
            pair.a.send({kBusyContext, 0, at}, Bytes(at % 2 == 0 ? 8 : kAnnouncedSize), true);
    };
    at_two_depths(send, [](Pair& pair, int depth) {
        cancel_sends_newest_first(pair, depth);
        EXPECT_TRUE(pair.b.protocol.nothing_unexpected());
    });
}

TEST(Depth, CancellingSendsThatAreBeingFetched) {
    const auto send = [](Pair& pair, int depth) {
        for (int at = 0; at < depth; ++at) {
            pair.a.send({kBusyContext, 0, at}, Bytes(kAnnouncedSize));
            pair.b.receive({kBusyContext, 0, at}, kAnnouncedSize);
        }
    };
    for (const int depth : {250, 1000}) {
        Pair pair;
        send(pair, depth);
        while (pair.b.take_message()) continue;
        counted_job([&] { cancel_sends_newest_first(pair, depth); });
        EXPECT_EQ(pair.b.endpoint.sent[Opcode::kCancelled], 0U);
    }
}

TEST(Depth, LookingForEndpointsInUse) {
    const auto look = [](Pair& pair, int depth) {
        int looks = 0;
        for (int at = 0; at < depth / 256; ++at)
            looks += pair.b.protocol.endpoints_in_use_if_due().has_value();
        EXPECT_GE(looks, 2);
    };
    at_two_depths(send_many_tags, look, 2048);
}

}  // namespace
}  // namespace openib::match::test
