#include "opal/mca/common/openib/summary.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "btl_openib/base/text.h"

namespace openib {
namespace {

using Json = nlohmann::ordered_json;
using Hints = std::vector<const char*>;

// Below this many events a rate says little.
constexpr uint64_t kEnoughToJudge = 100;

std::string bytes(uint64_t count) {
    if (count < 1024) return fmt::format("{} B", count);
    auto scaled = static_cast<double>(count) / 1024;
    const char* prefix = "KMGTPE";
    for (; scaled >= 1024; ++prefix) scaled /= 1024;
    return fmt::format("{:.1f} {}iB", scaled, *prefix);
}

// The last counter is shared by all further ports.
std::string ports_line(Counters counters, const Card& card) {
    if (card.ports.empty()) return "ports: none";
    std::string line = "ports:";
    for (size_t port = 0; port < card.ports.size(); ++port) {
        line += " " + printable(card.ports[port].name);
        if (port + 1 == card.ports.size()) {
            line += " " + bytes(counters.rail_bytes(port));
        } else if (port + 1 < kMaxRails) {
            line += " " + bytes(counters.rail_bytes(port)) + ",";
        } else {
            line += " and";
        }
    }
    return line;
}

std::string cache_line(const Counters& counters) {
    const uint64_t lookups = counters.cache_hits + counters.cache_misses;
    const std::string rate =
        lookups == 0 ? "unused"
                     : fmt::format("{}% hits of {}", counters.cache_hits * 100 / lookups, lookups);
    return fmt::format("registration cache: {}, {} evictions; pinned {}, and {} for queues", rate,
                       counters.cache_evictions, bytes(counters.pinned_bytes),
                       bytes(counters.queue_bytes));
}

std::string cache_mode_line(const Settings& settings) {
    return "cache mode: " + settings.cache_mode.describe();
}

const char* cache_hint(const Counters& counters, const Settings& settings) {
    if (counters.registration_failures > 0) {
        return "some buffers could not be registered and were copied; raise the memlock limit "
               "(ulimit -l)";
    }
    if (counters.cache_misses < std::max(kEnoughToJudge, counters.cache_hits)) return nullptr;
    if (!settings.engine.cache_registrations) {
        return "every large message paid for a registration; turn on "
               "btl_openib_cache_registrations and mpi_leave_pinned";
    }
    if (settings.cache_mode.kind == CacheMode::kOwnMemory) {
        return "most large messages paid for a registration; allow userfaultfd, or take their "
               "buffers from MPI_Alloc_mem";
    }
    if (counters.cache_evictions * 2 < counters.cache_misses) {
        return "few registrations were reused: the program frees its buffers, or they lie in "
               "shared memory or a mapped file";
    }
    return settings.engine.max_cached_bytes != 0
               ? "the registration cache was too small; raise btl_openib_max_cached_bytes"
               : "the registration cache was too small; raise the memlock limit (ulimit -l)";
}

const char* ring_hint(const Counters& counters, const Settings& settings) {
    const Config& config = settings.engine;
    constexpr uint64_t kSmallMessage = 256;
    const bool small_sends_dominate =
        counters.send_messages >= 10 * std::max(kEnoughToJudge, counters.ring_messages) &&
        counters.send_bytes < kSmallMessage * counters.send_messages;
    if (!small_sends_dominate) return nullptr;
    if (!config.use_rings.value_or(true)) {
        return "small messages are faster with btl_openib_use_eager_rdma 1";
    }
    if (counters.connections <= config.max_rings) return nullptr;
    return "most small messages went to peers without a ring; raise btl_openib_max_eager_rdma";
}

const char* stall_hint(const Counters& counters, const Settings& /*settings*/) {
    const uint64_t messages = counters.send_messages + counters.ring_messages;
    if (counters.credit_stalls < std::max(kEnoughToJudge, messages / 10)) return nullptr;
    return "sends often waited for the receiver; a larger count in btl_openib_receive_queues "
           "lets more be in flight";
}

const char* parking_hint(const Counters& counters, const Settings& /*settings*/) {
    if (counters.parkings < std::max(kEnoughToJudge, 4 * counters.peers)) return nullptr;
    return "links were closed and opened again many times; raise btl_openib_max_links";
}

const char* overdraft_hint(const Counters& counters, const Settings& /*settings*/) {
    if (counters.budget_overdrafts == 0) return nullptr;
    return "unexpected messages exceeded mtl_openib_unexpected_limit; receives that are posted "
           "earlier would save memory";
}

const char* failure_hint(const Counters& counters, const Settings& /*settings*/) {
    if (counters.failovers == 0) return nullptr;
    return "a link failed during the job; check the ports with openib_info, and leave out a bad "
           "one with btl_openib_if_exclude";
}

Hints hints_for(const Counters& counters, const Settings& settings, const Transport& transport) {
    Hints hints;
    if (!transport.hint.empty()) hints.push_back(transport.hint.c_str());
    for (const auto advise :
         {cache_hint, ring_hint, stall_hint, parking_hint, overdraft_hint, failure_hint}) {
        if (const char* hint = advise(counters, settings)) hints.push_back(hint);
    }
    return hints;
}

// "1-3,7", for peers in order. Those of other jobs are only counted.
std::string rank_ranges(const RankSummary& rank, PeerState state) {
    constexpr size_t kMostRanges = 8;
    std::vector<std::pair<uint32_t, uint32_t>> ranges;
    for (const PeerSummary& peer : rank.peers) {
        if (peer.state != state || peer.name.job != rank.name.job) continue;
        if (ranges.empty() || ranges.back().second + 1 != peer.name.rank)
            ranges.emplace_back(peer.name.rank, 0);
        ranges.back().second = peer.name.rank;
    }
    std::string text;
    for (size_t at = 0; at < std::min(ranges.size(), kMostRanges); ++at) {
        const auto [first, last] = ranges[at];
        text += fmt::format("{}{}", at == 0 ? "" : ",", first);
        if (last != first) text += fmt::format("-{}", last);
    }
    return ranges.size() > kMostRanges ? text + ",..." : text;
}

std::string peers_line(const RankSummary& rank) {
    std::vector<std::string> parts;
    for (const auto& [state, phrase] : {std::pair{PeerState::kWithRing, "with a ring"},
                                        {PeerState::kLinked, "linked"},
                                        {PeerState::kOnDatagrams, "on datagrams"},
                                        {PeerState::kKnown, "only known"}}) {
        const std::string ranks = rank_ranges(rank, state);
        parts.push_back(fmt::format("{} {}{}",
                                    std::ranges::count(rank.peers, state, &PeerSummary::state),
                                    phrase, ranks.empty() ? "" : " (" + ranks + ")"));
    }
    return fmt::format("peers: {}; link cap {}", fmt::join(parts, ", "), rank.counters.link_cap);
}

// "parkings by peer: rank 7 (12), rank 2 (3)", the highest first; empty if there were none.
std::string highest_peers(const RankSummary& rank, const char* what, uint32_t PeerSummary::*count) {
    constexpr size_t kMostNamed = 8;
    std::vector<PeerSummary> peers = rank.peers;
    std::erase_if(peers, [&](const PeerSummary& peer) { return peer.*count == 0; });
    if (peers.empty()) return "";
    std::ranges::stable_sort(peers, std::greater(), count);
    std::vector<std::string> parts;
    for (const PeerSummary& peer : std::span(peers).first(std::min(peers.size(), kMostNamed))) {
        const bool own_job = peer.name.job == rank.name.job;
        parts.push_back(fmt::format("rank {}{} ({})", peer.name.rank,
                                    own_job ? "" : fmt::format(" of job {:#x}", peer.name.job),
                                    peer.*count));
    }
    if (peers.size() > kMostNamed)
        parts.push_back(fmt::format("{} more", peers.size() - kMostNamed));
    return fmt::format("{} by peer: {}", what, fmt::join(parts, ", "));
}

std::string lines_of(const std::string& host, const std::string& who, const Transport& transport,
                     const Counters& counters, std::string ports, std::string peers,
                     const Hints& hints, std::initializer_list<std::string> details = {}) {
    std::vector<std::string> lines{
        "transport: " + transport.description,
        std::move(ports),
        fmt::format("ring {} ({}), send {} ({}), datagram {} ({}), put {} ({}), get {} ({}), "
                    "atomics {} ({} in software)",
                    counters.ring_messages, bytes(counters.ring_bytes), counters.send_messages,
                    bytes(counters.send_bytes), counters.datagram_messages,
                    bytes(counters.datagram_bytes), counters.put_messages,
                    bytes(counters.put_bytes), counters.get_messages, bytes(counters.get_bytes),
                    counters.atomics + counters.software_atomics, counters.software_atomics),
        cache_line(counters),
        std::move(peers),
        fmt::format(
            "connections {}, credit stalls {}, failovers {}, parkings {}, retransmissions {}",
            counters.connections, counters.credit_stalls, counters.failovers, counters.parkings,
            counters.retransmissions)};
    if (counters.budget_overdrafts != 0)
        lines.back() += fmt::format(", budget overdrafts {}", counters.budget_overdrafts);
    std::ranges::remove_copy(details, std::back_inserter(lines), "");
    for (const char* hint : hints) lines.push_back(fmt::format("hint: {}", hint));
    std::string text;
    for (const std::string& line : lines)
        text += fmt::format("openib: {}: {}: {}\n", printable(host), who, line);
    return text;
}

std::string json_line(Json object, const Counters& counters, const Hints& hints) {
    for (const CounterField& field : kCounterFields)
        object["counters"][field.name] = counters.*field.member;
    object["hints"] = hints;
    return object.dump(-1, ' ', true, Json::error_handler_t::replace) + '\n';
}

// Every rank of a large job could list every other, so the least remarkable are left out.
Json peer_list(std::vector<PeerSummary> peers) {
    constexpr size_t kMostListed = 256;
    std::ranges::stable_sort(peers, std::greater(), [](const PeerSummary& peer) {
        return std::pair(uint64_t{peer.parkings} + peer.retransmissions, peer.state);
    });
    Json list = Json::array();
    for (const PeerSummary& peer : std::span(peers).first(std::min(peers.size(), kMostListed))) {
        list.push_back({{"job", peer.name.job},
                        {"rank", peer.name.rank},
                        {"state", kPeerStateNames.at(static_cast<size_t>(peer.state))},
                        {"parkings", peer.parkings},
                        {"retransmissions", peer.retransmissions}});
    }
    return list;
}

std::string json_of(const RankSummary& rank, const Settings& settings) {
    Json object = {{"summary", "rank"},
                   {"job", rank.name.job},
                   {"rank", rank.name.rank},
                   {"host", rank.card.host},
                   {"transport", transport_as<Json>(rank.transport)},
                   {"ports", Json::array()}};
    for (const CardPort& port : rank.card.ports) object["ports"].push_back(port.name);
    for (size_t state = 0; state < kPeerStateNames.size(); ++state) {
        object["peers"][kPeerStateNames.at(state)] =
            std::ranges::count(rank.peers, static_cast<PeerState>(state), &PeerSummary::state);
    }
    object["cache_mode"] = settings.cache_mode.name();
    object["cache_obstacle"] = settings.cache_mode.obstacle;
    object["peer_list"] = peer_list(rank.peers);
    return json_line(std::move(object), rank.counters,
                     hints_for(rank.counters, settings, rank.transport));
}

}  // namespace

std::string format_summary(RankSummary rank, const Settings& settings) {
    if (settings.summary == Summary::kTotal) return "";
    std::ranges::sort(rank.peers, {}, [](const PeerSummary& peer) { return peer.name.key(); });
    if (settings.summary == Summary::kJson) return json_of(rank, settings);
    return lines_of(
        rank.card.host, fmt::format("rank {}", rank.name.rank), rank.transport, rank.counters,
        ports_line(rank.counters, rank.card), peers_line(rank),
        hints_for(rank.counters, settings, rank.transport),
        {cache_mode_line(settings), highest_peers(rank, "parkings", &PeerSummary::parkings),
         highest_peers(rank, "retransmissions", &PeerSummary::retransmissions)});
}

std::string format_summary(const JobSummary& job, const Settings& settings) {
    const Counters& sum = job.counters;
    // The hints judge one rank, so they are given the average one.
    Counters mean;
    for (const CounterField& field : kCounterFields)
        mean.*field.member = (sum.*field.member + job.ranks_counted - 1) / job.ranks_counted;
    const Hints hints = hints_for(mean, settings, job.transport);
    if (settings.summary == Summary::kJson) {
        return json_line({{"summary", "job"},
                          {"job", job.job},
                          {"size", job.size},
                          {"ranks_counted", job.ranks_counted},
                          {"transport", transport_as<Json>(job.transport)}},
                         sum, hints);
    }
    const std::string who = job.ranks_counted == job.size
                                ? fmt::format("all {} ranks", job.size)
                                : fmt::format("{} of {} ranks", job.ranks_counted, job.size);
    return lines_of(
        job.host, who, job.transport, sum,
        fmt::format("ports: first {}, second {}, third {}, others {}", bytes(sum.rail0_bytes),
                    bytes(sum.rail1_bytes), bytes(sum.rail2_bytes), bytes(sum.rail3_bytes)),
        fmt::format("peers: {}, of which {} linked, {} with a ring, {} on datagrams", sum.peers,
                    sum.linked_peers, sum.rings, sum.datagram_peers),
        hints, {cache_mode_line(settings)});
}

}  // namespace openib
