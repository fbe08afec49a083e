// Closing, where it takes real threads or softhca's connection manager. The simulator has the rest.
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

// For the sanitizers, and the rig's check that all is given back.
TEST(Closing, WorkThatIsStillPendingIsGivenBack) {
    for (const char* device : {"", kIwarp}) {
        Layout layout{.nodes = 4, .device = device + std::string("\ncommand_us = 2000")};
        layout.config.close_timeout = 20ms;
        Cluster cluster(layout);
        cluster[0].send(1, 8);
        ASSERT_TRUE(cluster.settle());
        cluster[1].set_link(SOFTHCA_LINK_SILENT);
        for (const unsigned peer : {1, 2, 3}) {
            cluster[0].send(peer, 100'000);
            cluster[0].put(peer, 0, sample(1, 100'000), false);
            cluster[peer].get(0, 0, sample(1, 100'000), false);
        }
        for (const unsigned rank : {0, 1, 2, 3}) cluster[rank].close();
        for (const char* held : {"live_qps", "live_cqs", "live_mrs"})
            EXPECT_EQ(device_counter(held), 0) << held;
    }
}

TEST(Closing, ItNeedsNoDisconnectEvent) {
    for (const char* timing : {"early", "late", "never"}) {
        Layout shape{.device = kRoce};
        shape.config.carriers.datagram_priority = shape.config.carriers.name_service_priority = 0;
        shape.device += fmt::format("\ncm_disconnect_event = {}", timing);
        Cluster cluster(shape);
        cluster[0].send(1, 8);
        ASSERT_TRUE(cluster.settle());
        const Time start = Clock::now();
        cluster[1].close();
        cluster[0].close();
        EXPECT_LT(Clock::now() - start, shape.config.close_timeout);
        EXPECT_TRUE(cluster[0].reports().empty() && cluster[1].reports().empty());
    }
}

}  // namespace
}  // namespace openib::engine_test
