// The options that two adapters agree on as they connect (ECE). softhca carries nothing between
// two queue pairs whose options differ.
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

struct Ends {
    std::array<const char*, 2> keys;
    int64_t common;
};

void expect_agreement(const Ends& ends, uint8_t CarrierConfig::*carrier, bool crossing) {
    SCOPED_TRACE(fmt::format("'{}' and '{}'", ends.keys[0], ends.keys[1]));
    Layout layout;
    layout.adapter = [&](unsigned host, unsigned) {
        return fmt::format("{}\n{}", kRoce, ends.keys.at(host));
    };
    CarrierConfig& carriers = layout.config.carriers;
    carriers.datagram_priority = carriers.rdmacm_priority = carriers.name_service_priority = 0;
    carriers.*carrier = 1;
    const auto connected = [](const char* device) {
        return softhca_counter("ece_options", device, 0);
    };
    Cluster cluster(layout);
    cluster.patience = 10s;
    cluster[0].send(1, 8);
    if (crossing) cluster[1].send(0, 8);
    cluster[0].put(1, 0, sample(1, 5000));
    ASSERT_TRUE(cluster.settle());
    EXPECT_EQ(cluster.total(&Counters::failovers), 0U);
    EXPECT_EQ(connected("n0r0"), ends.common);
    EXPECT_EQ(connected("n1r0"), ends.common);
}

TEST(Ece, BothEndsSettleOnWhatTheyHaveInCommon) {
    std::vector<Ends> cases = {{{"ece = 0x30000007", "ece = 0x3000000e"}, 0x30000006},
                               {{"ece = 0x30000007", ""}, 0},
                               {{"", "ece = 0x30000007"}, 0}};
    std::vector carriers = {&CarrierConfig::datagram_priority,
                            &CarrierConfig::name_service_priority};
    if (!on_connectx()) {
        cases.push_back({{"ece = 7\nvendor = 5", "ece = 7\nvendor = 6"}, 0});
        carriers.push_back(&CarrierConfig::rdmacm_priority);
    }
    for (size_t carrier = 0; carrier < carriers.size(); ++carrier) {
        for (const bool crossing : {false, true}) {
            SCOPED_TRACE(fmt::format("carrier {}, crossing {}", carrier, crossing));
            for (const Ends& ends : cases) expect_agreement(ends, carriers[carrier], crossing);
        }
    }
}

}  // namespace
}  // namespace openib::engine_test
