#include "contrib/bench/perftest/pairs.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "contrib/bench/perftest/exchange.h"
#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/rails.h"
#include "contrib/bench/perftest/retest.h"
#include "contrib/bench/perftest/slow_links.h"
#include "contrib/bench/perftest/terminal.h"
#include "contrib/bench/perftest/transport.h"

namespace openib::perftest {

// NOLINTBEGIN(misc-use-internal-linkage): found by nlohmann::json
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Port, name, link_layer, megabits, active)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(End, name, host, rank, layer, other_transport, has_other_network,
                                   max_rails, ports)
// NOLINTEND(misc-use-internal-linkage)

namespace {

End own_end() {
    const EngineView engine = view_engine(MPI_PROC_NULL);
    const OtherComponents& others = other_components();
    return {.name = host_name(),
            .host = host_name(),
            .rank = rank_in(MPI_COMM_WORLD),
            .layer = find_transport().layer,
            .other_transport = others.transport.description,
            .has_other_network = others.reach_other_hosts,
            .max_rails = engine.max_rails,
            .ports = engine.ports};
}

// The lowest rank of each host, or every rank.
std::vector<End> find_ends(bool per_rank) {
    std::vector<int> all(size_of(MPI_COMM_WORLD));
    std::iota(all.begin(), all.end(), 0);
    std::vector<End> ends;
    std::set<std::string> names;
    for (const Packed& packed : exchange(nlohmann::json::to_msgpack(own_end()), all)) {
        End end = nlohmann::json::from_msgpack(packed);
        if (per_rank) end.name += ":" + std::to_string(end.rank);
        if (names.insert(end.name).second) ends.push_back(std::move(end));
    }
    return ends;
}

// Each end works through its own links. Rank 0 gathers them, and picks those to test again.
class PairTest {
public:
    explicit PairTest(const Options& options)
        : options_(options), fabric_{.ends = find_ends(options.per_rank)} {
        for (const End& end : fabric_.ends) {
            if (end.rank == rank_) own_ = int(end_ranks_.size());
            end_ranks_.push_back(end.rank);
        }
        if (fabric_.ends.size() < 2) {
            refuse("--pairs needs two hosts, but all ranks are on " + fabric_.ends[0].name +
                   "; add hosts, or --per-rank");
        }
    }

    Fabric run() && {
        fabric_.links = gather(measure_all(try_paths()));
        std::ranges::sort(fabric_.links, {}, &Link::ends);
        find_typical_link(fabric_);
        mark_slow_links(fabric_, options_.slow_factor);
        retest_suspects();
        mark_slow_links(fabric_, options_.slow_factor);
        return std::move(fabric_);
    }

private:
    int end_count() const { return int(fabric_.ends.size()); }

    Partner partner_on(const Link& link) const {
        const int other = end_ranks_[own_ == link.first ? link.second : link.first];
        return {MPI_COMM_WORLD, other, other, own_ == link.first};
    }

    // Only rank 0 gets them.
    std::vector<Link> gather(const std::vector<Link>& led) const {
        std::vector<Link> links;
        for (const Packed& part : exchange(pack(led), rank_ == 0 ? end_ranks_ : std::vector<int>()))
            std::ranges::copy(unpack<Link>(part), std::back_inserter(links));
        return links;
    }

    void report_progress(const char* activity, size_t done, size_t total) const {
        if (rank_ == 0) print_progress(activity, done, total);
    }

    // How openib does between this end and each other, by the worse of the two ends' findings.
    std::vector<PathTest> try_paths() const {
        std::vector<PathTest> paths(end_count(), PathTest::kNoPath);
        std::vector<int> tried;
        std::vector<int> ranks;
        for (int end = 0; own_ >= 0 && end < end_count(); ++end) {
            const End& here = fabric_.ends[own_];
            const End& there = fabric_.ends[end];
            if (here.host == there.host) {
                paths[end] = PathTest::kWorks;
            } else if (here.uses_openib() && there.uses_openib()) {
                tried.push_back(end);
                ranks.push_back(there.rank);
            }
        }
        const std::vector<PathTest> results = try_openib_paths(ranks);
        for (size_t at = 0; at < tried.size(); ++at) paths[tried[at]] = results[at];
        const std::vector<Packed> theirs = exchange(pack(paths), ranks);
        for (size_t at = 0; at < tried.size(); ++at)
            paths[tried[at]] = std::max(results[at], unpack<PathTest>(theirs[at]).at(own_));
        return paths;
    }

    // Open MPI falls back on another network only where openib knows from the start of no path.
    bool falls_back(const Link& link) const {
        return link.path == PathTest::kNoPath && fabric_.ends[link.first].has_other_network &&
               fabric_.ends[link.second].has_other_network;
    }

    // In each step, the ends that add up to its number are paired: no two links share an end, and
    // the steps give every link once. Returns the links that this end has led.
    std::vector<Link> measure_all(const std::vector<PathTest>& paths) const {
        const int count = end_count();
        std::vector<Link> led;
        size_t done = 0;
        for (int step = 0; step < count; ++step) {
            const int other = (step - own_ + count) % count;
            if (own_ >= 0 && other != own_) {
                Link link{.first = std::min(own_, other),
                          .second = std::max(own_, other),
                          .path = paths[other]};
                if (falls_back(link)) link.path = PathTest::kWorks;
                if (link.works()) measure_link(partner_on(link), fabric_.ends, options_, link);
                if (link.first == own_) led.push_back(link);
            }
            await_all_ranks();
            // With an even count, two ends sit out each even step.
            const size_t links = count / 2 - int(count % 2 == 0 && step % 2 == 0);
            if (links != 0)
                report_progress("Tested", done += links, size_t(count) * (count - 1) / 2);
        }
        return led;
    }

    // Rank 0's links are tested one at a time, and it gets them back.
    template <class Test>
    std::vector<Link> test_alone(std::vector<Link> links, const char* activity, Test test) {
        links = unpack<Link>(exchange(pack(links), {0}).front());
        if (links.empty()) return {};
        std::vector<Link> led;
        size_t done = 0;
        for (Link& link : links) {
            if (link.first == own_ || link.second == own_) test(partner_on(link), link);
            if (link.first == own_) led.push_back(link);
            await_all_ranks();
            if (activity) report_progress(activity, ++done, links.size());
        }
        return gather(led);
    }

    // A link may only have looked bad beside the others' traffic, or beside other work on its
    // hosts.
    void retest_suspects() {
        const auto typical = unpack<double>(exchange(
            pack(std::vector{fabric_.typical_latency, fabric_.typical_bandwidth}), {0})[0]);
        fabric_.typical_latency = typical.at(0);
        fabric_.typical_bandwidth = typical.at(1);
        std::vector<Link> suspects;
        std::ranges::copy_if(fabric_.links, std::back_inserter(suspects),
                             [](const Link& link) { return link.slow || link.has_bad_rail(); });
        const auto retest = [this](const Partner& partner, Link& link) {
            retest_link(partner, fabric_, options_, link);
        };
        bool is_in_doubt = false;
        for (const Link& link : test_alone(suspects, "Retested", retest)) {
            *std::ranges::lower_bound(fabric_.links, link.ends(), {}, &Link::ends) = link;
            is_in_doubt = is_in_doubt ||
                          (link.was_disturbed && slowdown(fabric_, link) >= options_.slow_factor);
        }
        // The load may have risen since the typical figures were taken.
        std::vector<Link> control;
        if (is_in_doubt) control.push_back(best_link(fabric_));
        const auto remeasure = [this](const Partner& partner, Link& link) {
            remeasure_link(partner, options_, link);
        };
        for (const Link& link : test_alone(control, nullptr, remeasure)) {
            fabric_.typical_latency = std::max(fabric_.typical_latency, link.latency);
            fabric_.typical_bandwidth = std::min(fabric_.typical_bandwidth, link.bandwidth);
        }
    }

    const Options& options_;
    const int rank_ = rank_in(MPI_COMM_WORLD);
    Fabric fabric_;  // only rank 0's has links
    std::vector<int> end_ranks_;
    int own_ = -1;  // this rank's index among the ends, if it is one
};

}  // namespace

void prepare_for_pairs() {
    const auto prefer = [](const char* variable, const char* value) {
        setenv(variable, value, /*replace=*/0);
    };
    // A further rail is made only while the engine has links to spare, so finished ones must go.
    prefer("OMPI_MCA_btl_openib_idle_link_timeout", "2");
    prefer("OMPI_MCA_btl_openib_use_datagrams", "0");
    // Under the MTL, a host without a port would end the job in MPI_Init. The engine is the same.
    prefer("OMPI_MCA_mtl_openib_priority", "0");
    prefer("OMPI_MCA_btl_openib_reconnect_timeout", "15");
}

Fabric measure_pairs(const Options& options) { return PairTest(options).run(); }

}  // namespace openib::perftest
