#include "contrib/bench/perftest/pairs.h"

#include <algorithm>
#include <array>
#include <map>
#include <span>

#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/slow_links.h"
#include "contrib/bench/perftest/terminal.h"
#include "contrib/bench/perftest/two_sided.h"

namespace openib::perftest {
namespace {

constexpr size_t kLatencySize = 8;
constexpr size_t kBandwidthSize = size_t{1} << 20;

struct End {
    std::string name;
    int rank;
};

// The lowest rank of each host, or every rank.
std::vector<End> find_ends(bool per_rank) {
    using Name = std::array<char, MPI_MAX_PROCESSOR_NAME>;
    std::vector<Name> hosts(size_of(MPI_COMM_WORLD));
    Name own{};
    host_name().copy(own.data(), own.size() - 1);
    MPI_Allgather(&own, sizeof own, MPI_CHAR, hosts.data(), sizeof own, MPI_CHAR, MPI_COMM_WORLD);

    std::vector<End> ends;
    std::map<std::string, int> ranks_on;
    for (int rank = 0; rank < int(hosts.size()); ++rank) {
        const std::string host = hosts[rank].data();
        if (per_rank) {
            ends.push_back({host + ":" + std::to_string(rank), rank});
        } else if (ranks_on[host]++ == 0) {
            ends.push_back({host, rank});
        }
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
    const int rank = rank_in(MPI_COMM_WORLD);
    std::vector<double> figures(2 * links.size());
    for (size_t i = 0; i < links.size(); ++i) {
        const int first = ends[links[i].first].rank;
        const int second = ends[links[i].second].rank;
        if (rank != first && rank != second) continue;
        const int other = rank == first ? second : first;
        const Partner forth{MPI_COMM_WORLD, other, other, rank == first};
        const Partner back{MPI_COMM_WORLD, other, other, rank == second};
        figures[2 * i] = measure_latency(forth, kLatencySize, seconds);
        const double bandwidth = measure_bandwidth(forth, kBandwidthSize, seconds);
        figures[2 * i + 1] = std::min(bandwidth, measure_bandwidth(back, kBandwidthSize, seconds));
    }
    rest_until_all_arrive(MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, figures.data(), int(figures.size()), MPI_DOUBLE, MPI_MAX,
                  MPI_COMM_WORLD);
    for (size_t i = 0; i < links.size(); ++i) {
        links[i].latency = figures[2 * i];
        links[i].bandwidth = figures[2 * i + 1];
    }
}

void report_progress(const char* activity, size_t done, size_t total) {
    if (rank_in(MPI_COMM_WORLD) == 0) print_progress(activity, done, total);
}

// A link may only have looked slow beside the others' traffic, so it gets a second try alone.
void retest_slow_links(const std::vector<End>& ends, Fabric& fabric, double seconds) {
    const auto suspects = size_t(std::ranges::count_if(fabric.links, &Link::slow));
    size_t done = 0;
    for (Link& link : fabric.links) {
        if (!link.slow) continue;
        Link alone = link;
        measure_together(ends, {&alone, 1}, seconds);
        link.latency = std::min(link.latency, alone.latency);
        link.bandwidth = std::max(link.bandwidth, alone.bandwidth);
        report_progress("Retested", ++done, suspects);
    }
}

}  // namespace

Fabric measure_pairs(const Options& options) {
    const std::vector<End> ends = find_ends(options.per_rank);
    const int count = int(ends.size());
    if (count < 2) {
        refuse("--pairs needs two hosts, but all ranks are on " + ends[0].name +
               "; add hosts, or --per-rank");
    }
    Fabric fabric;
    for (const End& end : ends) fabric.ends.push_back(end.name);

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
    retest_slow_links(ends, fabric, options.seconds);
    mark_slow_links(fabric, options.slow_factor);
    return fabric;
}

}  // namespace openib::perftest
