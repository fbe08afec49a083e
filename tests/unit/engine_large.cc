// What it takes to fill a link: several queue pairs, and how and where memory is registered.
#include <fstream>
#include <set>

#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

constexpr const char* kNdrPort = "speed = 128";

// Rank 0 reads `bytes`, which rank 1 has registered as `region`.
void start_reading(Cluster& cluster, const Region& region, ByteView bytes) {
    cluster[0].get(1, bytes.data(), region.remote, bytes, true, {});
}

bool large_puts_make_links(Cluster& cluster, uint64_t count) {
    return cluster.run_until([&] {
        cluster[0].put(1, 0, sample(count, cluster.layout.window_size));
        return cluster.settle() && cluster[0].counters().connections == count;
    });
}

Region* register_for_rank_0(Cluster& cluster, ByteView bytes) {
    Engine& engine = *cluster[1].engine;
    return engine.register_memory(bytes.data(), bytes.size(), kRemoteRead,
                                  engine.adapters_for(cluster[1].peer(0)));
}

ptrdiff_t keys_of(const Region& region) {
    return std::ssize(region.remote.keys) - std::ranges::count(region.remote.keys, kNoKey);
}

void make_contact(Cluster& cluster) {
    cluster[0].send(1, 8);
    cluster[1].send(0, 8);
    ASSERT_TRUE(cluster.settle());
}

TEST(QueuePairs, TheirNumberFollowsThePort) {
    const auto needed = [](const char* name, uint32_t gigabits, size_t processes) {
        CardPort port;
        port.name = name;
        port.megabits = gigabits * 1000;
        return queue_pairs_to_fill(port, processes);
    };
    EXPECT_EQ(needed("mlx5_0:1", 200, 1), 1);
    EXPECT_EQ(needed("mlx5_0:1", 400, 1), 2);
    EXPECT_EQ(needed("mlx5_0:1", 800, 8), 4);
    EXPECT_EQ(needed("mlx5_bond_0:1", 100, 1), 2);
    EXPECT_EQ(needed("mlx5_0:1", 800, 128), 1);
}

TEST(QueuePairs, OnlyLargeTransfersOpenMoreAndTheyShareThem) {
    Cluster cluster({.port = kNdrPort});
    cluster[0].put(1, 0, sample(1, cluster.layout.config.stripe_threshold - 1));
    ASSERT_TRUE(cluster.settle());
    cluster.run_for(30ms);
    EXPECT_EQ(cluster[0].counters().connections, 1U);

    ASSERT_TRUE(large_puts_make_links(cluster, 2));
    const int64_t before = device_counter("writes");
    cluster[0].put(1, 0, sample(2, cluster.layout.window_size));
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(device_counter("writes") - before, 2);
    cluster.run_for(cluster.layout.config.link_timeout);
    EXPECT_EQ(cluster.total(&Counters::parkings), 0U);
}

TEST(QueuePairs, ThoseOfARoceRailHaveDifferentFlowLabels) {
    Layout layout{.device = kRoce};
    layout.config.queue_pairs_per_rail = 4;
    Cluster cluster(layout);
    ASSERT_TRUE(large_puts_make_links(cluster, 4));
    Port port;
    port.gid_indices = {0};
    std::set<uint32_t> labels;
    for (const auto& link : ChannelTable::of(cluster[0].peer(1)).links()) {
        port.card.addresses = {{link->path().local_gid, link->path().kind}};
        labels.insert(address_vector(port, link->path(), {}, link->id()).grh.flow_label);
    }
    EXPECT_EQ(labels.size(), 4U);
    EXPECT_FALSE(labels.contains(0));
}

TEST(QueuePairs, TransfersBothWaysOutliveTheirFailures) {
    for (const char* device : {"", kRoce, kIwarp}) {
        Layout layout{.rails = 2, .device = device};
        layout.config.queue_pairs_per_rail = 3;
        Cluster cluster(layout);
        ASSERT_TRUE(large_puts_make_links(cluster, 6));
        for (unsigned round = 0; round < 6; ++round) {
            cluster[round % 2].arm(round % 3 == 0 ? "half_write op=write" : "qp_error after=1",
                                   round / 3);
            for (const unsigned rank : {0, 1})
                cluster[rank].put(1 - rank, 0, sample(round, layout.window_size));
            ASSERT_TRUE(cluster.settle());
        }
        EXPECT_NE(cluster.total(&Counters::reissued_transfers), 0U);
        EXPECT_EQ(cluster[0].failed_transfers + cluster[1].failed_transfers, 0U);
    }
}

TEST(Registration, OnlyWhatPeersCannotWriteHasRelaxedOrdering) {
    std::vector<std::byte> buffer(8192);
    for (const bool on : {true, false}) {
        Layout layout;
        layout.config.relaxed_ordering = on;
        Cluster cluster(layout);
        Engine& engine = *cluster[0].engine;
        const auto is_relaxed = [&](Rights rights) {
            const int64_t before = device_counter("relaxed_registrations");
            engine.deregister_memory(engine.register_memory(buffer.data(), buffer.size(), rights));
            return device_counter("relaxed_registrations") != before;
        };
        EXPECT_EQ(is_relaxed(kRemoteRead), on);
        EXPECT_EQ(is_relaxed(kGetDestination), on);
        EXPECT_FALSE(is_relaxed(kRemoteRead | kRemoteWrite));
        EXPECT_FALSE(is_relaxed(kRemoteAtomic));
        EXPECT_FALSE(is_relaxed(kRemoteRead | kOrdered));
    }
}

TEST(Registration, ItIsWithTheRailsAndOneAdapterToFailOverTo) {
    const ByteView bytes = sample(1, size_t{1} << 20);
    for (const auto& [rails, failover, keys] :
         {std::tuple(4, true, 4), std::tuple(1, true, 2), std::tuple(1, false, 1)}) {
        Layout layout{.rails = 6};
        layout.config.max_rails = rails;
        layout.config.failover = failover;
        Cluster cluster(layout);
        EXPECT_EQ(cluster[1].engine->adapters_for(cluster[1].peer(0)), kAllDevices);
        make_contact(cluster);
        Region* region = register_for_rank_0(cluster, bytes);
        EXPECT_EQ(keys_of(*region), keys);
        start_reading(cluster, *region, bytes);
        EXPECT_TRUE(cluster.settle());
        cluster[1].engine->deregister_memory(region);
    }
}

TEST(Registration, ATransferFindsTheAdapterThatHasItsKey) {
    const ByteView bytes = sample(1, size_t{1} << 20);
    Layout layout{.rails = 3};
    layout.config.max_rails = 1;
    Cluster cluster(layout);
    make_contact(cluster);
    Engine& owner = *cluster[1].engine;
    Region* region = owner.register_memory(bytes.data(), bytes.size(), kRemoteRead, device_bit(2));
    start_reading(cluster, *region, bytes);
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].failed_transfers, 0U);
    owner.deregister_memory(region);
}

TEST(Registration, AnAdapterWhosePortIsDownForAWhileStillStandsBy) {
    const ByteView bytes = sample(1, size_t{1} << 20);
    Layout layout{.rails = 2, .device = kIwarp};
    layout.config.reconnect_timeout = 2s;
    Cluster cluster(layout);
    Node& owner = cluster[1];
    make_contact(cluster);
    owner.set_link(SOFTHCA_LINK_DOWN, 0);
    ASSERT_TRUE(cluster.run_until([&] { return !owner.events(health::Kind::kPortDown).empty(); }));
    make_contact(cluster);
    Region* region = register_for_rank_0(cluster, bytes);
    owner.set_link(SOFTHCA_LINK_UP, 0);
    owner.set_link(SOFTHCA_LINK_DOWN, 1);
    start_reading(cluster, *region, bytes);
    EXPECT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].failed_transfers, 0U);
    owner.engine->deregister_memory(region);
}

TEST(Registration, ALinkMakesWayForATransferThatNeedsAnotherAdapter) {
    const ByteView bytes = sample(1, size_t{1} << 20);
    Layout layout{.nodes = 3, .rails = 3};
    layout.config.max_rails = 1;
    layout.config.max_links = 2;
    layout.config.use_datagrams = false;
    layout.config.reconnect_timeout = 5s;
    Cluster cluster(layout);
    make_contact(cluster);
    cluster[0].send(2, 8);
    ASSERT_TRUE(cluster.settle());
    Engine& owner = *cluster[1].engine;
    Region* region = owner.register_memory(bytes.data(), bytes.size(), kRemoteRead, device_bit(2));
    start_reading(cluster, *region, bytes);
    EXPECT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].failed_transfers, 0U);
    owner.deregister_memory(region);
}

TEST(Registration, WithoutAnyOfItsAdaptersATransferGoesByAnother) {
    const ByteView bytes = sample(1, (size_t{1} << 20) + 3);
    for (const char* device : {"", kIwarp}) {
        Layout layout{.rails = 3, .device = device};
        layout.config.max_rails = 1;
        layout.config.reconnect_timeout = 5s;
        Cluster cluster(layout);
        make_contact(cluster);
        Node& owner = cluster[1];
        owner.in_mpi = false;
        Region* region =
            owner.engine->register_memory(bytes.data(), bytes.size(), kRemoteRead, device_bit(2));
        owner.set_link(SOFTHCA_LINK_DOWN, 2);
        cluster[0].arm("qp_error after=20");
        for (unsigned count = 0; count < 3; ++count) start_reading(cluster, *region, bytes);
        ASSERT_TRUE(cluster.settle());
        EXPECT_EQ(cluster[0].failed_transfers, 0U);
        EXPECT_EQ(cluster[0].reports("lost"), std::vector<std::string>{});
        owner.engine->deregister_memory(region);
    }
}

// As a window does whose adapters have all died, after another has come up.
TEST(Registration, SoDoesAPutAndItFailsIfThePeerIsLost) {
    const ByteView bytes = sample(1, (size_t{1} << 20) + 3);
    std::vector<std::byte> target(bytes.size());
    struct Put : Transfer {
        bool ended = false;
    };
    for (const bool loses_peer : {false, true}) {
        Put put;
        Layout layout{.rails = 2};
        if (loses_peer) layout.config.reconnect_timeout = 500ms;
        Cluster cluster(layout);
        make_contact(cluster);
        Node& owner = cluster[1];
        Region* region = owner.engine->register_memory(target.data(), target.size(), kRemoteWrite,
                                                       device_bit(1));
        owner.set_link(SOFTHCA_LINK_DOWN, 1);
        if (loses_peer) {
            cluster[0].set_link(SOFTHCA_LINK_DOWN, 1);
            cluster[0].arm("port_silent ms=0 op=send after=20");
        }
        put.run = [](Completion& self) { static_cast<Put&>(self).ended = true; };
        put.local = const_cast<std::byte*>(bytes.data());
        put.size = bytes.size();
        put.remote_address = reinterpret_cast<uintptr_t>(target.data());
        put.key = region->remote;
        cluster[0].engine->start(cluster[0].peer(1), put);
        ASSERT_TRUE(cluster.run_until([&] { return put.ended; }));
        EXPECT_EQ(put.failed, loses_peer);
        EXPECT_TRUE(loses_peer || std::ranges::equal(target, bytes));
        owner.engine->deregister_memory(region);
    }
}

TEST(Registration, CopyingGivesNoMoreThanTheKeyAllows) {
    const ByteView bytes = sample(1, size_t{1} << 20);
    const ByteView first = bytes.first(100'000);
    Cluster cluster({.rails = 2});
    make_contact(cluster);
    Engine& owner = *cluster[1].engine;
    Region* region = owner.register_memory(first.data(), first.size(), kRemoteRead, device_bit(1));
    cluster[1].set_link(SOFTHCA_LINK_DOWN, 1);
    start_reading(cluster, *region, bytes);
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].failed_transfers, 1U);
    EXPECT_NE(cluster[0].reports("lost").at(0).find("refused a put or get"), std::string::npos);
    owner.deregister_memory(region);
}

// For AddressSanitizer, too.
TEST(Registration, TheOnlyLinkMayBeFromAPortThatIsNotOnTheCard) {
    const ByteView bytes = sample(1, 100'000);
    Cluster cluster({.rails = 2});
    cluster.board.edit_card(1, [](Bytes& published) {
        Card card = decode_card(published);
        card.ports.pop_back();
        published = encode_card(card);
    });
    Engine& owner = *cluster[1].engine;
    Region* region = owner.register_memory(bytes.data(), bytes.size(), kRemoteRead, device_bit(0));
    cluster[1].set_link(SOFTHCA_LINK_DOWN, 0);
    cluster[1].send(0, 8);
    ASSERT_TRUE(cluster.settle());
    start_reading(cluster, *region, bytes);
    EXPECT_TRUE(cluster.settle());
    EXPECT_EQ(cluster[0].failed_transfers, 0U);
    owner.deregister_memory(region);
}

// The kernel shows the advice as "hg", whether or not it has a huge page to give.
bool is_advised_huge(const Pages& pages) {
    std::ifstream maps("/proc/self/smaps");
    bool inside = false;
    for (std::string line; std::getline(maps, line);) {
        char* rest = nullptr;
        const uintptr_t begin = strtoull(line.c_str(), &rest, 16);
        const auto address = reinterpret_cast<uintptr_t>(pages.data());
        if (*rest == '-') inside = begin <= address && address < strtoull(rest + 1, nullptr, 16);
        if (inside && line.starts_with("VmFlags")) return line.find(" hg") != std::string::npos;
    }
    return false;
}

TEST(Pools, LargeSlabsAreWholeHugePages) {
    const Pages huge(kHugePage);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(huge.data()) % kHugePage, 0U);
    EXPECT_EQ(is_advised_huge(huge),
              std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled").good());
    EXPECT_FALSE(is_advised_huge(Pages(kHugePage / 2)));
}

}  // namespace
}  // namespace openib::engine_test
