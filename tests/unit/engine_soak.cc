// Mixed traffic under seeded schedules of faults. The seed also chooses the adapters and settings.
#include <random>
#include <set>

#include "btl_openib/match/engine_endpoint.h"
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

// One node's part in tagged traffic, as the MTL drives it.
class Tagged {
public:
    Tagged(Node& node, unsigned nodes) : node_(node) {
        for (unsigned rank = 0; rank < nodes; ++rank)
            routes_.emplace_back(protocol_, *node.engine, node.peer(rank), std::nullopt);
        node.on_other_message = [this](Peer& from, uint8_t kind, ByteView bytes) {
            EXPECT_TRUE(protocol_.deliver(routes_[from.name.rank], kind, bytes));
        };
    }

    // All carry the same tag, so only their order pairs them with their receives.
    void send(unsigned to, ByteView bytes, bool synchronous) {
        auto& send = sends_.emplace_back();
        send.data = {const_cast<std::byte*>(bytes.data()), bytes.size(), nullptr};
        pending_ += !protocol_.send(routes_[to], envelope_from(node_.rank), send, synchronous);
    }

    void receive(unsigned from, ByteView expected) {
        auto& receive = receives_.emplace_back();
        receive.expected = expected;
        receive.buffer.reset(new std::byte[expected.size()]);
        receive.envelope = envelope_from(from);
        receive.data = {receive.buffer.get(), expected.size(), nullptr};
        ++pending_;
        protocol_.receive(receive);
    }

    bool collect() {
        for (match::Request* request; (request = protocol_.take_finished()); --pending_) {
            EXPECT_EQ(request->outcome, match::Outcome::kDone);
            if (!request->is_receive) continue;
            const auto& [bytes, size, layout] = static_cast<Checked*>(request)->data;
            const ByteView expected = static_cast<Checked*>(request)->expected;
            EXPECT_TRUE(size == expected.size() && std::memcmp(bytes, expected.data(), size) == 0);
        }
        return pending_ == 0;
    }

private:
    struct Checked : match::Receive {
        ByteView expected;
        std::unique_ptr<std::byte[]> buffer;
    };

    static match::Envelope envelope_from(unsigned rank) {
        match::Envelope envelope{};
        envelope.source = static_cast<int32_t>(rank);
        return envelope;
    }

    Node& node_;
    const bool threaded_ = false;
    match::Protocol protocol_{{.extents = {.first = size_t{64} << 10}}, {}, threaded_};
    std::deque<match::EngineEndpoint> routes_;
    std::deque<match::Send> sends_;
    std::deque<Checked> receives_;
    int pending_ = 0;
};

class Schedule {
public:
    explicit Schedule(uint64_t seed) : random_(seed), cluster_(choose_layout()) {
        if (one_in(2)) softhca_set_hostile(seed);
        for (unsigned rank = 0; rank < cluster_.size(); ++rank)
            tagged_.emplace_back(cluster_[rank], cluster_.size());
        arm_faults(seed);
    }

    void run(Counters& sums) {
        for (unsigned round = 0; round < kRounds; ++round) {
            Node& absent = cluster_[below(cluster_.size())];
            absent.in_mpi = !one_in(3);
            for (unsigned count = 0; count < kOperationsPerRound; ++count) {
                start_operation();
                if (one_in(3)) cluster_.step();
            }
            cluster_.run_for(1ms);
            absent.in_mpi = true;
            ASSERT_TRUE(cluster_.run_until([this] {
                return std::ranges::count_if(tagged_, &Tagged::collect) == cluster_.size();
            }));
            ASSERT_TRUE(cluster_.settle());
        }
        cluster_.run_for(kLatestWrite);
        for (const auto& [place, bytes] : last_puts_)
            EXPECT_EQ(std::memcmp(place, bytes.data(), bytes.size()), 0) << "a write landed late";
        for (unsigned rank = 0; rank < cluster_.size(); ++rank) {
            EXPECT_EQ(cluster_[rank].first_word(), fetched_[rank].size());
            EXPECT_EQ(cluster_[rank].failed_transfers, 0U);
            EXPECT_EQ(cluster_[rank].reports("lost"), std::vector<std::string>{});
            EXPECT_EQ(cluster_[rank].reports("backend"), std::vector<std::string>{});
        }
        for (const CounterField& field : kCounterFields)
            sums.*field.member += cluster_.total(field.member);
    }

private:
    static constexpr unsigned kRounds = 6;
    static constexpr unsigned kOperationsPerRound = 80;
    static constexpr size_t kLargest = 150'000;
    static constexpr auto kLatestWrite = 30ms;

    size_t below(size_t limit) { return random_() % limit; }
    bool one_in(size_t chances) { return below(chances) == 0; }
    size_t random_size() {
        return below(std::array<size_t, 4>{64, 600, 20'000, kLargest}[below(4)]);
    }

    Layout choose_layout() {
        Layout layout;
        const bool crowded = one_in(2);
        layout.nodes = crowded ? 4 + below(2) : one_in(4) ? 3 : 2;
        layout.rails = 1 + below(2);
        layout.device = std::array{"", "", kRoce, kIwarp, kRcOnly, kTiny}[below(6)];
        if (on_connectx() && layout.device == kIwarp) layout.device = kRoce;
        Config& config = layout.config;
        config.ring_threshold = 2;
        config.ring_slots = one_in(2) ? 8 : 128;
        config.close_timeout = 2s;
        // A buffer that a failure leaked would soon leave none.
        if (one_in(3)) config.max_pool_buffers = 4;
        if (layout.device == kRoce && one_in(2)) config.carriers.datagram_priority = 0;
        // An adapter's atomic would not outlive its link.
        if (layout.device != kRcOnly) layout.device += std::string("\n") + kNoAtomics;
        layout.device += std::string("\n") + kCostly;
        if (one_in(2)) layout.device += "\nin_order = yes";
        if (crowded) config.max_links = 2 + below(2);
        if (one_in(3)) config.use_datagrams = one_in(2);
        if (one_in(3)) config.idle_link_timeout = 1ms * (1 + below(20));
        if (one_in(2)) config.max_rings = 1;
        config.promotion_threshold = 1 + below(40);
        return layout;
    }

    void arm_faults(uint64_t seed) {
        std::string faults = fmt::format("seed={};", seed);
        for (size_t count = 3 + below(8); count != 0; --count) {
            faults += fmt::format("random after={} ms={};", below(one_in(3) ? 60 : 700),
                                  1 + below(kLatestWrite.count()));
        }
        for (const char* extra :
             {"datagram_loss rate=30%;", "datagram_repeat rate=30%;", "datagram_reorder rate=30%;",
              "fail_post rate=2%;", "fail_register rate=20%;", "fail_create_qp rate=30% count=3;",
              "fail_modify_qp rate=10% count=3;", "random rate=20% count=4 after=200 ms=5;"}) {
            // A ConnectX cannot refuse a post, so on the model each would end a link.
            if (one_in(4) && !(on_connectx() && std::string_view(extra).starts_with("fail_post")))
                faults += extra;
        }
        if (cluster_.layout.rails == 2 && one_in(3)) {
            faults += fmt::format(
                "{} after={} device={};",
                std::array{"device_fatal", "port_down ms=0", "port_silent ms=0"}[below(3)],
                below(100), cluster_[0].adapter(below(2)));
        }
        EXPECT_EQ(softhca_arm_faults(faults.c_str()), 0);
    }

    void start_operation() {
        Node& from = cluster_[below(cluster_.size())];
        Node& to = cluster_[(from.rank + 1 + below(cluster_.size() - 1)) % cluster_.size()];
        switch (below(12)) {
            case 0:
                return rendezvous(from, to);
            case 1:
                return put_and_get(from, to);
            case 2:
                return from.atomic(to.rank, 1, {}, [this, &to](uint64_t old) {
                    EXPECT_TRUE(fetched_[to.rank].insert(old).second) << "two atomics saw " << old;
                });
            case 3:
            case 4:
                return send_tagged(from, to);
            default:
                from.send(to.rank, one_in(4) ? random_size() / 3 : below(kRingPayload + 1));
        }
    }

    // The buffer's key dies with the answer, so a get that is issued again too late fails.
    void rendezvous(Node& from, Node& to) {
        const ByteView bytes = sample(random_(), random_size());
        Region* region = from.engine->register_memory(bytes.data(), bytes.size(), kRemoteRead);
        if (!region) return;
        const auto answer = [=, &from, &to] {
            to.send(from.rank, 16, [=, &from] { from.engine->deregister_memory(region); });
        };
        from.send(to.rank, 64, [=, this, &from, &to] {
            to.get(from.rank, bytes.data(), region->remote, bytes, !one_in(4), answer);
        });
    }

    // Each origin has two places in each window, and uses one for one put at a time.
    void put_and_get(Node& from, Node& to) {
        const size_t offset = 8 + (size_t{from.rank} * 2 + below(2)) * kLargest;
        const std::byte* place = to.window() + offset;
        if (!busy_places_.insert(place).second) return;
        const ByteView bytes = last_puts_[place] = sample(random_(), random_size());
        from.put(to.rank, offset, bytes, !one_in(4), [=, this, &from, &to] {
            from.get(to.rank, offset, bytes, !one_in(4), [=, this] { busy_places_.erase(place); });
        });
    }

    void send_tagged(Node& from, Node& to) {
        const ByteView bytes = sample(random_(), random_size());
        tagged_[from.rank].send(to.rank, bytes, one_in(4));
        if (one_in(2)) cluster_.step();
        tagged_[to.rank].receive(from.rank, bytes);
    }

    std::mt19937_64 random_;
    std::deque<Tagged> tagged_;  // the engines go first, as they may hold its requests
    Cluster cluster_;
    std::map<const std::byte*, ByteView> last_puts_;
    std::set<const std::byte*> busy_places_;
    std::map<unsigned, std::set<uint64_t>> fetched_;  // by target
};

TEST(Soak, NothingIsLostRepeatedOrReordered) {
    Counters sums;
    unsigned count = 0;
    for (const uint64_t seed : seeds("OPENIB_SOAK_SEEDS", 8)) {
        SCOPED_TRACE(fmt::format("OPENIB_SOAK_SEEDS={}", seed));
        Schedule(seed).run(sums);
        ASSERT_FALSE(HasFailure());
        ++count;
    }
    fmt::print(
        "soak: {} schedules, {} failovers, {} fragments replayed, {} pieces reissued, "
        "{} parkings, {} datagrams, {} retransmitted\n",
        count, sums.failovers, sums.replayed_messages, sums.reissued_transfers, sums.parkings,
        sums.datagram_messages, sums.retransmissions);
    EXPECT_TRUE(count == 1 || sums.failovers >= count);
    EXPECT_TRUE(count < 8 || (sums.parkings != 0 && sums.retransmissions != 0));
}

}  // namespace
}  // namespace openib::engine_test
