#include "opal/mca/common/openib/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

namespace openib {
namespace {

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
        line += " " + card.ports[port].name;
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

const char* cache_hint(const Counters& counters, const Config& config) {
    if (counters.registration_failures > 0) {
        return "some buffers could not be registered and were copied; raise the memlock limit "
               "(ulimit -l)";
    }
    if (counters.cache_misses < std::max(kEnoughToJudge, counters.cache_hits)) return nullptr;
    if (!config.cache_registrations) {
        return "every large message paid for a registration; turn on "
               "btl_openib_cache_registrations and mpi_leave_pinned";
    }
    if (counters.cache_evictions * 2 < counters.cache_misses) {
        return "few registrations were reused: the program frees its buffers, or a preloaded "
               "allocator or another transport hides released memory, which turns the cache off";
    }
    return config.max_cached_bytes != 0
               ? "the registration cache was too small; raise btl_openib_max_cached_bytes"
               : "the registration cache was too small; raise the memlock limit (ulimit -l)";
}

const char* ring_hint(const Counters& counters, const Config& config) {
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

const char* stall_hint(const Counters& counters, const Config& /*config*/) {
    const uint64_t messages = counters.send_messages + counters.ring_messages;
    if (counters.credit_stalls < std::max(kEnoughToJudge, messages / 10)) return nullptr;
    return "sends often waited for the receiver; a larger count in btl_openib_receive_queues "
           "lets more be in flight";
}

const char* parking_hint(const Counters& counters, const Config& /*config*/) {
    if (counters.parkings < std::max(kEnoughToJudge, 4 * counters.peers)) return nullptr;
    return "links were closed and opened again many times; raise btl_openib_max_links";
}

const char* failure_hint(const Counters& counters, const Config& /*config*/) {
    if (counters.failovers == 0) return nullptr;
    return "a link failed during the job; check the ports with openib_info, and leave out a bad "
           "one with btl_openib_if_exclude";
}

}  // namespace

std::string format_summary(const Counters& counters, const Card& card, const Settings& settings,
                           ProcessName self) {
    std::vector<std::string> lines{
        ports_line(counters, card),
        fmt::format(
            "ring {} ({}), send {} ({}), put {} ({}), get {} ({}), atomics {} ({} in software)",
            counters.ring_messages, bytes(counters.ring_bytes), counters.send_messages,
            bytes(counters.send_bytes), counters.put_messages, bytes(counters.put_bytes),
            counters.get_messages, bytes(counters.get_bytes),
            counters.atomics + counters.software_atomics, counters.software_atomics),
        cache_line(counters),
        fmt::format("connections {}, credit stalls {}, failovers {}", counters.connections,
                    counters.credit_stalls, counters.failovers),
        fmt::format("peers: {} on links (cap {}), {} on datagrams, {} with rings; parkings {}, "
                    "datagrams {} ({}), retransmissions {}",
                    counters.linked_peers, counters.link_cap, counters.datagram_peers,
                    counters.rings, counters.parkings, counters.datagram_messages,
                    bytes(counters.datagram_bytes), counters.retransmissions)};
    for (const auto advise : {cache_hint, ring_hint, stall_hint, parking_hint, failure_hint}) {
        if (const char* hint = advise(counters, settings.engine)) {
            lines.push_back(fmt::format("hint: {}", hint));
        }
    }
    std::string text;
    for (const std::string& line : lines) {
        text += fmt::format("openib: {}: rank {}: {}\n", card.host, self.rank, line);
    }
    return text;
}

}  // namespace openib
