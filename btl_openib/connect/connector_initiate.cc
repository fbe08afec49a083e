// Choosing a route and asking the peer for a link on it.
#include <algorithm>

#include "btl_openib/base/pace.h"
#include "btl_openib/connect/connector.h"

namespace openib {
namespace {

using namespace std::chrono_literals;

// A lesser carrier is for when the better one has plainly failed, not for when the peer is slow.
constexpr int kHeadStartsBeforeFallback = 5;
// Until a route that has worked has failed this often, no other address of its ports is tried.
constexpr uint8_t kFailuresForgiven = 2;
constexpr Duration kFirstResend = 20ms;
constexpr Duration kLongestBackOffForUnprovenRail = 60s;
constexpr Duration kNameServiceAttempt = 30s;
constexpr const char* kNoAnswer = "no answer to the handshake";

Duration doubled(Duration first, unsigned times, Duration longest) {
    return std::min(first * (1U << std::min(times, 16U)), longest);
}

bool same_addresses(const Path& one, const Path& other) {
    return one.local_port == other.local_port && one.remote_port == other.remote_port &&
           one.kind == other.kind && one.local_gid == other.local_gid &&
           one.remote_gid == other.remote_gid;
}

bool takes(const Link& link, const Route& route) {
    return same_addresses(link.path, route.path) && link.path.carrier == route.path.carrier;
}

bool under_way(const Link& link) { return link.state < Link::State::kReady; }

bool has_proven_twin(const Connection& connection, const Route& route) {
    return std::ranges::any_of(connection.routes, [&](const Route& twin) {
        return twin.proven && !twin.fallback && twin.failures <= kFailuresForgiven &&
               twin.path.local_port == route.path.local_port &&
               twin.path.remote_port == route.path.remote_port;
    });
}

// A card is published once. If we have left every partition on it, the peer has probably moved too.
std::vector<Path> likely_paths(const Card& ours, Card theirs, const FabricConfig& config) {
    std::vector<Path> paths = candidate_paths(ours, theirs, config);
    for (size_t port = 0; paths.empty() && port < ours.ports.size(); ++port) {
        for (CardPort& remote : theirs.ports) remote.pkeys = ours.ports[port].pkeys;
        paths = candidate_paths(ours, theirs, config);
    }
    return paths;
}

}  // namespace

void Connector::plan_routes(Connection& connection) {
    if (std::exchange(connection.routes_made_for, generation_) == generation_) return;
    const std::vector<Route> before = std::exchange(connection.routes, {});
    for (const Path& path : likely_paths(card_, *connection.card, config_.fabric)) {
        // The link to ourselves is there for atomics alone, so it must end at their adapter.
        if (connection.name == self_ && card_.atomic_device &&
            card_.ports[path.remote_port].device != card_.atomic_device)
            continue;
        const auto joins_the_same = [&](const Route& other) {
            return same_addresses(other.path, path);
        };
        Route route{path, std::ranges::any_of(connection.routes, joins_the_same)};
        const auto worked = [&](const Route& old) { return old.proven && joins_the_same(old); };
        const auto works = [&](const auto& link) {
            return link->was_ready && same_addresses(link->path, path);
        };
        route.proven =
            std::ranges::any_of(before, worked) || std::ranges::any_of(connection.links, works);
        connection.routes.push_back(route);
    }
}

bool Connector::mind_attempts(Connection& connection, Time now) {
    bool any = false;
    for (const auto& link : connection.links) {
        if (!under_way(*link)) continue;
        any = true;
        const bool snubbed = link->initiator && link->state == Link::State::kGreeting &&
                             now - link->greeted_at > config_.link_timeout;
        if (const auto refusal =
                link->carrier_state ? link->carrier_state->refusal() : std::nullopt) {
            link->fail(*refusal);
        } else if (snubbed || now - link->started > lifetime_of_attempt(link->path.carrier)) {
            link->fail(kNoAnswer);
        } else if (link->state == Link::State::kRequesting &&
                   link->path.carrier != CarrierKind::kRdmacm && now >= link->resend_at) {
            send_request(connection, *link, now);
        }
    }
    return any;
}

bool Connector::seek(Connection& connection, size_t wanted, Time now) {
    plan_routes(connection);
    const std::vector<Link*> rails = connection.rails();
    if (!rails.empty()) {
        connection.seeking_since.reset();
    } else if (!connection.seeking_since) {
        connection.seeking_since = now;
    }
    bool young_attempt = false;
    for (const auto& link : connection.links) {
        if (!under_way(*link)) continue;
        const auto clashes = [&](const Link* rail) { return share_a_port(rail->path, link->path); };
        if (std::ranges::none_of(rails, clashes)) {
            young_attempt = young_attempt || now - link->started < head_start(config_);
        } else if (link->state == Link::State::kRequesting) {
            link->fail({});
        }
    }
    if (rails.size() >= wanted) return false;
    if (young_attempt) return true;
    Route* route = next_route(connection, rails, now);
    if (route) attempt(connection, *route, now);
    return route != nullptr;
}

Route* Connector::next_route(Connection& connection, const std::vector<Link*>& rails, Time now) {
    const Duration pace = head_start(config_);
    const bool may_fall_back = connection.seeking_since &&
                               now - *connection.seeking_since > kHeadStartsBeforeFallback * pace;
    Route* best = nullptr;
    for (Route& route : connection.routes) {
        const Duration back_off =
            rails.empty() || route.proven
                ? doubled(pace / 100, route.failures, pace)
                : doubled(pace, route.failures, kLongestBackOffForUnprovenRail);
        if (route.failures != 0 && now - route.failed_at < back_off) continue;
        if (!route.proven && !may_fall_back && has_proven_twin(connection, route)) continue;
        if (!fabric_.ports[route.path.local_port].active || (route.fallback && !may_fall_back))
            continue;
        if (std::ranges::any_of(
                rails, [&](const Link* rail) { return share_a_port(rail->path, route.path); }))
            continue;
        if (std::ranges::any_of(connection.links, [&](const auto& link) {
                return link->initiator && link->qp && takes(*link, route);
            }))
            continue;
        if (!best || route.failures < best->failures) best = &route;
    }
    return best;
}

void Connector::attempt(Connection& connection, Route& route, Time now) {
    try {
        send_request(connection, add_link(connection, route.path, random_word(), true), now);
    } catch (const std::exception& error) {
        route.note_failure(now);
        connection.note_fault(route.path, error.what());
    }
}

void Connector::send_request(Connection& connection, Link& link, Time now) {
    const Handshake request = handshake_for(link, connection.name, connection.card->secret);
    if (link.path.carrier == CarrierKind::kRdmacm) {
        rdmacm_->request(link, request);
        return;
    }
    transmit(request, link, !connection.card->watches_name_service);
    // The name service loses nothing, but a peer whose port is down drops the request.
    link.resend_at =
        now + (link.path.carrier == CarrierKind::kDatagram
                   ? doubled(kFirstResend, link.requests_sent, config_.carriers.datagram_resend)
                   : doubled(head_start(config_), link.requests_sent, 4 * head_start(config_)));
    ++link.requests_sent;
}

void Connector::note_success(Connection& connection, const Link& link) {
    // The peer asks on a route once at a time, so it has given up what it asked before.
    for (const auto& earlier : connection.links) {
        if (earlier.get() == &link) break;
        if (!link.initiator && !earlier->initiator && earlier->state == Link::State::kGreeting &&
            earlier->path == link.path)
            earlier->fail({});
    }
    for (Route& route : connection.routes) {
        if (!takes(link, route)) continue;
        route.proven = true;
        route.failures = 0;
    }
}

void Connector::note_failure(Connection& connection, const Link& link, Time now) {
    if (link.cause.empty()) return;
    for (Route& route : connection.routes) {
        if (takes(link, route)) route.note_failure(now);
    }
    if (link.initiator || link.was_ready) connection.note_fault(link.path, link.cause);
}

void Connector::note_silence(Connection& connection) {
    for (const auto& link : connection.links) {
        if (under_way(*link)) connection.note_fault(link->path, kNoAnswer);
    }
}

Duration Connector::lifetime_of_attempt(CarrierKind carrier) const {
    const CarrierConfig& config = config_.carriers;
    if (carrier == CarrierKind::kDatagram) return config.datagram_resend * config.datagram_attempts;
    return carrier == CarrierKind::kRdmacm ? config.rdmacm_resolve_timeout : kNameServiceAttempt;
}

}  // namespace openib
