// Setting connections up, over each carrier.
#include <random>

#include "tests/unit/engine_rig.h"
#include "tests/unit/fabric_support.h"

namespace openib::engine_test {
namespace {

using fabric_test::mentions;
using fabric_test::refusal;

Layout carried_by(CarrierKind carrier, const char* device) {
    Layout layout{.device = device};
    CarrierConfig& carriers = layout.config.carriers;
    if (carrier != CarrierKind::kDatagram) carriers.datagram_priority = 0;
    if (carrier != CarrierKind::kRdmacm) carriers.rdmacm_priority = 0;
    if (carrier != CarrierKind::kNameService) carriers.name_service_priority = 0;
    return layout;
}

class Carriers : public testing::TestWithParam<std::pair<CarrierKind, const char*>> {
protected:
    static Layout layout() { return carried_by(GetParam().first, GetParam().second); }
};
INSTANTIATE_TEST_SUITE_P(Engine, Carriers,
                         testing::Values(std::pair(CarrierKind::kDatagram, ""),
                                         std::pair(CarrierKind::kRdmacm, kRoce),
                                         std::pair(CarrierKind::kRdmacm, kIwarp),
                                         std::pair(CarrierKind::kNameService, "")));

// Who calls whom and when is random, so requests cross, and reach peers that have looked nobody up.
TEST_P(Carriers, AnyOrderOfEventsLeavesOneConnectionPerPairAndRail) {
    for (const uint64_t seed : seeds("OPENIB_HANDSHAKE_SEEDS", 10)) {
        SCOPED_TRACE(fmt::format("OPENIB_HANDSHAKE_SEEDS={}", seed));
        std::mt19937_64 random(seed);
        Layout shape = layout();
        shape.nodes = 3;
        shape.rails = 1 + seed % 2;
        if (GetParam().first == CarrierKind::kRdmacm) {
            if (GetParam().second == kRoce) shape.port = "gid.0 = ipv4 v2";
            shape.device += fmt::format("\ncm_lookup_failures = {}%\ncm_accept_delay_ms = {}",
                                        shape.rails == 1 ? 10 : 0, random() % 2 * 20);
        }
        Cluster cluster(shape);
        softhca_set_hostile(seed);
        const std::string faults = fmt::format(
            "seed={}; datagram_loss rate=30%; datagram_repeat rate=30%; datagram_reorder rate=30%",
            seed);
        ASSERT_EQ(softhca_arm_faults(faults.c_str()), 0);

        for (const auto& [one, other] : {std::pair(0, 1), std::pair(1, 2), std::pair(2, 0)}) {
            const auto call = [&](unsigned from, unsigned to) {
                cluster[from].send(to, 8);
                cluster[from].put(to, from << 16, sample(seed, 1 << 16));
                cluster.run_for(random() % 2 * (random() % 2000) * 1us);
            };
            call(one, other);
            if (random() % 3 != 0) call(other, one);
        }
        ASSERT_TRUE(cluster.settle());
        const uint64_t wanted = uint64_t{6} * shape.rails;
        // An extra rail is sought only while there are large transfers.
        ASSERT_TRUE(cluster.run_until([&] {
            for (const unsigned rank : {0, 1, 2})
                cluster[rank].put((rank + 1) % 3, rank << 16, sample(seed, 1 << 16));
            return cluster.settle() && cluster.total(&Counters::connections) == wanted;
        }));
        for (const unsigned rank : {0, 1, 2}) EXPECT_TRUE(cluster[rank].reports().empty());
    }
}

TEST_P(Carriers, ACardOfAnEarlierJobOpensNothing) {
    Cluster cluster(layout());
    cluster.board.edit_card(1, [](Bytes& bytes) {
        Card card = decode_card(bytes);
        ++card.secret;
        bytes = encode_card(card);
    });
    cluster[0].send(1, 8, [] { ADD_FAILURE() << "a stranger was heard"; });
    ASSERT_TRUE(cluster.run_until([&] { return !cluster[0].lost_peers.empty(); }));
    EXPECT_EQ(cluster[1].counters().connections, 0U);
    EXPECT_TRUE(cluster[1].reports().empty());
}

TEST(Carriers, AHandshakeThatIsNotForUsIsDroppedAndTheNextIsHeard) {
    const std::vector<void (*)(Handshake&)> flaws = {
        [](Handshake& message) { ++message.secret; },
        [](Handshake& message) { ++message.version; },
        [](Handshake& message) { ++message.to.job; },
        [](Handshake& message) { message.to_port = 9; },
    };
    for (const auto flaw : flaws) {
        std::atomic<unsigned> requests = 0;
        std::atomic<unsigned> requests_before_reply = 0;
        Cluster cluster(carried_by(CarrierKind::kNameService, ""));
        cluster.board.tamper = [&](Bytes& bytes) {
            Handshake message = *read_plain<Handshake>(bytes);
            if (message.step == Handshake::Step::kReply) {
                if (requests_before_reply == 0) requests_before_reply = requests.load();
            } else if (++requests == 1) {
                flaw(message);
            }
            std::memcpy(bytes.data(), &message, sizeof message);
        };
        cluster[0].send(1, 8);
        ASSERT_TRUE(cluster.settle());
        EXPECT_GE(requests_before_reply, 2U);
    }
}

TEST(Carriers, AnotherWireVersionIsNamed) {
    Cluster cluster;
    cluster.board.edit_card(1, [](Bytes& bytes) { bytes.at(4) = std::byte{kWireVersion + 1}; });
    EXPECT_TRUE(mentions(refusal([&] { cluster[0].peer(1); }), "speaks wire version"));
}

TEST(Carriers, TheNameServiceStandsInWhenDatagramsAreLost) {
    Cluster cluster;
    ASSERT_EQ(softhca_arm_faults("datagram_loss count=always"), 0);
    cluster[0].send(1, 8);
    EXPECT_TRUE(cluster.settle());
}

}  // namespace
}  // namespace openib::engine_test
