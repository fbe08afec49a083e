// Matching, against the two plain lists by which MPI defines it.
#include "tests/unit/match_support.h"

namespace openib::match::test {
namespace {

bool matches(const Envelope& wanted, const Envelope& message) {
    return wanted.context == message.context &&
           (wanted.source == kAnySource || wanted.source == message.source) &&
           (wanted.tag == kAnyTag ? message.tag >= 0 : wanted.tag == message.tag);
}

// Each message carries its own number, and is as long as that says.
class Comparison {
public:
    void arrive(const Envelope& envelope) {
        const Arrived message{envelope, ++messages_};
        pair_.a.send(envelope, pattern(size_of(message), message.number));
        pair_.settle();
        const auto first = std::ranges::find_if(
            posted_, [&](const Posted& posted) { return matches(posted.wanted, envelope); });
        if (first == posted_.end()) return unexpected_.push_back(message);
        expect(*first->receive, message);
        posted_.erase(first);
    }

    void post(const Envelope& wanted) {
        TestReceive& receive = pair_.b.receive(wanted, kLargest);
        pair_.settle();
        const auto first = first_unexpected(wanted);
        if (first == unexpected_.end()) return posted_.push_back({wanted, &receive});
        expect(receive, *first);
        unexpected_.erase(first);
    }

    void probe(const Envelope& wanted, bool claim) {
        Message* found = pair_.b.protocol.probe(wanted);
        const auto first = first_unexpected(wanted);
        RC_ASSERT((found != nullptr) == (first != unexpected_.end()));
        if (!found) return;
        RC_ASSERT(found->envelope == first->envelope && found->size == size_of(*first));
        if (!claim) return;
        pair_.b.protocol.claim(*found);
        claimed_.emplace_back(found, *first);
        unexpected_.erase(first);
    }

    void receive_claimed() {
        if (claimed_.empty()) return;
        TestReceive& receive = pair_.b.prepare({}, kLargest);
        pair_.b.locked()->receive_claimed(*claimed_.back().first, receive);
        pair_.b.collect();
        pair_.settle();
        expect(receive, claimed_.back().second);
        claimed_.pop_back();
    }

    void cancel(size_t choice) {
        if (pair_.b.receives.empty()) return;
        TestReceive& receive = pair_.b.receives[choice % pair_.b.receives.size()];
        const Outcome before = receive.outcome;
        pair_.b.protocol.cancel(receive);
        pair_.b.collect();
        const bool waited =
            posted_.remove_if([&](const Posted& posted) { return posted.receive == &receive; });
        RC_ASSERT(receive.over && receive.outcome == (waited ? Outcome::kCancelled : before));
    }

    void close(uint32_t context) {
        pair_.b.locked()->close_context(context);
        unexpected_.remove_if([&](const Arrived& one) { return one.envelope.context == context; });
    }

    void check_rest() {
        for (const Posted& posted : posted_) RC_ASSERT(!posted.receive->over);
        RC_ASSERT(pair_.b.protocol.nothing_posted() == posted_.empty());
        while (!unexpected_.empty()) post(unexpected_.back().envelope);
        RC_ASSERT(pair_.b.protocol.nothing_unexpected());
    }

private:
    static constexpr size_t kLargest = TestEndpoint::kEagerLimit + 40;

    struct Arrived {
        Envelope envelope;
        uint32_t number;
    };
    struct Posted {
        Envelope wanted;
        TestReceive* receive;
    };

    static size_t size_of(const Arrived& message) {
        return message.number % 8 == 0 ? kLargest : 4 + message.number % 32;
    }

    std::list<Arrived>::iterator first_unexpected(const Envelope& wanted) {
        return std::ranges::find_if(
            unexpected_, [&](const Arrived& one) { return matches(wanted, one.envelope); });
    }

    static void expect(TestReceive& receive, const Arrived& message) {
        RC_ASSERT(receive.over && receive.outcome == Outcome::kDone);
        RC_ASSERT(receive.envelope == message.envelope);
        receive.bytes.resize(receive.data.size);
        RC_ASSERT(receive.bytes == pattern(size_of(message), message.number));
    }

    Pair pair_;
    uint32_t messages_ = 0;
    std::list<Posted> posted_;
    std::list<Arrived> unexpected_;
    std::vector<std::pair<Message*, Arrived>> claimed_;
};

// With many tags and a lopsided mix, the queues grow deep enough to be hashed again.
void compare(uint32_t seed, uint32_t steps, uint32_t tags) {
    std::minstd_rand random(seed);
    const auto below = [&](uint32_t bound) { return static_cast<int32_t>(random() % bound); };
    const auto envelope = [&](int wild_percent) {
        const int32_t tag = below(tags);
        Envelope made{static_cast<uint32_t>(below(2)), below(3), below(6) ? tag : INT32_MIN + tag};
        if (below(100) < wild_percent) made.source = kAnySource;
        if (below(100) < wild_percent) made.tag = kAnyTag;
        return made;
    };
    const int wild_percent = std::array{0, 2, 40}[below(3)];
    int arrivals_percent = 0;
    Comparison comparison;
    for (uint32_t step = 0; step < steps; ++step) {
        if (step % (steps / 3) == 0) arrivals_percent = std::array{5, 50, 95}[below(3)];
        if (below(5) != 0) {
            below(100) < arrivals_percent ? comparison.arrive(envelope(0))
                                          : comparison.post(envelope(wild_percent));
        } else if (below(steps / 4) == 0) {
            comparison.close(below(2));
        } else if (const int other = below(4); other < 2) {
            comparison.probe(envelope(wild_percent), other == 1);
        } else {
            other == 2 ? comparison.receive_claimed() : comparison.cancel(random());
        }
    }
    comparison.check_rest();
}

TEST(Matching, AgreesWithPlainLists) {
    EXPECT_TRUE(holds([] { compare(pick(1, 1U << 30), pick(12, 150), pick(1, 4)); }));
}

TEST(Matching, AgreesWithPlainListsWhenDeep) {
    for (uint32_t seed = 1; seed <= 12; ++seed) EXPECT_NO_THROW(compare(seed, 3000, 300)) << seed;
}

TEST(Matching, NamedContextsMayHaveOtherNumbersAtEachEnd) {
    Pair pair;
    const ContextName first{7, 0};
    const ContextName second{7, 1};
    const uint32_t first_at_b = pair.b.protocol.context_named(first);
    const uint32_t second_at_a = pair.a.protocol.context_named(second);
    ASSERT_EQ(first_at_b, second_at_a);

    const TestReceive& wrong = pair.b.receive({first_at_b, 0, 5}, 1000);
    pair.a.protocol.announce(pair.a.endpoint, second);
    for (const size_t size : {8, 1000})
        pair.a.send({second_at_a | kAliasBit, 0, 5}, pattern(size, 1));
    pair.settle();
    const Envelope wanted{pair.b.protocol.context_named(second), 0, 5};
    for (const size_t size : {8, 1000, 9}) pair.b.receive(wanted, size);
    pair.a.send({second_at_a | kAliasBit, 0, 5}, pattern(9, 1));
    pair.settle();

    EXPECT_FALSE(wrong.over);
    for (size_t at = 1; at <= 3; ++at) {
        EXPECT_EQ(pair.b.receives[at].bytes, pattern(pair.b.receives[at].bytes.size(), 1));
    }
}

TEST(Matching, AClosedContextFreesItsNumberAndAliases) {
    Pair pair;
    for (uint64_t round = 0; round < 3; ++round) {
        const ContextName name{7, round};
        pair.a.protocol.announce(pair.a.endpoint, name);
        const Envelope sent{pair.a.protocol.context_named(name) | kAliasBit, 0, 5};
        pair.a.send(sent, pattern(8, round));
        pair.a.locked()->close_context(sent.context & ~kAliasBit);
        pair.settle();
        const uint32_t context = pair.b.protocol.context_named(name);
        EXPECT_EQ(context, kFirstNamedContext);
        EXPECT_EQ(pair.b.receive({context, 0, 5}, 8).bytes, pattern(8, round));
        EXPECT_FALSE(pair.b.protocol.endpoints_in_use().empty());
        pair.b.locked()->close_context(context);

        for (const size_t size : {8, 3000}) pair.a.send(sent, Bytes(size));  // too late
        pair.settle();
        EXPECT_TRUE(pair.b.protocol.nothing_unexpected());
        EXPECT_TRUE(pair.b.protocol.endpoints_in_use().empty());
    }
}

TEST(Matching, ASenderMayReuseAnAliasBeforeTheReceiverCloses) {
    Pair pair;
    const ContextName first{7, 0};
    const ContextName second{7, 1};
    pair.a.protocol.announce(pair.a.endpoint, first);
    pair.a.locked()->close_context(kFirstNamedContext);
    pair.a.protocol.announce(pair.a.endpoint, second);
    pair.settle();
    pair.b.locked()->close_context(kFirstNamedContext);
    pair.a.send({kFirstNamedContext | kAliasBit, 0, 5}, pattern(8, 1));
    pair.settle();
    EXPECT_EQ(pair.b.receive({pair.b.protocol.context_named(second), 0, 5}, 8).bytes,
              pattern(8, 1));
}

}  // namespace
}  // namespace openib::match::test
