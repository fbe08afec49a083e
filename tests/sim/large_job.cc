#include "tests/sim/large_job.h"

#include <sys/resource.h>

#include "tests/sim/adapter.h"
#include "tests/unit/engine_rig.h"

namespace openib::sim {
namespace {

// Roughly a ConnectX-6 on HDR InfiniBand. The small MTU saves memory in the simulation.
constexpr const char* kLargeJobAdapter =
    "vendor = 0x02c9\npart = 4123\nmax_qp = 256k\nmax_mr = 16M\nmax_ah = 1G\nmax_inline = 828\n"
    "command_us = 250\nregister_us = 50\nregister_page_ns = 100\n"
    "[port 1]\nspeed = 64\nactive_mtu = 1024\nlatency_us = 1\nbytes_per_second = 25000000000\n";

// The processor's time in the application's thread.
constexpr Duration kLookUpTime = 1us;
constexpr Duration kMessageTime = 200ns;  // to send one, or to receive one
// A rank runs in slices of about this length. Shorter ones would take much longer to simulate.
constexpr Duration kSlice = 20us;

constexpr size_t kMessageSize = 8;
constexpr unsigned kMostStepsAhead = 64;
constexpr unsigned kSendsBetweenPolls = 8;
constexpr unsigned kNeighboursEachWay = 3;
constexpr Duration kComputation = 10ms;  // in each round of the exchange
constexpr unsigned kRoundsToEarnLinks = 150;
constexpr unsigned kRoundsAroundFailure = 20;
// Each peer that has to change its path takes more memory for a while.
constexpr unsigned kMostRanksForLastPhase = 1024;

struct Launcher {
    unsigned ranks;
    engine_test::Board board{};
};

// It keeps four bytes and a pointer for each peer, where the tests' Node would keep hundreds.
class Rank : Directory, MemoryEvents, Log {
public:
    Rank(Launcher& launcher, unsigned rank)
        : process(fmt::format("host{}", rank / kRanksPerHost)),
          launcher_(launcher),
          rank_(rank),
          peers_(launcher.ranks),
          numbers_(launcher.ranks) {}

    void open() {
        Config config;
        config.fabric.if_include = fmt::format("h{0}r0,h{0}r1", rank_ / kRanksPerHost);
        engine.emplace(config, open_fabric(config, *this), Host{*this, *this, *this, counters, {}});
        process.most_connected_queue_pairs = 0;  // the probes of the device are over
    }

    // In step N it sends to the rank N above it.
    void all_to_all() {
        const uint64_t before = consumed_;
        for (unsigned step = 1; step < launcher_.ranks; ++step) {
            send((rank_ + step) % launcher_.ranks);
            if (step % kSendsBetweenPolls == 0)
                poll_until([&] { return received_ + kMostStepsAhead >= before + step; });
        }
        await_messages(launcher_.ranks - 1);
    }

    // With the neighbours that it would have on a grid whose rows are hosts.
    void exchange() {
        for (unsigned nth = 0; nth < kNeighboursEachWay; ++nth) {
            const unsigned distance = kRanksPerHost - 1 + nth;
            send((rank_ + distance) % launcher_.ranks);
            send((rank_ + launcher_.ranks - distance) % launcher_.ranks);
        }
        await_messages(2 * kNeighboursEachWay);
    }

    void poll_until(const std::function<bool()>& done) {
        for (;;) {
            const int events = engine->progress(
                [this](Peer& from, uint8_t, ByteView bytes) { check(from.name.rank, bytes); });
            const bool is_done = done();
            const bool is_idle = events == 0 && !is_done;
            if (busy_for_ >= kSlice || (is_idle && busy_for_ != 0s)) {
                sleep_for(std::exchange(busy_for_, 0s));
            } else if (is_idle) {
                process.await_activity(now() + 100ms);
            }
            if (is_done) return;
        }
    }

    Process process;
    Counters counters;
    std::optional<Engine> engine;

private:
    struct Numbers {
        uint16_t sent = 0;
        uint16_t received = 0;
    };

    ByteView message(unsigned from, unsigned to, unsigned number) const {
        return engine_test::sample((uint64_t{from} * launcher_.ranks + to) * 3 + number,
                                   kMessageSize);
    }

    void send(unsigned to) {
        if (!peers_[to]) {
            peers_[to] = &engine->reach({1, to});
            busy_for_ += kLookUpTime;
        }
        busy_for_ += kMessageTime;
        const ByteView bytes = message(rank_, to, numbers_[to].sent++);
        const auto fill = [&](std::byte* payload) { std::ranges::copy(bytes, payload); };
        if (engine->try_send(*peers_[to], 0, kMessageSize, fill)) return;
        Buffer* buffer = engine->allocate(*peers_[to], kMessageSize);
        fill(payload_of(*buffer));
        engine->send(*peers_[to], buffer, 0, kMessageSize, nullptr);
    }

    void check(unsigned from, ByteView bytes) {
        if (!engine_test::same_bytes(bytes, message(from, rank_, numbers_[from].received++)))
            fail(fmt::format("rank {} got a wrong message from rank {}", rank_, from));
        ++received_;
        busy_for_ += kMessageTime;
    }

    void await_messages(unsigned count) {
        consumed_ += count;
        poll_until([this] { return received_ >= consumed_; });
    }

    ProcessName self() const override { return {1, rank_}; }
    uint32_t job_size() const override { return launcher_.ranks; }
    uint32_t local_size() const override { return kRanksPerHost; }
    void publish_card(ByteView card) override {
        launcher_.board.publish_card(rank_, {card.begin(), card.end()});
    }
    std::optional<Bytes> fetch_card(ProcessName name) override {
        return launcher_.board.card_of(name.rank);
    }
    std::optional<Bytes> fetch_newest_card(ProcessName name) override { return fetch_card(name); }
    void post(ProcessName /*to*/, const std::string& key, ByteView value) override {
        launcher_.board.post(key, {value.begin(), value.end()});
    }
    void await(const std::string& key, engine_test::Board::Waiter arrived) override {
        launcher_.board.await(key, std::move(arrived));
    }
    void report(std::string_view /*topic*/, std::string_view text) override { fail(text); }
    bool tracing() const override { return is_traced_; }
    void trace(std::string_view text) override {
        if (is_traced_)
            fmt::print(stderr, "{:.6f}: {}\n", seconds_of(now().time_since_epoch()), text);
    }

    Launcher& launcher_;
    const unsigned rank_;
    const bool is_traced_ = rank_ == 0 && std::getenv("OPENIB_TEST_TRACE");
    std::vector<Peer*> peers_;
    std::vector<Numbers> numbers_;
    uint64_t received_ = 0;
    uint64_t consumed_ = 0;  // by the collectives so far
    Duration busy_for_{};
};

class LargeJob {
public:
    explicit LargeJob(unsigned ranks) : launcher_{ranks} {
        std::string profile = "version = 1\n";
        for (unsigned host = 0; host < ranks / kRanksPerHost; ++host) {
            for (const unsigned rail : {0, 1})
                profile += fmt::format("[device h{}r{}]\n{}wire = rail{}\n", host, rail,
                                       kLargeJobAdapter, rail);
        }
        if (softhca_load_profile(profile.c_str()) != 0) fail("the profile is refused");
        network().saves_memory = true;
        for (unsigned rank = 0; rank < ranks; ++rank) ranks_.emplace_back(launcher_, rank);
    }

    Projection run() {
        Projection result;
        result.start = run_phase("start", 1, &Rank::open);
        result.first_all_to_all = run_phase("first all-to-all", 1, &Rank::all_to_all);
        result.exchange = run_phase("exchange", kRoundsToEarnLinks, &Rank::exchange);
        at(now() + 5 * kComputation, [this] {
            for (unsigned host = 0; host < launcher_.ranks / kRanksPerHost; ++host)
                softhca_set_link(fmt::format("h{}r0", host).c_str(), 1, SOFTHCA_LINK_DOWN);
        });
        result.exchange_with_failure =
            run_phase("exchange, while a rail fails", kRoundsAroundFailure, &Rank::exchange);
        if (launcher_.ranks <= kMostRanksForLastPhase)
            result.last_all_to_all =
                run_phase("all-to-all on the other rail", 1, &Rank::all_to_all);
        for (const Rank& rank : ranks_)
            result.most_links =
                std::max<uint64_t>(result.most_links, rank.process.most_connected_queue_pairs);
        result.link_cap = ranks_[0].counters.link_cap;
        fmt::print("at most {} links a rank, of {}; {} events; digest {:016x}\n", result.most_links,
                   result.link_cap, alarms_rung(), digest());
        return result;
    }

private:
    PhaseCosts totals() const {
        const auto count = [](const char* name) -> uint64_t {
            return softhca_counter(name, nullptr, 0);
        };
        PhaseCosts sums{.datagrams = count("datagrams"),
                        .overflows = network().datagrams_without_receive,
                        .queue_pairs = count("created_qps"),
                        .registrations = count("registrations")};
        for (const Rank& rank : ranks_) {
            sums.retransmissions += rank.counters.retransmissions;
            sums.failovers += rank.counters.failovers;
        }
        return sums;
    }

    // All ranks start together, and stay in MPI until the last has finished.
    PhaseCosts run_phase(const char* name, unsigned rounds, void (Rank::*round)()) {
        const PhaseCosts before = totals();
        const Time start = now();
        Time end = start;
        Duration longest_round{};
        size_t running = ranks_.size();
        const auto program = [&](Rank& rank) {
            enter(&rank.process);
            for (unsigned count = 0; count < rounds; ++count) {
                if (count != 0) sleep_for(kComputation);
                const Time began = now();
                (rank.*round)();
                longest_round = std::max(longest_round, now() - began);
            }
            end = now();
            if (--running != 0) return rank.poll_until([&] { return running == 0; });
            for (Rank& other : ranks_) other.process.note_activity();
        };
        std::vector<Thread*> threads;
        for (Rank& rank : ranks_) threads.push_back(&start_thread([&] { program(rank); }));
        for (Thread* thread : threads) join(*thread);

        PhaseCosts costs = totals();
        costs.time = end - start;
        costs.longest_round = longest_round;
        for (const auto count :
             {&PhaseCosts::datagrams, &PhaseCosts::retransmissions, &PhaseCosts::overflows,
              &PhaseCosts::queue_pairs, &PhaseCosts::registrations, &PhaseCosts::failovers})
            costs.*count -= before.*count;
        print(name, costs);
        return costs;
    }

    void print(const char* name, const PhaseCosts& costs) const {
        const auto each = [this](uint64_t count) {
            return static_cast<double>(count) / launcher_.ranks;
        };
        fmt::print(
            "{} ranks, {}: {:.1f} ms, longest round {:.1f} ms; for each rank {:.1f} datagrams, "
            "{:.1f} sent again, {:.1f} without a receive, {:.1f} queue pairs, {:.1f} "
            "registrations, {:.1f} failovers\n",
            launcher_.ranks, name, seconds_of(costs.time) * 1e3,
            seconds_of(costs.longest_round) * 1e3, each(costs.datagrams),
            each(costs.retransmissions), each(costs.overflows), each(costs.queue_pairs),
            each(costs.registrations), each(costs.failovers));
        rusage used{};
        getrusage(RUSAGE_SELF, &used);
        fmt::print("  simulating has taken {} s and {} MiB so far\n",
                   used.ru_utime.tv_sec + used.ru_stime.tv_sec, used.ru_maxrss >> 10);
        std::fflush(stdout);
    }

    Launcher launcher_;
    std::deque<Rank> ranks_;
};

}  // namespace

// The job is never closed: freeing millions of peers would only take time.
Projection run_large_job(unsigned ranks) {
    restart(1, {.polling_loop = kSlice});
    return (new LargeJob(ranks))->run();
}

}  // namespace openib::sim
