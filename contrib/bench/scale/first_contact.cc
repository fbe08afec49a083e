// How long a job takes to reach its peers, beside the work that its adapter must do.
#include "contrib/bench/scale/figures.h"

namespace openib::scale {
namespace {

// Create, and the moves to INIT, RTR and RTS.
constexpr unsigned kCommandsPerQueuePair = 4;

void send_to_all(Cluster& cluster, size_t size) {
    for (unsigned step = 1; step < cluster.size(); ++step) {
        for (unsigned from = 0; from < cluster.size(); ++from)
            cluster[from].send((from + step) % cluster.size(), size);
        cluster.step();
    }
}

void measure_contact(std::string_view what, unsigned nodes, unsigned pairs,
                     const std::function<void(Cluster&)>& start) {
    Layout layout = mlx5_cluster(nodes, nodes);
    layout.config.use_datagrams = false;
    Cluster cluster(layout);
    cluster.patience = 10min;
    const Time began = Clock::now();
    start(cluster);
    ASSERT_TRUE(cluster.settle());
    const double took = seconds_of(Clock::now() - began);
    const double least = 2.0 * pairs * kCommandsPerQueuePair * 250e-6;
    print_figure(fmt::format("First contact by links, {}, {} engines on one adapter", what, nodes),
                 fmt::format("{:.2f} s, {:.2f} times the adapter's least work", took, took / least),
                 "1.5 times", took <= 1.5 * least);
}

TEST(Contact, AllWithAll) {
    measure_contact("all with all", 128, 128 * 127 / 2, [](Cluster& all) { send_to_all(all, 8); });
}

TEST(Contact, AllWithOne) {
    measure_contact("all with one", 128, 127, [](Cluster& all) {
        for (unsigned from = 1; from < all.size(); ++from) all[from].send(0, 8);
    });
}

TEST(Contact, BesideAPingPong) {
    constexpr unsigned kNew = 100;
    constexpr auto kCommand = 20ms;
    Layout layout = mlx5_cluster(kNew + 2, 1, 0);
    layout.config.use_datagrams = false;
    layout.adapter = [&](unsigned host, unsigned) {
        return fmt::format("command_us = {}", host == 0 ? kCommand / 1us : 0);
    };
    Cluster cluster(layout);
    const auto round_trip = [&] {
        const Time began = Clock::now();
        bool back = false;
        cluster[0].send(1, 8, [&] { cluster[1].send(0, 8, [&] { back = true; }); });
        while (!back && Clock::now() - began < cluster.patience) {
            cluster[1].progress();
            cluster[0].progress();
        }
        EXPECT_TRUE(back);
        return Clock::now() - began;
    };
    for (unsigned warm = 0; warm < 1000; ++warm) round_trip();
    for (unsigned peer = 2; peer < cluster.size(); ++peer) cluster[0].send(peer, 8);
    Duration longest{};
    uint64_t trips = 0;
    for (; cluster[0].counters().connections <= kNew && !HasFailure(); ++trips)
        longest = std::max(longest, round_trip());
    ASSERT_TRUE(cluster.settle());
    print_figure(
        "Ping-pong while its engine opens 100 links at 20 ms a command",
        fmt::format("longest of {} round trips: {:.1f} ms", trips, 1e3 * seconds_of(longest)),
        "under one command", longest < kCommand);
}

struct AllToAll {
    double seconds;
    double share_done;
    double queue_pairs_per_engine;
};

// Gives up after `limit`.
AllToAll first_all_to_all(unsigned nodes, bool datagrams, Duration limit) {
    Layout layout = mlx5_cluster(nodes, 128);
    if (!datagrams) layout.config.use_datagrams = false;
    layout.config.close_timeout = 100ms;
    const int64_t before = device_counter("created_qps");
    Cluster cluster(layout);
    const uint64_t messages = uint64_t{nodes} * (nodes - 1);
    uint64_t arrived = 0;
    const Time began = Clock::now();
    for (unsigned step = 1; step < nodes && Clock::now() - began < limit; ++step) {
        for (unsigned from = 0; from < nodes; ++from)
            cluster[from].send((from + step) % nodes, 256, [&arrived] { ++arrived; });
        cluster.step();
    }
    cluster.patience = 2 * limit;
    EXPECT_TRUE(
        cluster.run_until([&] { return arrived == messages || Clock::now() - began > limit; }));
    return {seconds_of(Clock::now() - began),
            static_cast<double>(arrived) / static_cast<double>(messages),
            static_cast<double>(device_counter("created_qps") - before) / nodes};
}

TEST(Datagrams, FirstAllToAll) {
    constexpr unsigned kNodes = 1024;
    const AllToAll with = first_all_to_all(kNodes, true, 10min);
    ASSERT_EQ(with.share_done, 1);
    const char* what = "First all-to-all of 256 B, 1,024 engines on 8 adapters";
    print_figure(what,
                 fmt::format("{:.1f} s, {:.1f} queue pairs made for each engine", with.seconds,
                             with.queue_pairs_per_engine),
                 "under 16", with.queue_pairs_per_engine < 16);
    const AllToAll without = first_all_to_all(
        kNodes, false, std::chrono::duration_cast<Duration>(5 * with.seconds * 1s));
    print_figure("The same without datagrams",
                 fmt::format("{:.0f}% done after {:.1f} times as long", 100 * without.share_done,
                             without.seconds / with.seconds),
                 "5 times as long", without.seconds >= 5 * with.seconds);
}

TEST(Rings, FollowTheBusyNeighbours) {
    constexpr unsigned kNeighbours = 16;
    Cluster cluster(mlx5_cluster(2 * kNeighbours + 1, 1));
    const auto share_through_rings = [&](unsigned first, Duration time) {
        const uint64_t before = cluster.total(&Counters::ring_messages);
        uint64_t sent = 0;
        for (const Time end = Clock::now() + time; Clock::now() < end; sent += kNeighbours) {
            for (unsigned from = first; from < first + kNeighbours; ++from)
                cluster[from].send(0, 8);
            EXPECT_TRUE(cluster.settle());
        }
        return static_cast<double>(cluster.total(&Counters::ring_messages) - before) /
               static_cast<double>(sent);
    };
    share_through_rings(1, 1s);
    share_through_rings(1 + kNeighbours, 1s);
    const double share = share_through_rings(1 + kNeighbours, 1s);
    print_figure("A second after all 16 busy neighbours have changed",
                 fmt::format("{:.0f}% of their messages use a ring", 100 * share), "90%",
                 share >= 0.9);
}

}  // namespace
}  // namespace openib::scale
