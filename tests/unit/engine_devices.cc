// What some adapters lack, limit or offer beyond plain verbs.
#include "tests/unit/engine_rig.h"
#include "tests/unit/fabric_support.h"

namespace openib::engine_test {
namespace {

using fabric_test::mentions;

void exchange_among_all(Cluster& cluster, size_t size) {
    for (unsigned from = 0; from < cluster.size(); ++from) {
        for (unsigned step = 1; step < cluster.size(); ++step)
            cluster[from].send((from + step) % cluster.size(), size);
    }
    ASSERT_TRUE(cluster.settle());
}

Layout on_datagrams_alone(Layout layout) {
    layout.config.use_datagrams = true;
    layout.config.promotion_threshold = INT32_MAX;
    // No link could stand in for them.
    layout.config.carriers.name_service_priority = layout.config.carriers.rdmacm_priority = 0;
    return layout;
}

TEST(Arming, WithoutSolicitedEventsARankThatIsComputingStillAnswers) {
    Cluster cluster({.device = "solicited_arming = no"});
    cluster[1].in_mpi = false;
    cluster[0].put(1, 0, sample(1, 5000));
    cluster[0].send(1, 1'000'000);  // more than its first credits
    ASSERT_TRUE(cluster.run_until([&] { return cluster[0].counters().send_bytes == 1'000'000; }));
    cluster[1].in_mpi = true;
    EXPECT_TRUE(cluster.settle());
}

TEST(RefusedPosts, TheyDoNotHideWhyALinkFailed) {
    Cluster cluster({.device = "srq = no\nposts_after_error = no"});
    for (unsigned round = 0; round < 5; ++round) {
        exchange_among_all(cluster, 8);
        cluster[0].arm("delayed_write ms=1");  // it fails at once, so the read behind it is refused
        cluster[0].put(1, 0, sample(round, 5000));
        ASSERT_TRUE(cluster.settle());
    }
    const std::vector<health::Event> outages = cluster[0].events(health::Kind::kOutage);
    EXPECT_FALSE(outages.empty());
    for (const health::Event& outage : outages)
        EXPECT_TRUE(mentions(outage.cause, "retry counter exceeded"));
}

// Sends are slow to leave, and softhca fails one whose handle has gone, which would reset the port.
TEST(AddressHandles, RanksThatShareTooFewReachEveryHost) {
    for (const char* limits : {"max_ah = 4\nadapter_ahs = 4", "max_ah = 2\nadapter_ahs = 2"}) {
        SCOPED_TRACE(limits);
        Cluster cluster(on_datagrams_alone(
            {.nodes = 8, .device = limits, .port = "latency_us = 300", .nodes_per_host = 2}));
        cluster.patience = 15s;
        const int64_t commands = device_counter("commands");
        for (const size_t size : {8, 20'000, 8})
            ASSERT_NO_FATAL_FAILURE(exchange_among_all(cluster, size));
        EXPECT_EQ(device_counter("commands"), commands);
        for (unsigned rank = 0; rank < cluster.size(); ++rank)
            EXPECT_EQ(cluster[rank].reports(), std::vector<std::string>{});
    }
}

// As when another job on the host has taken most of them.
TEST(AddressHandles, FewerThanAdvertisedAreUsedInTurn) {
    Cluster cluster(on_datagrams_alone({.nodes = 5, .device = "adapter_ahs = 2"}));
    cluster.patience = 15s;
    for (const size_t size : {8, 20'000})
        ASSERT_NO_FATAL_FAILURE(exchange_among_all(cluster, size));
    EXPECT_EQ(cluster[0].reports(), std::vector<std::string>{});
}

TEST(AddressHandles, WithNoneAtAllTheLimitIsNamed) {
    Layout layout = on_datagrams_alone({.device = "adapter_ahs = 0"});
    layout.config.close_timeout = 50ms;
    Cluster cluster(layout);
    cluster.patience = 15s;
    cluster[0].send(1, 8);
    ASSERT_TRUE(cluster.run_until([&] { return !cluster[0].reports("address").empty(); }));
    EXPECT_TRUE(mentions(cluster[0].reports("address").at(0), "max_ah"));
}

TEST(InlineDatagrams, TheyGoInlineAsFarAsTheDeviceDoesThat) {
    struct Grant {
        const char* device;
        size_t size;  // with the headers
    };
    for (const Grant grant : {Grant{"", 188}, Grant{"max_inline = 96", 96},
                              Grant{"max_inline = 0", 0}, Grant{"inline = ignored", 0}}) {
        SCOPED_TRACE(grant.device);
        Cluster cluster(on_datagrams_alone({.device = grant.device}));
        exchange_among_all(cluster, 8);
        const int64_t commands = device_counter("commands");
        const auto inlined = [] { return softhca_counter("inline_requests", "n0r0", 0); };
        const int64_t at_first = inlined();
        for (size_t size = 0; size < 140; ++size) {
            const int64_t before = inlined();
            cluster[0].send(1, size);
            ASSERT_TRUE(cluster.settle());
            if (DatagramStream::kHeaders + size <= grant.size) {
                EXPECT_GT(inlined(), before) << size;
            }
        }
        EXPECT_EQ(inlined() != at_first, grant.size != 0);
        EXPECT_EQ(device_counter("commands"), commands);  // no send has failed
    }
}

}  // namespace
}  // namespace openib::engine_test
