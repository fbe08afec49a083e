// Whole jobs. Each runs in a process of its own, so that a crash or a hang names its seed.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <set>

#include "tests/sim/heap.h"
#include "tests/sim/large_job.h"
#include "tests/sim/scenario.h"
#include "tests/unit/engine_rig.h"

namespace openib::sim {
namespace {

constexpr unsigned kMostFailures = 5;

// Gives nothing if a check has failed, or the process has crashed.
template <class Result>
std::optional<Result> run_apart(rlim_t cpu_seconds, const std::function<Result()>& job) {
    static auto* const shared = static_cast<Result*>(
        mmap(nullptr, sizeof(Result), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    engine_test::sample(0, 0);  // is made once, not by each child
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) {
        const rlimit limit{cpu_seconds, cpu_seconds};
        setrlimit(RLIMIT_CPU, &limit);
        use_fresh_heap();
        try {
            *shared = job();
        } catch (const std::exception& error) {
            fail(error.what());
        }
        std::fflush(nullptr);
        std::_Exit(testing::Test::HasFailure());
    }
    int status = -1;
    if (child > 0) waitpid(child, &status, 0);
    if (WIFSIGNALED(status)) fmt::print(stderr, "simulator: signal {}\n", WTERMSIG(status));
    return status == 0 ? std::optional(*shared) : std::nullopt;
}

std::optional<Outcome> run_seed(uint64_t seed) {
    constexpr rlim_t kCpuSeconds = 60;  // ends a loop that never waits
    auto outcome = run_apart<Outcome>(kCpuSeconds, [seed] { return run_scenario(seed); });
    if (!outcome) fmt::print(stderr, "OPENIB_SIM_SEEDS={} has failed\n", seed);
    return outcome;
}

void add(Outcome& sums, const Outcome& one) {
    sums.digest = sums.digest * 31 + one.digest;
    sums.alarms += one.alarms;
    sums.time += one.time;
    sums.messages += one.messages;
    sums.stops += one.stops;
    for (const CounterField& field : kCounterFields)
        sums.counters.*field.member += one.counters.*field.member;
    for (size_t kind = 0; kind < kFaultKinds; ++kind) sums.strikes[kind] += one.strikes[kind];
}

// A scenario that provoked nothing would prove nothing.
void expect_everything_was_tried(const Outcome& sums) {
    for (size_t kind = 0; kind < kFaultKinds; ++kind) {
        if (kind == static_cast<size_t>(FaultKind::kRandom)) continue;  // strikes as another kind
        EXPECT_NE(sums.strikes[kind], 0U) << "no fault of kind " << kind << " has struck";
    }
    const Counters& all = sums.counters;
    for (const uint64_t count :
         {all.ring_messages, all.send_messages, all.datagram_messages, all.retransmissions,
          all.parkings, all.failovers, all.replayed_messages, all.reissued_transfers,
          all.software_atomics, all.rail1_bytes, sums.stops})
        EXPECT_NE(count, 0U);
}

TEST(Seeds, AllArrivesOnceAndInOrderUnderTheCapAndNoPeerIsGivenUp) {
    constexpr unsigned kUsualSeeds = 200;
    Outcome sums;
    unsigned passed = 0;
    std::vector<uint64_t> failed;
    for (const uint64_t seed : engine_test::seeds("OPENIB_SIM_SEEDS", kUsualSeeds)) {
        if (const auto outcome = run_seed(seed)) {
            add(sums, *outcome);
            ++passed;
        } else if (failed.push_back(seed); failed.size() == kMostFailures) {
            break;
        }
    }
    const Counters& all = sums.counters;
    fmt::print(
        "simulator: {} seeds, {:.0f} s simulated, {} events, {} messages, {} failovers, {} "
        "fragments replayed, {} datagrams sent again, {} links evicted, {} ranks stopped, digest "
        "{:016x}\n",
        passed, seconds_of(sums.time), sums.alarms, sums.messages, all.failovers,
        all.replayed_messages, all.retransmissions, all.parkings, sums.stops, sums.digest);
    EXPECT_EQ(failed, std::vector<uint64_t>{});
    if (passed >= kUsualSeeds) expect_everything_was_tried(sums);
}

// Under AddressSanitizer the heap is not ours, so some tables are in no fixed order.
#ifndef __SANITIZE_ADDRESS__
TEST(Seeds, EachReplaysExactly) {
    std::set<uint64_t> digests;
    std::vector<std::string> litter;  // so that each run inherits another heap
    for (uint64_t seed = 1; seed <= 10; ++seed) {
        const auto first = run_seed(seed);
        litter.emplace_back(seed * 1000, ' ');
        const auto second = run_seed(seed);
        ASSERT_TRUE(first && second);
        EXPECT_EQ(first->digest, second->digest) << "seed " << seed;
        EXPECT_TRUE(digests.insert(first->digest).second);
    }
}
#endif

TEST(LargeJob, AllReachAllAndOutlastTheLossOfARail) {
    const char* given = std::getenv("OPENIB_SIM_RANKS");
    const unsigned ranks = given ? std::stoul(given) : 2 * kRanksPerHost;
    ASSERT_TRUE(ranks % kRanksPerHost == 0 && ranks > kRanksPerHost)
        << "OPENIB_SIM_RANKS must fill two or more hosts of " << kRanksPerHost;
    const auto job = run_apart<Projection>(RLIM_INFINITY, [=] { return run_large_job(ranks); });
    ASSERT_TRUE(job);
    EXPECT_EQ(job->first_all_to_all.queue_pairs, 0U);
    EXPECT_NE(job->exchange.queue_pairs, 0U);
    EXPECT_NE(job->exchange_with_failure.failovers, 0U);
    EXPECT_LE(job->most_links, job->link_cap);
}

}  // namespace
}  // namespace openib::sim
