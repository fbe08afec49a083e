// Choosing a route and asking the peer for a link on it.
#include <algorithm>

#include "btl_openib/connect/connector.h"

namespace openib {
namespace {

using namespace std::chrono_literals;

// An attempt has this long to itself; then the next route is tried beside it.
constexpr Duration kHeadStart = 1s;
// A lesser carrier is for when the better one has plainly failed, not for when the peer is slow.
constexpr Duration kFallbackDelay = 5s;
constexpr Duration kFirstResend = 20ms;
constexpr Duration kFirstBackOff = 10ms;
constexpr Duration kLongestBackOff = 1s;
constexpr Duration kLongestBackOffForUnprovenRail = 60s;
constexpr Duration kNameServiceAttempt = 30s;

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

}  // namespace

void Connector::plan_routes(Connection& connection) {
    if (std::exchange(connection.routes_made_for, generation_) == generation_) return;
    const std::vector<Route> before = std::exchange(connection.routes, {});
    for (const Path& path : candidate_paths(card_, *connection.card, config_.fabric)) {
        // The link to ourselves is there for atomics alone, so it must end at their adapter.
        if (connection.name == self_ && card_.atomic_device &&
            card_.ports[path.remote_port].device != card_.atomic_device)
            continue;
        const auto joins_the_same = [&](const Route& other) {
            return same_addresses(other.path, path);
        };
        Route route{path, std::ranges::any_of(connection.routes, joins_the_same)};
        route.proven = std::ranges::any_of(
            before, [&](const Route& old) { return old.proven && joins_the_same(old); });
        connection.routes.push_back(route);
    }
}

bool Connector::mind_attempts(Connection& connection, Time now) {
    bool any = false;
    for (const auto& link : connection.links) {
        if (!under_way(*link)) continue;
        any = true;
        if (const auto refusal =
                link->carrier_state ? link->carrier_state->refusal() : std::nullopt) {
            link->fail(*refusal);
        } else if (now - link->started > lifetime_of_attempt(link->path.carrier)) {
            link->fail("no answer to the handshake");
        } else if (link->state == Link::State::kRequesting &&
                   link->path.carrier == CarrierKind::kDatagram && now >= link->resend_at) {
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
    bool head_start = false;
    for (const auto& link : connection.links) {
        if (!under_way(*link)) continue;
        const auto clashes = [&](const Link* rail) { return share_a_port(rail->path, link->path); };
        if (link->state == Link::State::kRequesting && std::ranges::any_of(rails, clashes)) {
            link->fail({});
        } else if (now - link->started < kHeadStart) {
            head_start = true;
        }
    }
    if (rails.size() >= wanted) return false;
    if (head_start) return true;
    Route* route = next_route(connection, rails, now);
    if (route) attempt(connection, *route, now);
    return route != nullptr;
}

Route* Connector::next_route(Connection& connection, const std::vector<Link*>& rails, Time now) {
    const bool may_fall_back =
        connection.seeking_since && now - *connection.seeking_since > kFallbackDelay;
    Route* best = nullptr;
    for (Route& route : connection.routes) {
        const Duration longest =
            rails.empty() || route.proven ? kLongestBackOff : kLongestBackOffForUnprovenRail;
        const Duration back_off = doubled(
            rails.empty() || route.proven ? kFirstBackOff : kHeadStart, route.failures, longest);
        if (route.failures != 0 && now - route.failed_at < back_off) continue;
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
    link.resend_at =
        now + doubled(kFirstResend, link.requests_sent++, config_.carriers.datagram_resend);
}

void Connector::note_success(Connection& connection, const Link& link) {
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

Duration Connector::lifetime_of_attempt(CarrierKind carrier) const {
    const CarrierConfig& config = config_.carriers;
    if (carrier == CarrierKind::kDatagram) return config.datagram_resend * config.datagram_attempts;
    return carrier == CarrierKind::kRdmacm ? config.rdmacm_resolve_timeout : kNameServiceAttempt;
}

}  // namespace openib
