#include "contrib/bench/perftest/rails.h"

#include <algorithm>
#include <limits>
#include <map>

#include "contrib/bench/perftest/transport.h"
#include "contrib/bench/perftest/two_sided.h"

namespace openib::perftest {
namespace {

constexpr size_t kLatencySize = 8;
constexpr size_t kBandwidthSize = size_t{1} << 20;

struct Effort {
    double seconds_to_connect;
    int rounds;
    double most_seconds;  // for the rounds in one direction
};
constexpr Effort kFirstTest{4, 5, 1};
constexpr Effort kSecondTest{1, 20, 3};

constexpr double kSecondsBetweenLooks = 0.005;
// The engine makes no rail of a port that is slower than this, beside the fastest.
constexpr int kLeastFraction = 4;

int index_of(const End& end, const std::string& name) {
    const auto found = std::ranges::find(end.ports, name, &Port::name);
    return found == end.ports.end() ? -1 : int(found - end.ports.begin());
}

bool are_free(const Link& link, int first_port, int second_port) {
    return std::ranges::none_of(link.rails(), [&](const Rail& rail) {
        return rail.first_port == first_port || rail.second_port == second_port;
    });
}

void add_connected_rails(const End& first, const End& second, Link& link) {
    for (const auto& ready : view_engine(second.rank).links_to_peer) {
        const int here = index_of(first, ready.port);
        const int there = index_of(second, ready.remote_port);
        if (here >= 0 && there >= 0 && link.rail_count < kMostRails && are_free(link, here, there))
            link.all_rails.at(link.rail_count++) = {here, there};
    }
}

// Pairs the ports that are left over at both ends, apart from stray Ethernet ports.
void add_dead_rails(const End& first, const End& second, Link& link) {
    const int fastest = std::ranges::max(first.ports, {}, &Port::megabits).megabits;
    const auto could_be_a_rail = [&](const Port& here, const Port& there) {
        const bool layer_is_used = std::ranges::any_of(link.rails(), [&](const Rail& rail) {
            return first.ports[rail.first_port].link_layer == here.link_layer;
        });
        return here.active && there.active && here.link_layer == there.link_layer &&
               (layer_is_used || here.link_layer == "InfiniBand") &&
               std::max(here.megabits, there.megabits) * kLeastFraction >= fastest;
    };
    const int most = std::min({first.max_rails, second.max_rails, int(kMostRails)});
    for (int here = 0; here < std::ssize(first.ports); ++here) {
        for (int there = 0; there < std::ssize(second.ports); ++there) {
            if (int(link.rail_count) < most && are_free(link, here, there) &&
                could_be_a_rail(first.ports[here], second.ports[there]))
                link.all_rails.at(link.rail_count++) = {here, there, Rail::kDead};
        }
    }
}

// The engine connects a further rail when large messages ask for it.
void connect_rails(const Partner& partner, const std::vector<End>& ends, const Effort& effort,
                   Link& link) {
    const double deadline = MPI_Wtime() + effort.seconds_to_connect;
    for (bool over = false; !over;) {
        measure_bandwidth(partner, kBandwidthSize, kSecondsBetweenLooks);
        if (partner.i_lead) {
            link.rail_count = 0;
            add_connected_rails(ends[link.first], ends[link.second], link);
            add_dead_rails(ends[link.first], ends[link.second], link);
        }
        over = leaders_value(partner,
                             double(!link.has_rail(Rail::kDead) || MPI_Wtime() > deadline)) != 0;
    }
    if (partner.i_lead) {
        MPI_Send(&link, sizeof link, MPI_BYTE, partner.rank, 0, partner.comm);
    } else {
        MPI_Recv(&link, sizeof link, MPI_BYTE, partner.rank, 0, partner.comm, MPI_STATUS_IGNORE);
    }
}

// The rails take turns, so that all meet the same load. Load only ever slows a burst, so a rail is
// slow only if even its best is far below another's median.
void time_rails_alone(const Partner& partner, double slow_factor, const Effort& effort,
                      Link& link) {
    std::vector<Rail*> live;
    for (Rail& rail : link.rails())
        if (rail.state != Rail::kDead) live.push_back(&rail);
    for (Rail* rail : live)
        rail->bandwidth = live.size() == 1 ? link.bandwidth : std::numeric_limits<double>::max();
    if (live.size() < 2) return;
    const auto select = [&](size_t rail) {
        use_only_port(partner.i_lead ? live[rail]->first_port : live[rail]->second_port);
    };
    for (const Partner& direction : {partner, reversed(partner)}) {
        auto bursts = measure_bursts_in_turn(direction, kBandwidthSize, live.size(), effort.rounds,
                                             effort.most_seconds, select);
        double best_median = 0;
        for (std::vector<double>& figures : bursts) {
            std::ranges::sort(figures);
            best_median = std::max(best_median, figures[figures.size() / 2]);
        }
        for (size_t at = 0; at < live.size(); ++at) {
            Rail& rail = *live[at];
            rail.bandwidth = std::min(rail.bandwidth, bursts[at].back());
            rail.slowdown = std::max(rail.slowdown, best_median / bursts[at].back());
            if (rail.slowdown >= slow_factor) rail.state = Rail::kSlow;
        }
    }
    use_only_port(-1);
}

}  // namespace

double link_latency(const Partner& partner, double seconds) {
    return measure_latency(partner, kLatencySize, seconds);
}

double link_bandwidth(const Partner& partner, double seconds) {
    const double forth = measure_bandwidth(partner, kBandwidthSize, seconds);
    return std::min(forth, measure_bandwidth(reversed(partner), kBandwidthSize, seconds));
}

void measure_link(const Partner& partner, const std::vector<End>& ends, const Options& options,
                  Link& link) {
    const int64_t sent_before = view_engine(partner.world_rank).sent_to_peer;
    link.latency = link_latency(partner, options.seconds);
    const bool engine_sent = view_engine(partner.world_rank).sent_to_peer != sent_before;
    link.over_openib = leaders_value(partner, double(engine_sent)) != 0;
    if (link.over_openib) connect_rails(partner, ends, kFirstTest, link);
    link.bandwidth = link_bandwidth(partner, options.seconds);
    time_rails_alone(partner, options.slow_factor, kFirstTest, link);
}

void retest_rails(const Partner& partner, const std::vector<End>& ends, double slow_factor,
                  Link& link) {
    const Link before = link;
    // Its links may have been closed as idle, and a rail that has worked gets its full time again.
    Effort effort = kSecondTest;
    if (!link.has_rail(Rail::kDead)) effort.seconds_to_connect = kFirstTest.seconds_to_connect;
    connect_rails(partner, ends, effort, link);
    time_rails_alone(partner, slow_factor, effort, link);
    for (Rail& rail : link.rails()) {
        for (const Rail& earlier : before.rails()) {
            if (earlier.state == Rail::kSound && rail.state != Rail::kSound &&
                earlier.first_port == rail.first_port && earlier.second_port == rail.second_port)
                rail = earlier;
        }
    }
}

std::vector<std::pair<int, int>> find_bad_ports(const Fabric& fabric) {
    struct Record {
        int rails = 0;
        int bad = 0;
    };
    std::map<std::pair<int, int>, Record> records;
    for (const Link& link : fabric.links) {
        for (const Rail& rail : link.rails()) {
            for (const auto& port : {std::pair(link.first, rail.first_port),
                                     std::pair(link.second, rail.second_port)}) {
                ++records[port].rails;
                records[port].bad += int(rail.state != Rail::kSound);
            }
        }
    }
    std::vector<std::pair<int, int>> ports;
    for (const auto& [port, record] : records) {
        if (record.bad >= 2 && record.bad == record.rails) ports.push_back(port);
    }
    return ports;
}

int usual_port_count(const Fabric& fabric) {
    std::map<int, int, std::greater<>> ends_with;
    for (const End& end : fabric.ends) ends_with[end.active_ports()] += end.active_ports() != 0;
    return std::ranges::max_element(ends_with, {}, [](const auto& entry) { return entry.second; })
        ->first;
}

bool lacks_any_port(const End& end, int usual_ports) {
    return end.active_ports() == 0 && (usual_ports != 0 || !end.has_other_network);
}

bool is_healthy(const Fabric& fabric) {
    const int usual = usual_port_count(fabric);
    return std::ranges::all_of(fabric.ends,
                               [&](const End& end) { return end.active_ports() >= usual; }) &&
           std::ranges::all_of(fabric.links, [](const Link& link) {
               return link.over_openib && !link.slow && !link.has_bad_rail();
           });
}

}  // namespace openib::perftest
