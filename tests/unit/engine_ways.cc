// The ways of a small message that need no buffer: short sends, short datagrams and stamped rings.
#include <random>

#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

enum class ShortWay : uint8_t { kSends, kDatagrams, kStampedRing };

// Messages from rank 0 to rank 1, which sends none back.
class OneWayStream {
public:
    explicit OneWayStream(ShortWay way) : cluster(layout_for(way)) {
        cluster[1].on_other_message = [this](Peer&, uint8_t, ByteView bytes) {
            ASSERT_LT(received_, sizes_.size());
            EXPECT_TRUE(same_bytes(bytes, sample(received_, sizes_[received_]))) << received_;
            ++received_;
        };
    }

    // True if it has taken the open way.
    bool send(size_t size) {
        const ByteView bytes = sample(sizes_.size(), size);
        sizes_.push_back(size);
        const auto fill = [&](std::byte* payload) { copy_bytes(bytes, payload); };
        Engine& engine = *cluster[0].engine;
        Peer& peer = cluster[0].peer(1);
        if (engine.try_open_way(peer, Node::kTags, size, fill)) return true;
        Buffer* buffer = engine.allocate(peer, size);
        fill(payload_of(*buffer));
        engine.send(peer, buffer, Node::kTags, size, nullptr);
        return false;
    }

    testing::AssertionResult arrive() {
        return cluster.run_until([this] { return received_ == sizes_.size(); });
    }

    Cluster cluster;

private:
    static Layout layout_for(ShortWay way) {
        Layout layout{.device = "in_order = yes"};
        layout.config.use_rings = way == ShortWay::kStampedRing;
        layout.config.ring_slots = 16;
        layout.config.use_datagrams = way == ShortWay::kDatagrams;
        layout.config.promotion_threshold = INT32_MAX;
        return layout;
    }

    std::vector<size_t> sizes_;
    size_t received_ = 0;
};

class Ways : public testing::TestWithParam<ShortWay> {};
INSTANTIATE_TEST_SUITE_P(Engine, Ways,
                         testing::Values(ShortWay::kSends, ShortWay::kDatagrams,
                                         ShortWay::kStampedRing));

TEST_P(Ways, AStreamKeepsItsOrderAmongLongerMessagesAndFaults) {
    for (const uint64_t seed : seeds("OPENIB_WAY_SEEDS", 3)) {
        SCOPED_TRACE(fmt::format("OPENIB_WAY_SEEDS={}", seed));
        std::mt19937_64 random(seed);
        OneWayStream stream(GetParam());
        // A datagram is short only once the receiver has answered.
        ASSERT_TRUE(stream.cluster.run_until([&] { return stream.send(8); }));
        stream.cluster[0].arm(fmt::format(
            "seed={}; datagram_loss rate=2%; datagram_repeat rate=2%; qp_error after={}", seed,
            200 + random() % 400));
        unsigned by_open_way = 0;
        for (unsigned count = 0; count < 1000; ++count) {
            // Some end around the end of a slot, where a stamp runs into the next.
            const size_t size =
                random() % 16 != 0 ? random() % 112 : kSlotPayload - 16 + random() % 32;
            by_open_way += stream.send(size);
            if (random() % 8 == 0) {
                ASSERT_TRUE(stream.arrive());
            }
        }
        ASSERT_TRUE(stream.arrive());
        EXPECT_GT(by_open_way, 0U);
        const Counters counters = stream.cluster[0].counters();
        EXPECT_NE(counters.failovers + counters.retransmissions, 0U);
    }
}

TEST(Stamps, AMessageIsTakenOnlyWithTheStampOfItsOwnNumber) {
    constexpr uint64_t kSeed = 0x1234567890abcdef;
    constexpr size_t kSlots = 8;
    std::vector<Slot> slots(slots_with_spares(kSlots) + 1);
    Mailbox mailbox;
    Cluster cluster;
    Receiver receiver;
    receiver.attach_ring({mailbox, cluster[0].peer(1)}, {slots.data(), kSlots}, kSeed, true);
    SmallMessage copy;
    for (const size_t size : {size_t{20}, size_t{100}, kSlotPayload, kSlotPayload + 1}) {
        Slot& slot = slots[receiver.next() % kSlots];
        const Stamp stamp = kSeed + receiver.next();
        slot.header.length = sizeof(SlotHeader) + size;
        EXPECT_FALSE(receiver.take_from_ring(copy));
        put_stamp(slot, slot.header.length, stamp - kSlots);
        EXPECT_FALSE(receiver.take_from_ring(copy));
        put_stamp(slot, slot.header.length, stamp);
        ASSERT_TRUE(receiver.take_from_ring(copy));
        EXPECT_EQ(copy.size(), size);
        EXPECT_FALSE(has_stamp(slot, sizeof(SlotHeader) + size, stamp));
    }
}

}  // namespace
}  // namespace openib::engine_test
