// Background messages, such as those of windows, beside a flood that the receiver is not reading.
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

enum class Way : uint8_t { kSends, kRing, kDatagrams, kLossyDatagrams };

// Checks the background messages from rank 0 to rank 1. Its cluster must end first.
class BackgroundStream {
public:
    static constexpr std::array<size_t, 6> kSizes{8, 8, 8, 300, 40'000, 8};

    void listen(Cluster& cluster) {
        const auto deliver = [](void* self, Peer&, uint8_t, ByteView bytes) {
            std::atomic<size_t>& arrived = static_cast<BackgroundStream*>(self)->arrived_;
            EXPECT_TRUE(std::ranges::equal(bytes, message(arrived)));
            ++arrived;
        };
        cluster[1].engine->add_layer({kFirstBackgroundTag, kFirstBackgroundTag, this, deliver});
    }

    void send_some(Cluster& cluster) {
        Engine& engine = *cluster[0].engine;
        Peer& to = cluster[0].peer(1);
        for (size_t count = 0; count < kSizes.size(); ++count) {
            const ByteView bytes = message(sent_++);
            Buffer* buffer = engine.allocate(to, bytes.size());
            copy_bytes(bytes, payload_of(*buffer));
            engine.send(to, buffer, kFirstBackgroundTag, bytes.size(), nullptr);
        }
    }

    testing::AssertionResult await(Cluster& cluster) {
        return cluster.run_until([&] {
            cluster[0].engine->wake(cluster[0].peer(1));
            return arrived_ == sent_;
        });
    }

private:
    static ByteView message(size_t number) {
        return sample(number, kSizes[number % kSizes.size()]);
    }

    size_t sent_ = 0;
    std::atomic<size_t> arrived_ = 0;
};

uint64_t bytes_numbered(Node& node) {
    const Counters counters = node.counters();
    return counters.send_bytes + counters.datagram_bytes + counters.ring_bytes;
}

class Background : public testing::TestWithParam<Way> {};
INSTANTIATE_TEST_SUITE_P(Engine, Background,
                         testing::Values(Way::kSends, Way::kRing, Way::kDatagrams,
                                         Way::kLossyDatagrams));

// The flood's messages go in segments, so the pause comes in the middle of one.
TEST_P(Background, MessagesPassThoseThatAPauseHoldsBack) {
    constexpr size_t kEach = 500'000;
    constexpr size_t kFlood = size_t{16} << 20;
    Layout layout;
    layout.config.use_rings = GetParam() == Way::kRing;
    layout.config.use_datagrams = GetParam() >= Way::kDatagrams;
    layout.config.promotion_threshold = INT32_MAX;
    BackgroundStream stream;
    Cluster cluster(layout);
    stream.listen(cluster);
    ASSERT_TRUE(cluster.run_until([&] {
        cluster[0].send(1, 8);
        return cluster.settle() &&
               (GetParam() != Way::kRing || cluster[0].counters().ring_messages != 0);
    }));

    cluster[1].in_mpi = false;
    for (size_t sent = 0; sent < kFlood; sent += kEach) cluster[0].send(1, kEach);
    uint64_t numbered = 0;
    ASSERT_TRUE(cluster.run_until([&] {
        cluster.run_for(50ms);
        const uint64_t before = std::exchange(numbered, bytes_numbered(cluster[0]));
        return numbered > 8'000'000 && numbered == before;
    }));
    if (GetParam() == Way::kLossyDatagrams) cluster[0].arm("seed=1; datagram_loss rate=20%");
    for (unsigned round = 0; round < 3; ++round) {
        stream.send_some(cluster);
        ASSERT_TRUE(stream.await(cluster));
    }
    EXPECT_LT(bytes_numbered(cluster[0]), kFlood) << "the pause has not held";

    softhca_clear_faults();
    cluster[1].in_mpi = true;
    EXPECT_TRUE(cluster.settle());
}

TEST(Backlog, BackgroundMessagesTakeTurnsWithOlderOnesAndAreNeverOvertaken) {
    Backlog backlog;
    for (const char name : std::string_view("abcWXYZd")) {
        Buffer* message = allocate_heap_buffer(1);
        message->tag = name < 'a' ? kFirstBackgroundTag : 0;
        *message->data = static_cast<std::byte>(name);
        backlog.push(message);
    }
    std::string order;
    while (Backlog::Line* line = backlog.next(true)) {
        backlog.note_turn(*line);
        Buffer* message = backlog.pop(*line);
        order += static_cast<char>(*message->data);
        release(message);
    }
    EXPECT_EQ(order, "WaXbYcZd");
}

}  // namespace
}  // namespace openib::engine_test
