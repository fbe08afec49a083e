// openib_perftest: measures whichever transport mpirun selects, and checks the data.

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <string_view>

#include "contrib/bench/perftest/counted.h"
#include "contrib/bench/perftest/counted_window.h"
#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/json.h"
#include "contrib/bench/perftest/large.h"
#include "contrib/bench/perftest/lockstep.h"
#include "contrib/bench/perftest/memory.h"
#include "contrib/bench/perftest/one_sided.h"
#include "contrib/bench/perftest/options.h"
#include "contrib/bench/perftest/pairs.h"
#include "contrib/bench/perftest/rails.h"
#include "contrib/bench/perftest/terminal.h"
#include "contrib/bench/perftest/transport.h"
#include "contrib/bench/perftest/two_sided.h"

namespace openib::perftest {
namespace {

constexpr Quantity kLatency{"latency", "Latency, half a round trip", "bytes", "us"};
constexpr Quantity kBandwidth{"bandwidth", "Bandwidth, one way", "bytes", "MB/s"};
constexpr Quantity kRate{"rate", "Message rate, window 64", "bytes", "messages/us"};
constexpr Quantity kThreadRate{"thread-rate", "Total rate of 8-byte messages", "threads",
                               "messages/us"};
constexpr Quantity kMatching{"matching", "Receives matched in reverse", "depth", "ns/message"};
constexpr Quantity kPut{"put", "MPI_Put and flush", "bytes", "us"};
constexpr Quantity kGet{"get", "MPI_Get and flush", "bytes", "us"};
constexpr Quantity kFetchAndOp{"fetch-and-op", "MPI_Fetch_and_op and flush", "bytes", "us"};
constexpr Quantity kLockedPut{"locked-put", "MPI_Win_lock, MPI_Put and unlock", "bytes", "us"};
constexpr Quantity kStrided{"strided-accumulate", "MPI_Accumulate and flush", "blocks", "us"};
constexpr Quantity kPutBandwidth{"put-bandwidth", "Bandwidth of MPI_Put", "bytes", "MB/s"};
constexpr Quantity kGetBandwidth{"get-bandwidth", "Bandwidth of MPI_Get", "bytes", "MB/s"};
constexpr Quantity kComputing{"computing-target", "Fetch-and-op on a computing rank", "bytes",
                              "us"};
constexpr Quantity kComputingAdapter{"computing-adapter", "The same by the adapter", "bytes", "us"};
constexpr Quantity kOverlap{"overlap", "Time hidden behind computation", "bytes", "share"};
constexpr Quantity kGpuBandwidth{"gpu-bandwidth", "One message between GPUs", "bytes", "MB/s"};
constexpr Quantity kGpuCopies{"gpu-copies", "Its copies to and from hosts", "bytes", "copies"};
constexpr Quantity kCountedOperations{"counted-operations", "In each part", "bytes", "operations"};
constexpr Quantity kCountedTurns{"counted-turns", "Calls that the target made", "part", "turns"};
constexpr Quantity kCountedYields{"counted-yields", "Times that the origin yielded", "part",
                                  "yields"};
constexpr Quantity kMemory{"memory", "Private memory that MPI adds to a rank", "ranks", "MiB"};

bool wants(const Options& options, Test test) {
    return std::ranges::find(options.tests, test) != options.tests.end();
}

// Without MPI's help, for ranks that may not reach each other.
Setting own_setting() {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
    int length = 0;
    MPI_Get_library_version(version.data(), &length);
    const std::string mpi = version.data();
    return {mpi.substr(0, mpi.find(',')), size_of(MPI_COMM_WORLD), host_name(), "",
            engine_loaded()};
}

// Only rank 0's is whole. The message has Open MPI choose the way between the two ranks.
Setting find_setting() {
    Setting setting = own_setting();
    const int rank = rank_in(MPI_COMM_WORLD);
    const int last = setting.ranks - 1;
    std::array<char, 4 * MPI_MAX_PROCESSOR_NAME> host{};
    setting.first_host.copy(host.data(), host.size() - 1);
    if (rank == 0 || rank == last) {
        MPI_Sendrecv_replace(host.data(), host.size(), MPI_CHAR, last - rank, 0, last - rank, 0,
                             MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    setting.last_host = host.data();
    if (rank == 0) setting.transport = find_transport();
    return setting;
}

void run_window_tests(const Partner& partner, double seconds, const Record& record) {
    constexpr size_t kLarge = size_t{1} << 20;
    record({&kStrided, kAccumulatedBlocks, measure_strided_accumulate(partner, seconds)});
    const OneSidedBandwidth bandwidth = measure_one_sided_bandwidth(partner, kLarge, seconds);
    record({&kPutBandwidth, kLarge, bandwidth.put});
    record({&kGetBandwidth, kLarge, bandwidth.get});
    record({&kComputing, 8, measure_computing_target(partner, false, seconds)});
    record({&kComputingAdapter, 8, measure_computing_target(partner, true, seconds)});
}

void run_large_tests(const Options& options, const Partner& partner, const Record& record) {
    if (wants(options, Test::kOverlap)) {
        for (const size_t size : options.sizes)
            record({&kOverlap, size, measure_overlap(partner, size, options.seconds)});
    }
    if (!wants(options, Test::kGpu)) return;
    for (const size_t size : options.sizes) {
        const GpuTransfer transfer = measure_gpu_transfer(partner, size, options.seconds);
        record({&kGpuBandwidth, size, transfer.bandwidth});
        record({&kGpuCopies, size, transfer.copies});
    }
}

void run_two_rank_tests(const Options& options, const Partner& partner, const Record& record) {
    const double seconds = options.seconds;
    if (wants(options, Test::kLatency)) {
        for (const size_t size : options.sizes) {
            record({&kLatency, size, measure_latency(partner, size, seconds)});
        }
    }
    if (wants(options, Test::kBandwidth)) {
        for (const size_t size : options.sizes) {
            record({&kBandwidth, size, measure_bandwidth(partner, size, seconds)});
        }
    }
    if (wants(options, Test::kRate)) record({&kRate, 8, measure_rate(partner, seconds)});
    if (wants(options, Test::kThreadRate)) {
        record({&kThreadRate, size_t(options.threads),
                measure_thread_rate(partner, options.threads, seconds)});
    }
    if (wants(options, Test::kMatching)) {
        for (const int depth : options.depths) {
            record({&kMatching, size_t(depth), measure_matching(partner, depth, seconds)});
        }
    }
    if (wants(options, Test::kOneSided)) {
        const OneSidedLatency latency = measure_one_sided(partner, seconds);
        record({&kPut, 8, latency.put});
        record({&kGet, 8, latency.get});
        record({&kFetchAndOp, 8, latency.fetch_and_op});
    }
    if (wants(options, Test::kLockedPut))
        record({&kLockedPut, 8, measure_locked_put(partner, seconds)});
    if (wants(options, Test::kWindows)) run_window_tests(partner, seconds, record);
    run_large_tests(options, partner, record);
    if (wants(options, Test::kCountedWindow)) {
        const CountedWindowWork work = run_counted_window(partner);
        record({&kCountedOperations, 8, double(work.operations)});
        for (size_t part = 0; part < work.turns.size(); ++part) {
            record({&kCountedTurns, part + 1, double(work.turns[part])});
            record({&kCountedYields, part + 1, double(work.yields[part])});
        }
    }
    if (wants(options, Test::kCounted)) run_counted(partner, options.counted_sizes, record);
}

// The first and the last rank are the likeliest to be on different hosts.
void run_tests(const Options& options, double mib_before_init, const Record& record) {
    const int rank = rank_in(MPI_COMM_WORLD);
    const int last = size_of(MPI_COMM_WORLD) - 1;
    if (wants(options, Test::kMemory)) {
        record({&kMemory, size_t(last) + 1, measure_added_mib(mib_before_init)});
    }
    // Making a communicator adds Open MPI's nonblocking collectives to every later progress call.
    MPI_Comm pair = MPI_COMM_WORLD;
    const bool in_pair = rank == 0 || rank == last;
    if (last > 1) MPI_Comm_split(MPI_COMM_WORLD, in_pair ? 0 : 1, rank, &pair);
    if (in_pair) {
        const auto lockstep =
            options.lockstep.empty() ? nullptr : std::make_unique<Lockstep>(options.lockstep);
        const Partner partner{pair, 1 - rank_in(pair), last - rank, rank == 0, lockstep.get()};
        run_two_rank_tests(options, partner, record);
    }
    if (last > 1) MPI_Comm_free(&pair);
    rest_until_all_arrive(MPI_COMM_WORLD);
}

int run(const Options& options) {
    if (options.pairs) prepare_for_pairs();
    const double mib_before_init = private_mib();
    const int level = options.thread_multiple || wants(options, Test::kThreadRate)
                          ? MPI_THREAD_MULTIPLE
                          : MPI_THREAD_SINGLE;
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, level, &provided);
    if (provided < level)
        refuse("the thread-rate test and --thread-multiple need MPI_THREAD_MULTIPLE");
    if (size_of(MPI_COMM_WORLD) < 2) refuse("needs two ranks or more: start it with mpirun -n 2");

    const bool prints = rank_in(MPI_COMM_WORLD) == 0;
    int status = EXIT_SUCCESS;
    if (options.pairs) {
        const Fabric fabric = measure_pairs(options);
        Setting setting = own_setting();
        setting.transport = find_transport();
        if (prints && options.json) std::puts(to_json(setting, fabric).c_str());
        if (prints && !options.json) print_fabric(setting, fabric);
        if (prints && options.check && !is_healthy(fabric)) status = kFaultFound;
    } else if (options.json) {
        std::vector<Figure> figures;
        run_tests(options, mib_before_init, [&](const Figure& each) { figures.push_back(each); });
        const Setting setting = find_setting();
        if (prints) std::puts(to_json(setting, figures).c_str());
    } else {
        // Naming another transport loads more of Open MPI, which is no part of the memory test.
        const double mib_before_setting = private_mib();
        const Setting setting = find_setting();
        if (prints) print_setting(setting);
        FigureTable table;
        run_tests(options, mib_before_init + private_mib() - mib_before_setting,
                  [&](const Figure& figure) {
                      if (prints) table.print(figure);
                  });
    }
    std::fflush(stdout);
    MPI_Finalize();
    return status;
}

// Before MPI_Init, only the launcher knows the rank. The others must not fail: mpirun would end
// rank 0 before it has spoken.
int exit_early(const EarlyExit& exit) {
    const char* rank = std::getenv("PMIX_RANK");
    if (rank != nullptr && std::string_view(rank) != "0") return EXIT_SUCCESS;
    std::fputs(exit.text.c_str(), exit.status == 0 ? stdout : stderr);
    return exit.status;
}

}  // namespace
}  // namespace openib::perftest

int main(int argc, char** argv) try {
    using namespace openib::perftest;
    const auto parsed = parse_options(argc, argv);
    if (const auto* exit = std::get_if<EarlyExit>(&parsed)) return exit_early(*exit);
    return run(std::get<Options>(parsed));
} catch (const std::exception& error) {
    std::fprintf(stderr, "openib_perftest: %s\n", error.what());
    return EXIT_FAILURE;
}
