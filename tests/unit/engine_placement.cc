// Fabrics on which the packets of one connection overtake each other.
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

// A short ring, which is soon lapped.
Layout with_short_ring(Layout layout) {
    layout.config.ring_slots = 16;
    layout.config.ring_threshold = 1;
    return layout;
}

// Each message has its number at its start. The rest stays the same for two laps of the ring, so a
// slot can look whole while a packet is missing, and then it changes.
void lap_the_ring(Cluster& cluster, size_t size, uint32_t messages) {
    const auto message = [size](uint32_t number) {
        Bytes bytes(size, static_cast<std::byte>(number / 16));
        std::memcpy(bytes.data(), &number, sizeof number);
        return bytes;
    };
    uint32_t received = 0;
    cluster[1].on_other_message = [&](Peer&, uint8_t, ByteView bytes) {
        EXPECT_TRUE(std::ranges::equal(bytes, message(received++))) << received;
    };
    Engine& engine = *cluster[0].engine;
    Peer& peer = cluster[0].peer(1);
    for (uint32_t sent = 0; sent < messages;) {
        // Several at a time, so that some lie in the ring unread.
        for (const uint32_t end = sent + 4; sent < end; ++sent) {
            const auto fill = [&](std::byte* payload) { copy_bytes(message(sent), payload); };
            if (engine.try_send(peer, Node::kTags, size, fill)) continue;
            Buffer* buffer = engine.allocate(peer, size);
            fill(payload_of(*buffer));
            engine.send(peer, buffer, Node::kTags, size, nullptr);
        }
        ASSERT_TRUE(cluster.run_until([&] { return received == sent; }));
    }
}

void earn_ring(Cluster& cluster) {
    const uint64_t before = cluster[0].counters().ring_messages;
    while (cluster[0].counters().ring_messages == before) {
        cluster[0].send(1, 8);
        ASSERT_TRUE(cluster.settle());
    }
}

// Whether a message of this size, sent by itself, goes through the ring.
bool takes_ring(Cluster& cluster, size_t size) {
    const uint64_t before = cluster[0].counters().ring_messages;
    cluster[0].send(1, size);
    EXPECT_TRUE(cluster.settle());
    return cluster[0].counters().ring_messages != before;
}

TEST(Placement, ALatePacketDamagesNoLaterLapOfARing) {
    for (const auto& [mtu, size] : {std::pair(256U, 300U), std::pair(512U, 700U)}) {
        Layout layout = with_short_ring({});
        layout.config.fabric.mtu_bytes = mtu;
        layout.config.coalesce = false;
        Cluster cluster(layout);
        cluster.patience = 10s;
        earn_ring(cluster);
        softhca_set_hostile(1);
        ASSERT_NO_FATAL_FAILURE(lap_the_ring(cluster, size, 2000));
    }
}

TEST(Placement, ARingTakesWhatFitsOnePacketOfThePathThatItIsOn) {
    Layout layout{.rails = 2};
    layout.adapter = [](unsigned, unsigned rail) {
        return fmt::format("[port 1]\nwire = {}\n{}", rail,
                           rail == 0 ? "" : "active_mtu = 1024\nspeed = 16");
    };
    Cluster cluster(layout);
    earn_ring(cluster);
    EXPECT_TRUE(takes_ring(cluster, kRingPayload));

    // These are in the ring, or on their way there, when the path fails.
    cluster[0].set_link(SOFTHCA_LINK_SILENT);
    for (unsigned count = 0; count < 8; ++count) cluster[0].send(1, kRingPayload);
    cluster[0].set_link(SOFTHCA_LINK_DOWN);
    ASSERT_TRUE(cluster.settle());
    earn_ring(cluster);
    EXPECT_TRUE(takes_ring(cluster, 1024 - sizeof(SlotHeader)));
    EXPECT_FALSE(takes_ring(cluster, 1024 - sizeof(SlotHeader) + 1));
}

// Node::put checks that the bytes are there when it completes.
TEST(Placement, APutIsVisibleWhenItCompletesThoughReadsOvertakeWrites) {
    for (const Backend backend : {Backend::kClassic, Backend::kExtended, Backend::kDirect}) {
        if (backend != Backend::kClassic && !on_connectx()) break;
        SCOPED_TRACE(name_of(backend));
        Layout layout{.device = "vendor = 0x02c9\npart = 4123\nadaptive_routing = yes"};
        layout.config.queue_pair.fastest_backend = backend;
        Cluster cluster(layout);
        const Bytes zeros(8);
        const int64_t late = device_counter("late_packets");
        softhca_set_hostile(1);
        for (uint64_t round = 0; round < 100; ++round) {
            cluster[0].put(1, 64, sample(round, 64));
            // The first has a read of its own. The second has a get behind it, in every other
            // round.
            cluster[0].put(1, 4096, sample(round, 6000));
            if (round % 2 == 0) cluster[0].get(1, 0, zeros);
            ASSERT_TRUE(cluster.settle());
        }
        EXPECT_GT(device_counter("late_packets"), late);
    }
}

}  // namespace
}  // namespace openib::engine_test
