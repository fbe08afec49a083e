#include "contrib/bench/perftest/pairs.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <span>

#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/rails.h"
#include "contrib/bench/perftest/slow_links.h"
#include "contrib/bench/perftest/terminal.h"
#include "contrib/bench/perftest/transport.h"

namespace openib::perftest {

// NOLINTBEGIN(misc-use-internal-linkage): found by nlohmann::json
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Port, name, link_layer, megabits, active)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(End, name, rank, has_mtl, other_transport, max_rails, ports)
// NOLINTEND(misc-use-internal-linkage)

namespace {

std::vector<End> gather_ends() {
    const EngineView engine = view_engine(MPI_PROC_NULL);
    const End own{host_name(),      rank_in(MPI_COMM_WORLD),
                  engine.has_mtl,   other_components(!engine.ports.empty()),
                  engine.max_rails, engine.ports};
    // Unlike JSON's text, this form carries a host name that is not UTF-8.
    const std::vector<uint8_t> packed = nlohmann::json::to_msgpack(own);
    const int size = int(packed.size());
    std::vector<int> sizes(size_of(MPI_COMM_WORLD));
    MPI_Allgather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, MPI_COMM_WORLD);
    std::vector<int> starts(sizes.size());
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
    std::vector<uint8_t> all(starts.back() + sizes.back());
    MPI_Allgatherv(packed.data(), size, MPI_BYTE, all.data(), sizes.data(), starts.data(), MPI_BYTE,
                   MPI_COMM_WORLD);
    std::vector<End> ends;
    for (size_t rank = 0; rank < sizes.size(); ++rank) {
        const auto first = all.begin() + starts[rank];
        ends.push_back(nlohmann::json::from_msgpack(first, first + sizes[rank]));
    }
    return ends;
}

// The lowest rank of each host, or every rank.
std::vector<End> find_ends(bool per_rank) {
    std::vector<End> ends;
    std::set<std::string> names;
    for (End& end : gather_ends()) {
        if (per_rank) end.name += ":" + std::to_string(end.rank);
        if (names.insert(end.name).second) ends.push_back(std::move(end));
    }
    return ends;
}

// The links whose ends add up to `sum`, modulo `count`: no two share an end, and the sums from 0
// to count - 1 give every link once.
std::vector<Link> disjoint_links(int count, int sum) {
    std::vector<Link> links;
    for (int first = 0; first < count; ++first) {
        const int second = (sum - first + count) % count;
        if (first < second) links.push_back({.first = first, .second = second});
    }
    return links;
}

// Measures links that share no end, all at once. Every rank gets the figures.
void measure_together(const std::vector<End>& ends, std::span<Link> links, double seconds) {
    static_assert(std::is_trivially_copyable_v<Link>);
    const int rank = rank_in(MPI_COMM_WORLD);
    std::vector<std::byte> results(links.size_bytes());  // zero but for the link that we lead
    for (size_t i = 0; i < links.size(); ++i) {
        const int first = ends[links[i].first].rank;
        const int second = ends[links[i].second].rank;
        if (rank != first && rank != second) continue;
        const int other = rank == first ? second : first;
        measure_link({MPI_COMM_WORLD, other, other, rank == first}, ends, seconds, links[i]);
        if (rank == first) std::memcpy(&results[i * sizeof(Link)], &links[i], sizeof(Link));
    }
    rest_until_all_arrive(MPI_COMM_WORLD);
    MPI_Allreduce(results.data(), links.data(), int(results.size()), MPI_BYTE, MPI_BOR,
                  MPI_COMM_WORLD);
}

void report_progress(const char* activity, size_t done, size_t total) {
    if (rank_in(MPI_COMM_WORLD) == 0) print_progress(activity, done, total);
}

// A link may only have looked slow beside the others' traffic, so it gets a second try alone.
void retest_slow_links(Fabric& fabric, double seconds) {
    const auto is_suspect = [](const Link& link) {
        return link.slow || link.has_rail(Rail::kSlow);
    };
    const auto suspects = size_t(std::ranges::count_if(fabric.links, is_suspect));
    size_t done = 0;
    for (Link& link : fabric.links) {
        if (!is_suspect(link)) continue;
        Link alone{.first = link.first, .second = link.second};
        measure_together(fabric.ends, {&alone, 1}, seconds);
        alone.latency = std::min(link.latency, alone.latency);
        alone.bandwidth = std::max(link.bandwidth, alone.bandwidth);
        link = alone;
        report_progress("Retested", ++done, suspects);
    }
}

}  // namespace

// A further rail is made only while the engine has links to spare, so finished ones must go soon.
void prepare_for_pairs() {
    setenv("OMPI_MCA_btl_openib_idle_link_timeout", "2", /*replace=*/0);
    setenv("OMPI_MCA_btl_openib_use_datagrams", "0", /*replace=*/0);
}

Fabric measure_pairs(const Options& options) {
    Fabric fabric{.ends = find_ends(options.per_rank)};
    const std::vector<End>& ends = fabric.ends;
    const int count = int(ends.size());
    if (count < 2) {
        refuse("--pairs needs two hosts, but all ranks are on " + ends[0].name +
               "; add hosts, or --per-rank");
    }
    for (int sum = 0; sum < count; ++sum) {
        std::vector<Link> links = disjoint_links(count, sum);
        if (links.empty()) continue;
        measure_together(ends, links, options.seconds);
        fabric.links.insert(fabric.links.end(), links.begin(), links.end());
        report_progress("Tested", fabric.links.size(), ends.size() * (ends.size() - 1) / 2);
    }
    std::ranges::sort(fabric.links, {},
                      [](const Link& link) { return std::pair(link.first, link.second); });
    find_typical_link(fabric);
    mark_slow_links(fabric, options.slow_factor);
    retest_slow_links(fabric, options.seconds);
    mark_slow_links(fabric, options.slow_factor);
    return fabric;
}

}  // namespace openib::perftest
