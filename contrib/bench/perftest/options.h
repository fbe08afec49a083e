#pragma once

#include <cstddef>
#include <string>
#include <variant>
#include <vector>

namespace openib::perftest {

constexpr int kUsageError = 2;
constexpr int kFaultFound = 3;

enum class Test {
    kMemory,  // first, before the others have left their buffers behind
    kLatency,
    kBandwidth,
    kRate,
    kThreadRate,
    kMatching,
    kOneSided,
    kLockedPut,
    kWindows,
    kOverlap,
    kGpu,
    kCounted,
    kCountedWindow,
};

struct Options {
    std::vector<Test> tests{Test::kLatency, Test::kBandwidth, Test::kRate};
    std::vector<size_t> sizes;  // ascending
    std::vector<size_t> counted_sizes{8};
    std::vector<int> depths{4096, 40960};
    int threads = 2;
    bool thread_multiple = false;
    double seconds = 0.1;  // spent on each timed figure
    bool pairs = false;
    bool per_rank = false;
    bool check = false;
    double slow_factor = 2;
    bool json = false;
    std::string lockstep;  // a socket
};

// The command line asked for help, or was wrong.
struct EarlyExit {
    int status;
    std::string text;
};

std::variant<Options, EarlyExit> parse_options(int argc, char** argv);

}  // namespace openib::perftest
