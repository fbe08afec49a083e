#include <fmt/format.h>
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "btl_openib/base/error.h"
#include "opal/mca/common/openib/parameter_table.h"
#include "opal/mca/common/openib/summary.h"

namespace openib {
namespace {

using namespace std::chrono_literals;
using Values = std::map<std::string, std::string>;

// As the manual has it.
std::string name_of(const Parameter& parameter) {
    return parameter.framework == "btl" ? parameter.name : parameter.full_name();
}

// As under Open MPI, a parameter that is not given has its default text.
Reading reading_of(Values values) {
    Values by_full_name;
    for (const Parameter& parameter : parameter_table()) {
        by_full_name[parameter.full_name()] =
            values.emplace(name_of(parameter), parameter.initial).first->second;
    }
    EXPECT_EQ(values.size(), parameter_table().size()) << "unknown or repeated name";
    return read_parameters([&](const std::string& name) { return by_full_name.at(name); });
}

Config config_of(const Values& values) { return reading_of(values).settings.engine; }

std::string refusal_of(const Values& values) {
    try {
        reading_of(values);
    } catch (const Error& error) {
        return error.what();
    }
    return "accepted";
}

bool has(const std::string& text, const std::string& part) {
    return text.find(part) != std::string::npos;
}

TEST(Parameters, DefaultTextsGiveTheDefaults) {
    const Config config = config_of({});
    const Config expected;
    EXPECT_EQ(config.link_timeout, expected.link_timeout);
    EXPECT_EQ(config.carriers.datagram_resend, expected.carriers.datagram_resend);
    EXPECT_EQ(config.queue_pair.reads_in_flight, expected.queue_pair.reads_in_flight);
    EXPECT_EQ(config.queue_pair.max_inline, expected.queue_pair.max_inline);
    EXPECT_EQ(config.use_rings, expected.use_rings);
    EXPECT_EQ(config.fabric.max_ports, expected.fabric.max_ports);
    EXPECT_EQ(config.fabric.fork_support, expected.fabric.fork_support);
    EXPECT_EQ(config.max_pool_buffers, expected.max_pool_buffers);
    EXPECT_TRUE(reading_of({}).notices.empty());
}

TEST(Parameters, ValuesReadAsPeopleTypeThem) {
    for (const char* text :
         {"2048", "4", "2k", "2K", " 2 KiB\r", "2048B", "\"2kB\"", "0x800 # IB"}) {
        EXPECT_EQ(config_of({{"mtu", text}}).fabric.mtu_bytes, 2048U) << text;
    }
    for (const char* text : {"0", "False", " no ", "OFF", "f", "disabled"}) {
        EXPECT_FALSE(config_of({{"failover", text}}).failover) << text;
    }
    for (const char* text : {"0.25", ".25", "0.25 s", "250ms", "2.5e-1"}) {
        EXPECT_EQ(config_of({{"link_timeout", text}}).link_timeout, 250ms) << text;
    }
    EXPECT_EQ(config_of({{"max_cached_bytes", "6G"}}).max_cached_bytes, size_t{6} << 30);
    EXPECT_EQ(config_of({{"pkey", "0x800B"}}).fabric.pkey, 0xb);
    EXPECT_EQ(config_of({{"device_type", "iWARP"}}).fabric.device_type, DeviceType::kIwarp);
    EXPECT_EQ(config_of({{"use_eager_rdma", "0"}}).use_rings, false);
    EXPECT_EQ(config_of({{"max_inline_data", "0"}}).queue_pair.max_inline, 0U);
}

TEST(Parameters, RefusalsNameTheParameterAndTheValue) {
    for (const auto& [name, text] :
         std::vector<Values::value_type>{{"mtu", "1500"},
                                         {"cq_size", "4x"},
                                         {"pkey", "0x10000"},
                                         {"max_rails", "0"},
                                         {"failover", "maybe"},
                                         {"link_timeout", "nan"},
                                         {"link_timeout", "-1"},
                                         {"link_timeout", "0,5"},
                                         {"max_cached_bytes", "99999999999G"},
                                         {"cpc_include", "udcm,oob"},
                                         {"receive_queues", "S,big,8"}}) {
        const std::string refusal = refusal_of({{name, text}});
        EXPECT_PRED2(has, refusal, fmt::format("btl_openib_{} is \"{}\": ", name, text));
    }
}

TEST(Parameters, AdjustedValuesDrawANotice) {
    const Reading reading = reading_of({{"ib_timeout", "40"}, {"want_cuda_gdr", "1"}});
    EXPECT_EQ(reading.settings.engine.queue_pair.ack_timeout, 31);
    EXPECT_EQ(reading.notices.size(), 2U);
}

TEST(Parameters, CarrierListsBarCarriers) {
    const auto priorities = [](const Values& values) {
        const CarrierConfig carriers = config_of(values).carriers;
        return fmt::format("{} {} {}", carriers.datagram_priority, carriers.rdmacm_priority,
                           carriers.name_service_priority);
    };
    EXPECT_EQ(priorities({{"cpc_include", " RDMACM , pmix,"}}), "0 30 1");
    EXPECT_EQ(priorities({{"cpc_exclude", "rdmacm"}}), "63 0 1");
    EXPECT_EQ(priorities({{"cpc_include", "udcm"}, {"cpc_exclude", "udcm"}}), "63 0 0");
    EXPECT_EQ(priorities({{"ib_path_record_service_level", "1"}}), "63 101 1");
    EXPECT_PRED2(has, refusal_of({{"cpc_exclude", "udcm rdmacm pmix"}}), "no way to connect");
}

TEST(Parameters, AnyTextIsAcceptedOrRefusedByName) {
    std::mt19937 random(1);
    const std::string alphabet = "0123456789-+.,:xXkKmMgGiBbsSP e\t\r\"#\xff";
    for (int round = 0; round < 5000; ++round) {
        const std::string name = name_of(parameter_table()[random() % parameter_table().size()]);
        std::string text(random() % 8, ' ');
        for (char& letter : text) letter = alphabet[random() % alphabet.size()];
        const std::string outcome = refusal_of({{name, text}});
        EXPECT_TRUE(outcome == "accepted" || has(outcome, name)) << outcome;
    }
}

std::string summary_of(const Counters& counters, const Values& values = {}) {
    Card card;
    card.host = "node7";
    card.ports.resize(2);
    card.ports[0].name = "mlx5_0:1";
    card.ports[1].name = "mlx5_1:1";
    return format_summary(RankSummary{{1, 3}, card, counters, {}}, reading_of(values).settings);
}

TEST(Summary, ListsThePeersInEachState) {
    RankSummary rank{
        {1, 3}, {}, {}, {{{2, 4}, PeerState::kLinked}, {{1, 9}, PeerState::kWithRing}}};
    for (const uint32_t peer : {7, 1, 0, 2, 5})
        rank.peers.push_back({{1, peer}, PeerState::kOnDatagrams});
    EXPECT_PRED2(has, format_summary(rank, {}),
                 "peers: 1 with a ring (9), 1 linked, 5 on datagrams (0-2,5,7), 0 only known");
}

TEST(Summary, NamesThePeersWithTheMostRetransmissions) {
    RankSummary rank{{1, 0}, {}, {}, {}};
    for (uint32_t peer = 1; peer <= 1000; ++peer)
        rank.peers.push_back({{1, peer}, PeerState::kOnDatagrams, 0, peer > 990 ? peer : 0});
    const std::string text = format_summary(rank, {});
    EXPECT_PRED2(has, text, "retransmissions by peer: rank 1000 (1000), rank 999 (999), ");
    EXPECT_PRED2(has, text, "rank 993 (993), 2 more\n");
    EXPECT_FALSE(has(text, "parkings by peer"));
    EXPECT_PRED2(has, format_summary(rank, reading_of({{"summary", "json"}}).settings),
                 R"("peer_list":[{"job":1,"rank":1000,"state":"datagrams","parkings":0,)");
}

TEST(Summary, GivesRailsAndRatesAndNoHintWhenAllIsWell) {
    const std::string text =
        summary_of({.cache_hits = 900, .cache_misses = 100, .rail0_bytes = 3 << 19});
    EXPECT_PRED2(has, text, "openib: node7: rank 3: ports: mlx5_0:1 1.5 MiB, mlx5_1:1 0 B\n");
    EXPECT_PRED2(has, text, "90% hits of 1000");
    EXPECT_FALSE(has(text, "hint"));
}

TEST(Summary, HintsNameWhatWouldHelp) {
    const Counters evicting{.cache_misses = 500, .cache_evictions = 490};
    EXPECT_PRED2(has, summary_of(evicting), "ulimit -l");
    EXPECT_PRED2(has, summary_of(evicting, {{"max_cached_bytes", "1M"}}), "max_cached_bytes");
    EXPECT_PRED2(has, summary_of(evicting, {{"cache_registrations", "0"}}), "cache_registrations");
    const Counters small{.send_messages = 5000, .send_bytes = 40000, .connections = 64};
    EXPECT_PRED2(has, summary_of(small), "max_eager_rdma");
    EXPECT_PRED2(has, summary_of(small, {{"use_eager_rdma", "0"}}), "use_eager_rdma");
    EXPECT_PRED2(has, summary_of({.credit_stalls = 200}), "receive_queues");
    EXPECT_PRED2(has, summary_of({.failovers = 1}), "if_exclude");
}

}  // namespace
}  // namespace openib
