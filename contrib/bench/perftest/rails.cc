#include "contrib/bench/perftest/rails.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "contrib/bench/perftest/transport.h"
#include "contrib/bench/perftest/two_sided.h"

namespace openib::perftest {
namespace {

constexpr size_t kLatencySize = 8;
constexpr size_t kBandwidthSize = size_t{1} << 20;
constexpr double kSecondsForRailsToConnect = 4;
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
void connect_rails(const Partner& partner, const End& first, const End& second, Link& link) {
    const double deadline = MPI_Wtime() + kSecondsForRailsToConnect;
    for (bool over = false; !over;) {
        measure_bandwidth(partner, kBandwidthSize, kSecondsBetweenLooks);
        if (partner.i_lead) {
            link.rail_count = 0;
            add_connected_rails(first, second, link);
            add_dead_rails(first, second, link);
        }
        const bool all_there = std::ranges::count(link.rails(), Rail::kDead, &Rail::state) == 0;
        over = leaders_value(partner, double(all_there || MPI_Wtime() > deadline)) != 0;
    }
}

// Each end counts, by its own port, the bytes that it has asked its adapters to move. The more
// uneven end is kept: in a sum, the many bytes of a sound direction would hide a slow one.
void share_out(const Partner& partner, const EngineView& before, Link& link) {
    std::array<double, kMostRails> own = view_engine(partner.world_rank).port_bytes;
    std::array<double, kMostRails> theirs{};
    for (size_t port = 0; port < kMostRails; ++port) own.at(port) -= before.port_bytes.at(port);
    MPI_Sendrecv(own.data(), kMostRails, MPI_DOUBLE, partner.rank, 0, theirs.data(), kMostRails,
                 MPI_DOUBLE, partner.rank, 0, partner.comm, MPI_STATUS_IGNORE);
    const auto bytes_of = [&](const auto& counted, const Rail& rail, int Rail::*port) {
        const auto counter = [&](const Rail& of) {
            return std::min<size_t>(of.*port, kMostRails - 1);
        };
        const auto sharers = std::ranges::count_if(link.rails(), [&](const Rail& other) {
            return other.state != Rail::kDead && counter(other) == counter(rail);
        });
        return counted.at(counter(rail)) / double(sharers);
    };
    double least = 1;
    for (const auto& [counted, port] :
         {std::pair(own, &Rail::first_port), std::pair(theirs, &Rail::second_port)}) {
        const double all = std::reduce(counted.begin(), counted.end());
        if (all == 0) continue;
        Link seen = link;
        double smallest = 1;
        for (Rail& rail : seen.rails()) {
            if (rail.state == Rail::kDead) continue;
            rail.share = bytes_of(counted, rail, port) / all;
            smallest = std::min(smallest, rail.share);
        }
        if (smallest > least) continue;
        least = smallest;
        link = seen;
    }
}

}  // namespace

void measure_link(const Partner& partner, const std::vector<End>& ends, double seconds,
                  Link& link) {
    const End& first = ends[link.first];
    const End& second = ends[link.second];
    const int64_t sent_before = view_engine(partner.world_rank).sent_to_peer;
    link.latency = measure_latency(partner, kLatencySize, seconds);
    const bool engine_sent = view_engine(partner.world_rank).sent_to_peer != sent_before;
    link.over_openib = leaders_value(partner, double(engine_sent)) != 0;
    if (link.over_openib) connect_rails(partner, first, second, link);

    const EngineView before = view_engine(partner.world_rank);
    Partner back = partner;
    back.i_lead = !partner.i_lead;
    const double forth = measure_bandwidth(partner, kBandwidthSize, seconds);
    link.bandwidth = std::min(forth, measure_bandwidth(back, kBandwidthSize, seconds));
    if (link.over_openib) share_out(partner, before, link);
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
    for (const End& end : fabric.ends) ++ends_with[end.active_ports()];
    return std::ranges::max_element(ends_with, {}, [](const auto& entry) { return entry.second; })
        ->first;
}

bool is_healthy(const Fabric& fabric) {
    const int usual = usual_port_count(fabric);
    return std::ranges::all_of(fabric.ends,
                               [&](const End& end) { return end.active_ports() >= usual; }) &&
           std::ranges::all_of(fabric.links, [](const Link& link) {
               return link.over_openib && !link.slow && !link.has_rail(Rail::kDead) &&
                      !link.has_rail(Rail::kSlow);
           });
}

}  // namespace openib::perftest
