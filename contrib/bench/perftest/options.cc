#include "contrib/bench/perftest/options.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>
#include <sstream>

namespace openib::perftest {
namespace {

constexpr size_t kSmallestSize = 8;
constexpr size_t kLargestDefaultSize = size_t{4} << 20;
constexpr size_t kLargestCountedSize = 4096;
constexpr size_t kLargestSize = size_t{1} << 30;

template <typename T>
void sort_unique(std::vector<T>& values) {
    std::sort(values.begin(), values.end());
    values.erase(std::unique(values.begin(), values.end()), values.end());
}

}  // namespace

std::variant<Options, EarlyExit> parse_options(int argc, char** argv) {
    const std::map<std::string, Test> tests{
        {"latency", Test::kLatency},
        {"bandwidth", Test::kBandwidth},
        {"rate", Test::kRate},
        {"thread-rate", Test::kThreadRate},
        {"matching", Test::kMatching},
        {"one-sided", Test::kOneSided},
        {"memory", Test::kMemory},
        {"counted", Test::kCounted},
        {"overlap", Test::kOverlap},
        {"gpu", Test::kGpu},
        {"windows", Test::kWindows},
        {"locked-put", Test::kLockedPut},
        {"counted-window", Test::kCountedWindow},
    };
    Options options;
    for (size_t size = kSmallestSize; size <= kLargestDefaultSize; size *= 2) {
        options.sizes.push_back(size);
    }
    std::vector<std::string> test_names;

    CLI::App app{"Measures MPI between the first and the last rank, or between every two hosts.",
                 "openib_perftest"};
    auto* test_option =
        app.add_option("-t,--tests", test_names, "What to measure (latency,bandwidth,rate)")
            ->delimiter(',')
            ->transform(CLI::IsMember(tests, CLI::ignore_case));
    auto* size_option =
        app.add_option("-s,--sizes", options.sizes,
                       "Message sizes, such as 8,64k,1M (the powers of two from 8 to 4M)")
            ->delimiter(',')
            ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
            ->check(CLI::Range(kSmallestSize, kLargestSize));
    app.add_option("--depths", options.depths, "Receives posted in the matching test (4096,40960)")
        ->delimiter(',')
        ->check(CLI::Range(1, 1 << 20));
    app.add_option("--threads", options.threads, "Threads per rank in the thread-rate test (2)")
        ->check(CLI::Range(1, 256));
    app.add_flag("--thread-multiple", options.thread_multiple,
                 "Ask for MPI_THREAD_MULTIPLE in every test");
    app.add_option("--seconds", options.seconds, "Time to spend on each figure (0.1)")
        ->check(CLI::Range(0.001, 3600.0));
    auto* pairs =
        app.add_flag(
               "--pairs", options.pairs,
               "Test every pair of hosts on every rail, and name the slow links and bad ports")
            ->excludes(test_option, size_option);
    app.add_flag("--per-rank", options.per_rank, "Test every pair of ranks instead")->needs(pairs);
    app.add_flag("--check", options.check,
                 "Exit with 3 if a link or rail is bad, a port is missing, or openib was not used")
        ->needs(pairs);
    app.add_option("--slow-factor", options.slow_factor,
                   "How many times worse than the typical link a slow one is (2)")
        ->check(CLI::Range(1.01, 1e6))
        ->needs(pairs);
    app.add_flag("--json", options.json, "Print one JSON object instead of tables");
    app.set_version_flag("--version", PACKAGE_STRING);
    app.add_option("--lockstep", options.lockstep,
                   "For the benchmark: wait at this socket before each timed batch")
        ->excludes(pairs);

    try {
        app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
        std::ostringstream text;
        const bool failed = app.exit(error, text, text) != 0;
        return EarlyExit{failed ? kUsageError : 0, text.str()};
    }
    if (!test_names.empty()) options.tests.clear();
    for (const auto& name : test_names) options.tests.push_back(tests.at(name));
    sort_unique(options.tests);
    sort_unique(options.sizes);
    sort_unique(options.depths);
    if (*size_option) options.counted_sizes = options.sizes;
    const bool counts = std::ranges::count(options.tests, Test::kCounted) != 0;
    if (counts && options.counted_sizes.back() > kLargestCountedSize) {
        return EarlyExit{kUsageError,
                         "the counted test takes sizes up to 4k, which need no answer\n"};
    }
    return options;
}

}  // namespace openib::perftest
