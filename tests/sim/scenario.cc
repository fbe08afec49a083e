#include "tests/sim/scenario.h"

#include <cmath>
#include <set>

#include "tests/unit/engine_rig.h"

namespace openib::sim {
namespace {

using namespace engine_test;

constexpr unsigned kRanks = 8;
constexpr size_t kLargest = 50'000;
constexpr Duration kLongestOutage = 12s;
constexpr Duration kLongestStop = 200s;
constexpr Duration kLatestWrite = 200ms;
// After the last fault. A job that needs longer hangs.
constexpr Duration kPatience = 300s;

template <class Choice>
Choice one_of(std::initializer_list<Choice> choices) {
    return choices.begin()[below(choices.size())];
}

// Each order of magnitude is as likely as any other.
Duration between(Duration least, Duration most) {
    const Duration limit = least * (int64_t{1} << below(std::bit_width<uint64_t>(most / least)));
    return std::min(limit + up_to(limit), most);
}

size_t random_size() { return below(one_of<size_t>({64, 600, 6000, kLargest})); }

Scheduling choose_scheduling(uint64_t seed) {
    restart(seed);
    return {.wake_up = between(2us, 100us),
            .stall_rate = one_of({0.0, 0.001, 0.02}),
            .longest_stall = between(100us, 50ms),
            .preemption_rate = one_of({0.0, 0.01, 0.1})};
}

Config choose_config() {
    Config config = usual_config();
    config.stripe_threshold = size_t{16} << 10;
    config.ring_threshold = one_of({2, 16});
    config.ring_slots = one_of({8, 128});
    config.max_rings = one_of({1, 2, 16});
    config.max_links = one_of({0, 2, 3, 4, 6});
    config.promotion_threshold = 1 + below(40);
    if (one_in(3)) config.use_datagrams = one_in(2);
    if (one_in(3)) config.idle_link_timeout = 1ms * (1 + between(1ms, 2s) / 1ms);
    if (one_in(4)) config.max_pool_buffers = 4;  // a buffer that a failure leaked would be missed
    if (one_in(4)) config.fabric.mtu_bytes = 256U << below(4);
    if (one_in(3)) config.queue_pair.ack_timeout = 10 + below(8);
    config.wait_for_stopped = true;
    return config;
}

Layout choose_layout() {
    Layout layout{.nodes = kRanks,
                  .rails = one_of({1U, 2U, 2U}),
                  .config = choose_config(),
                  .nodes_per_host = one_of({1U, 2U, 4U}),
                  .window_size = sizeof(uint64_t) + kRanks * kLargest};
    const std::string_view kind = one_of({"", "", "", kRoce, kRoce, kIwarp, kRcOnly, kTiny});
    CarrierConfig& carriers = layout.config.carriers;
    if (kind == kRoce && one_in(3)) carriers.datagram_priority = 0;
    if (kind != kRcOnly && one_in(4)) {  // as under srun
        carriers.has_name_service = false;
        carriers.name_service_priority = 0;
    }
    // An adapter's atomic would not outlive its link.
    layout.device = fmt::format("{}\n{}\n", kind, kind == kRcOnly ? "" : kNoAtomics);
    layout.device += fmt::format("command_us = {}\n", one_of({10, 250, 250, 3000}));
    layout.device += fmt::format("register_us = {}\n", one_of({0, 50}));
    layout.device += fmt::format("in_order = {}\n", one_of({"yes", "no"}));
    layout.port = fmt::format("latency_us = {}\n", one_of({1, 5, 100}));
    layout.port += fmt::format("bytes_per_second = {}\n", one_of({"100M", "12G"}));
    if (kind == kRoce && one_in(2)) layout.port += "gid.0 = ipv4 v2\narp_timeout_ms = 1000\n";
    const bool has_planes = one_in(2);
    layout.adapter = [device = layout.device, port = layout.port, has_planes](unsigned,
                                                                              unsigned rail) {
        return fmt::format("{}[port 1]\n{}wire = plane{}", device, port, has_planes ? rail : 0);
    };
    return layout;
}

// The background messages to one rank. Each holds bytes that its number determines.
class BackgroundInbox {
public:
    void listen(Engine& engine) {
        const auto deliver = [](void* self, Peer& from, uint8_t, ByteView bytes) {
            static_cast<BackgroundInbox*>(self)->check(from.name.rank, bytes);
        };
        engine.add_layer({kFirstBackgroundTag, kFirstBackgroundTag, this, deliver});
    }

    void expect(unsigned from, ByteView bytes) { expected_[from].push_back(bytes); }
    bool is_complete() const { return std::ranges::all_of(expected_, &std::list<ByteView>::empty); }

private:
    void check(unsigned from, ByteView bytes) {
        std::list<ByteView>& queue = expected_.at(from);
        ASSERT_FALSE(queue.empty()) << "a background message too many came from rank " << from;
        ASSERT_TRUE(same_bytes(bytes, queue.front()))
            << "a wrong background message came from rank " << from;
        queue.pop_front();
        if (one_in(8)) sleep_for(between(1us, 5ms));
    }

    std::array<std::list<ByteView>, kRanks> expected_;
};

class Scenario {
public:
    Scenario() : cluster_(in_own_processes(choose_layout())) {
        enter(nullptr);
        for (unsigned rank = 0; rank < kRanks; ++rank) {
            processes_[rank].most_connected_queue_pairs = 0;  // the probes of the device are over
            caps_[rank] = cluster_[rank].counters().link_cap;
            inboxes_[rank].listen(*cluster_[rank].engine);
        }
    }

    Outcome run() {
        const Time start = now();
        arm_faults();
        plan_outages();
        std::vector<Thread*> programs;
        for (unsigned rank = 0; rank < kRanks; ++rank)
            programs.push_back(&start_thread([this, rank] { run_program(cluster_[rank]); }));
        await_end_of_traffic();
        check_results();
        check_no_loss();
        phase_ = Phase::kClosing;
        for (Process& process : processes_) process.note_activity();
        for (Thread* program : programs) join(*program);
        check_cap();
        // Without the launcher's fence, a rank can end while its last acknowledgement is being
        // lost, and the sender cannot know that its message has arrived.
        if (cluster_.layout.config.carriers.has_name_service) check_no_loss();

        outcome_.time = now() - start;
        for (const CounterField& field : kCounterFields)
            outcome_.counters.*field.member = cluster_.total(field.member);
        return outcome_;
    }

private:
    enum class Phase : uint8_t { kTraffic, kClosing };

    Layout in_own_processes(Layout layout) {
        for (unsigned rank = 0; rank < kRanks; ++rank)
            processes_.emplace_back(fmt::format("host{}", rank / layout.nodes_per_host));
        // Shared receive queues are only made at the start.
        if (one_in(8)) softhca_arm_faults("fail_create_srq rate=30%");
        layout.before_open = [this](unsigned rank) { enter(&processes_[rank]); };
        tell(fmt::format(
            "{} ranks a host, max_links {}, use_datagrams {}, name service {}, on {} of\n{}",
            layout.nodes_per_host, layout.config.max_links,
            layout.config.use_datagrams ? int{*layout.config.use_datagrams} : -1,
            layout.config.carriers.has_name_service, layout.rails,
            layout.adapter(0, layout.rails - 1)));
        return layout;
    }

    static void tell(const std::string& text) {
        if (std::getenv("OPENIB_TEST_TRACE")) fmt::print(stderr, "scenario: {}\n", text);
    }

    // Rails other than `lasting_rail_` may fail for good.
    void arm_faults() {
        softhca_set_hostile(one_in(2));
        std::string faults = fmt::format("seed={};", below(1'000'000));
        for (size_t count = below(7); count != 0; --count) {
            const uint64_t after = below(one_of({100, 2000}));
            faults +=
                fmt::format("random after={} ms={};", after, between(1ms, kLatestWrite) / 1ms);
        }
        for (const char* kind : {"datagram_loss", "datagram_repeat", "datagram_reorder"}) {
            if (one_in(3)) faults += fmt::format("{} rate={}%;", kind, one_of({1, 10, 30}));
        }
        for (const char* extra :
             {"fail_post rate=2%;", "fail_post rate=1% count=3 errno=EIO;",
              "fail_register rate=20%;", "fail_create_qp rate=30% count=5;",
              "fail_create_cq count=2;", "fail_create_ah rate=30% count=5;",
              "fail_modify_qp rate=10% count=5;", "slow_register rate=5% ms=30;",
              "slow_create_ah rate=20% count=5 ms=1500;",
              "slow_destroy_qp rate=20% count=5 ms=2000;",
              "random rate=20% count=4 after=200 ms=5;"}) {
            if (one_in(8)) faults += extra;
        }
        if (cluster_.layout.rails == 2 && one_in(3)) {
            const char* kind = one_of({"device_fatal", "port_down ms=0", "port_silent ms=0"});
            const std::string device = any_node().adapter(1 - lasting_rail_);
            faults += fmt::format("{} after={} device={};", kind, below(100), device);
        }
        tell(faults);
        EXPECT_EQ(softhca_arm_faults(faults.c_str()), 0);
    }

    void plan_outages() {
        for (size_t count = below(3); count != 0; --count) {
            Node& node = any_node();
            const unsigned rail = below(cluster_.layout.rails);
            const softhca_link link =
                one_of({SOFTHCA_LINK_DOWN, SOFTHCA_LINK_SILENT, SOFTHCA_LINK_DOWN_QUIET});
            const bool is_for_good = rail != lasting_rail_ && one_in(3);
            plan_fault(
                fmt::format("link state {} on {}{}", static_cast<int>(link), node.adapter(rail),
                            is_for_good ? ", for good" : ""),
                between(1ms, kLongestOutage), [=, &node] { node.set_link(link, rail); },
                [=, &node] {
                    if (!is_for_good) node.set_link(SOFTHCA_LINK_UP, rail);
                });
        }
        if (one_in(8) && cluster_.layout.config.carriers.has_name_service) {
            const std::string device = any_node().adapter(below(cluster_.layout.rails));
            plan_fault(
                "a new LID for " + device, 0s, [=] { softhca_set_lid(device.c_str(), 1, 49'000); },
                [] {});
        }
        // Without a name service, a host whose ranks are all stopped counts as dead.
        if (one_in(3)) {
            const unsigned rank = below(kRanks);
            const bool may_be_long = cluster_.layout.config.carriers.has_name_service;
            ++outcome_.stops;
            plan_fault(
                fmt::format("rank {} is stopped", rank),
                between(50ms, may_be_long ? kLongestStop : kLongestOutage),
                [=, this] { processes_[rank].stop(); }, [=, this] { processes_[rank].resume(); });
        }
    }

    void plan_fault(const std::string& what, Duration length, Action begin, Action end) {
        const Duration delay = up_to(4 * longest_pause_ + 10ms);
        tell(fmt::format("{} after {} ms, for {} ms", what, delay / 1ms, length / 1ms));
        at(now() + delay, std::move(begin));
        at(now() + delay + length, std::move(end));
        faults_end_at_ = std::max(faults_end_at_, now() + delay + length);
    }

    Node& any_node() { return cluster_[below(kRanks)]; }

    void run_program(Node& node) {
        enter(&processes_[node.rank]);
        name_this_thread(fmt::format("rank {}", node.rank));
        // Most traffic goes to a favourite, which changes now and then.
        const auto any_other = [&] { return (node.rank + 1 + below(kRanks - 1)) % kRanks; };
        unsigned favourite = any_other();
        for (size_t steps = 10 + below(30); steps != 0; --steps) {
            if (one_in(8)) favourite = any_other();
            start_operation(node, cluster_[one_in(2) ? favourite : any_other()]);
            if (one_in(3)) continue;
            const Time end = now() + between(1us, longest_pause_);
            one_in(3) ? sleep_until(end) : stay_in_mpi(node, end);
        }
        ++programs_done_;
        stay_in_mpi(node, kNever);
        sleep_for(between(1us, longest_pause_));
        node.close();
    }

    void stay_in_mpi(Node& node, Time end) {
        for (Duration nap = 100us; now() < end && phase_ == Phase::kTraffic;) {
            if (node.progress() != 0) {
                nap = 100us;
                continue;
            }
            this_process().await_activity(std::min(end, now() + nap));
            nap = std::min<Duration>(8 * nap, 1s);
        }
    }

    void start_operation(Node& from, Node& to) {
        switch (below(10)) {
            case 0:
                return put_and_get(from, to);
            case 1:
                return from.atomic(to.rank, 1, {}, [this, &to](uint64_t old) {
                    EXPECT_TRUE(fetched_[to.rank].insert(old).second) << "two atomics saw " << old;
                });
            case 2:
                return send_in_background(from, to);
            case 3:
                for (size_t count = below(one_of({8, 8, 80})); count != 0; --count)
                    send(from, to, below(one_in(8) ? 2000 : kRingPayload + 1));
                return;
            case 4:
                return bounce(from, to, below(20));
            default:
                return send(from, to, random_size());
        }
    }

    void send(Node& from, Node& to, size_t size, Action then = {}) {
        ++outcome_.messages;
        from.send(to.rank, size, std::move(then));
    }

    void bounce(Node& from, Node& to, size_t times) {
        if (times != 0) send(from, to, 8, [=, this, &from, &to] { bounce(to, from, times - 1); });
    }

    void send_in_background(Node& from, Node& to) {
        const size_t size = random_size();
        const ByteView bytes = sample(random_number(), size);
        Engine& engine = *from.engine;
        Peer& peer = from.peer(to.rank);
        Buffer* buffer = engine.allocate(peer, size);
        std::memcpy(payload_of(*buffer), bytes.data(), size);
        inboxes_[to.rank].expect(from.rank, bytes);
        ++outcome_.messages;
        engine.send(peer, buffer, kFirstBackgroundTag, size, nullptr);
        if (one_in(2)) engine.wake_behind_messages(peer);
    }

    // Each origin has one place in each window, and uses it for one put at a time.
    void put_and_get(Node& from, Node& to) {
        const size_t offset = sizeof(uint64_t) + from.rank * kLargest;
        Place& place = places_[from.rank][to.rank];
        if (std::exchange(place.is_busy, true)) return;
        const size_t size = random_size();
        place.address = to.window() + offset;
        place.bytes = sample(random_number(), size);
        from.put(to.rank, offset, place.bytes, !one_in(4), [=, &place, &from, &to] {
            from.get(to.rank, offset, place.bytes, !one_in(4), [&place] { place.is_busy = false; });
        });
    }

    bool has_lost_a_peer() {
        for (unsigned rank = 0; rank < kRanks; ++rank) {
            if (!cluster_[rank].lost_peers.empty()) return true;
        }
        return false;
    }

    void await_end_of_traffic() {
        const Time start = now();
        while (programs_done_ < kRanks || !cluster_.is_settled() ||
               !std::ranges::all_of(inboxes_, &BackgroundInbox::is_complete)) {
            if (testing::Test::HasFailure()) fail("a check has failed");
            if (has_lost_a_peer())
                fail("a peer was given up while a path lived" + cluster_.describe());
            if (now() > faults_end_at_ + kPatience) fail("a hang" + cluster_.describe());
            sleep_for(100us + (now() - start) / 8);
        }
    }

    void check_results() {
        if (one_in(2)) sleep_for(kLatestWrite);
        for (unsigned rank = 0; rank < kRanks; ++rank) {
            for (const Place& place : places_[rank])
                EXPECT_TRUE(same_bytes({place.address, place.bytes.size()}, place.bytes))
                    << "a write landed late";
            EXPECT_EQ(cluster_[rank].first_word(), fetched_[rank].size());
            EXPECT_EQ(cluster_[rank].failed_transfers, 0U);
        }
    }

    // The adapter counts the queue pairs, not the engine.
    void check_cap() {
        const uint32_t asked = cluster_.layout.config.max_links;
        for (unsigned rank = 0; rank < kRanks; ++rank) {
            EXPECT_LE(processes_[rank].most_connected_queue_pairs, asked != 0 ? asked : caps_[rank])
                << "rank " << rank << " exceeded the cap";
        }
    }

    void check_no_loss() {
        for (unsigned rank = 0; rank < kRanks; ++rank) {
            EXPECT_EQ(cluster_[rank].reports("lost"), std::vector<std::string>{})
                << "a peer was given up while a path lived";
        }
    }

    struct Place {
        const std::byte* address = nullptr;
        ByteView bytes;  // of the latest put
        bool is_busy = false;
    };

    std::deque<Process> processes_;
    std::array<BackgroundInbox, kRanks> inboxes_;
    Cluster cluster_;
    const Duration longest_pause_ = between(100us, 1s);
    const unsigned lasting_rail_ = below(cluster_.layout.rails);
    std::array<uint64_t, kRanks> caps_{};
    std::array<std::array<Place, kRanks>, kRanks> places_;  // by origin and target
    std::array<std::set<uint64_t>, kRanks> fetched_;        // by target
    Time faults_end_at_ = now();
    unsigned programs_done_ = 0;
    Phase phase_ = Phase::kTraffic;
    Outcome outcome_;
};

}  // namespace

Outcome run_scenario(uint64_t seed) {
    restart(seed, choose_scheduling(seed));
    Network::reset();
    Outcome outcome = Scenario().run();
    EXPECT_EQ(File::open_count(), 0U);
    outcome.digest = digest();
    outcome.alarms = alarms_rung();
    outcome.strikes = network().strikes;
    return outcome;
}

}  // namespace openib::sim
