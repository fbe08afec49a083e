#include "btl_openib/peers/rail_watch.h"

#include "btl_openib/link/rails.h"

#include <fmt/format.h>

namespace openib {
namespace {

// One dead port of ours is a dead rail to every host, and a few of those say it all.
constexpr size_t kMostFindings = 8;
// Longer than the two address look-ups that a ping and its answer may need on RoCE.
constexpr unsigned kRoundsToCondemn = 12;
constexpr unsigned kMostCheckRounds = 8 * kRoundsToCondemn;

// Of the share that a rail's reported speed would give it.
constexpr float kLaggingShare = 1.0F / 8;
constexpr float kSoundShare = 1.0F / 2;
constexpr unsigned kLooksToCallSlow = 32;

// What cannot be pinged costs a queue pair to try, so it counts only once attempts have failed.
bool is_in_doubt(const Candidate& candidate) {
    const PathHealth& health = *candidate.health;
    return can_be_pinged(candidate.path) ? !health.proven()
                                         : health.failing() && health.failures >= 2;
}

bool same_ports(const Path& one, const Path& other) {
    return one.local_port == other.local_port && one.remote_port == other.remote_port;
}

}  // namespace

// Many pairs of ports were never meant to reach each other. A pair is missed only if neither port
// has a working partner, and it is not a stray Ethernet port beside the real ones.
RailWatch::Survey RailWatch::survey(const PeerRecord& peer) {
    Survey rails;
    std::vector<Path> taken;
    const auto is_free = [&](const Candidate& candidate) {
        return !candidate.fallback && routes_.is_up(candidate.path) &&
               std::ranges::none_of(
                   taken, [&](const Path& path) { return share_a_port(path, candidate.path); });
    };
    const std::vector<Candidate>& candidates = routes_.candidates(peer);
    for (const bool proven : {true, false}) {
        for (const Candidate& candidate : candidates) {
            if (!is_free(candidate) || candidate.health->proven() != proven ||
                is_in_doubt(candidate))
                continue;
            taken.push_back(candidate.path);
            if (proven && !rails.working) rails.working = &candidate;
        }
    }
    for (const DeadRail& dead : dead_) {
        if (dead.host == &peer.contact().host_card()) taken.push_back(dead.path);
    }
    const auto is_stray = [&](const Candidate& candidate) {
        if (!rails.working || candidate.health->heard_at != Time{}) return false;
        return !is_worth_a_rail(candidate.megabits, rails.working->megabits) ||
               (candidate.path.kind != AddressKind::kInfiniBand &&
                rails.working->path.kind == AddressKind::kInfiniBand);
    };
    for (const Candidate& candidate : candidates) {
        if (is_free(candidate) && !is_stray(candidate)) rails.missing.push_back(&candidate);
    }
    return rails;
}

void RailWatch::suspect(const PeerRecord& peer, Time now) {
    if (peer.is_self || !peer.contact().has_card()) return;
    const Card& host = peer.contact().host_card();
    if (std::min(host.ports.size(), peers_.process.hosts.own_card().ports.size()) < 2) return;
    compare_speeds(peer);
    if (checks_.size() + dead_.size() >= kMostFindings || checks_.contains(&host) ||
        survey(peer).missing.empty())
        return;
    checks_[&host] = {peer.name(), now, now + peers_.process.timeouts.watch,
                      peer.channel.stream_position()};
}

void RailWatch::note_pong(const PeerRecord& peer) {
    for (auto& [host, check] : checks_) check.ponged = check.ponged || check.peer == peer.name();
}

Time RailWatch::serve(Time now) {
    Time next = kNever;
    for (auto entry = checks_.begin(); entry != checks_.end();) {
        Check& check = entry->second;
        const bool goes_on = now < check.next_round || run_round(check, now);
        if (goes_on) next = std::min(next, check.next_round);
        entry = goes_on ? std::next(entry) : checks_.erase(entry);
    }
    std::erase_if(dead_, [&](const DeadRail& dead) {
        if (std::ranges::none_of(dead.addresses, &PathHealth::proven)) return false;
        reporter_.record({health::Kind::kRailBack, dead.event.local, dead.event.remote,
                          dead.event.cause, now - dead.since});
        return true;
    });
    return next;
}

bool RailWatch::run_round(Check& check, Time now) {
    const PeerRecord* peer = peers_.find(check.peer);
    if (!peer || !peer->open() || !peer->contact().has_card() || peers_.closing()) return false;
    const Survey rails = survey(*peer);
    if (rails.missing.empty() || ++check.rounds > kMostCheckRounds) return false;
    const uint32_t position = peer->channel.stream_position();
    const bool moved = std::exchange(check.stream_position, position) != position;
    const bool heard = std::exchange(check.ponged, false) || moved;
    check.rounds_heard = rails.working ? check.rounds_heard + heard : 0;
    // A path that cannot be pinged has failed its attempts already, and its peer is heard only as
    // often as the application sends.
    const bool waits_for_pongs =
        std::ranges::any_of(rails.missing, can_be_pinged, &Candidate::path);
    if (check.rounds_heard > (waits_for_pongs ? kRoundsToCondemn : 1)) {
        condemn(*peer, rails, check.started, now);
        return false;
    }
    for (const Candidate* candidate : rails.missing) {
        if (can_be_pinged(candidate->path)) peer->channel.ping(candidate->path);
    }
    if (rails.working && can_be_pinged(rails.working->path))
        peer->channel.ping(rails.working->path);
    check.next_round = now + peers_.process.timeouts.watch;
    return true;
}

void RailWatch::condemn(const PeerRecord& peer, const Survey& rails, Time since, Time now) {
    const Card* host = &peer.contact().host_card();
    for (const Candidate* candidate : rails.missing) {
        const Path& path = candidate->path;
        if (std::ranges::any_of(dead_, [&](const DeadRail& dead) {
                return dead.host == host && share_a_port(dead.path, path);
            }))
            continue;
        DeadRail dead{
            host, path, {}, since, reporter_.event_between(health::Kind::kDeadRail, peer, &path)};
        for (const Candidate* other : rails.missing) {
            if (same_ports(other->path, path)) dead.addresses.push_back(other->health);
        }
        dead.event.cause = candidate->health->heard_at == Time{} ? "it has never answered"
                                                                 : "it has stopped answering";
        dead.event.pause = now - since;
        reporter_.record(dead.event);
        dead_.push_back(std::move(dead));
    }
}

// Hosts may differ by design. But if the peer's has our ports and one of them is slower than the
// rest, its cable has come up with fewer lanes or at a lower rate.
void RailWatch::compare_speeds(const PeerRecord& peer) {
    const Card& host = peer.contact().host_card();
    const std::vector<CardPort>& ours = peers_.process.hosts.own_card().ports;
    const CardPort& usual = ours.front();
    const auto is_alike = [&](const CardPort& port) { return port.link_layer == usual.link_layer; };
    const auto is_usual = [&](const CardPort& port) { return port.megabits == usual.megabits; };
    const auto slow = std::ranges::min_element(host.ports, {}, &CardPort::megabits);
    if (slow->megabits >= usual.megabits || host.ports.size() != ours.size() ||
        !std::ranges::all_of(ours, is_alike) || !std::ranges::all_of(host.ports, is_alike) ||
        !std::ranges::all_of(ours, is_usual) || std::ranges::none_of(host.ports, is_usual) ||
        slow_hosts_.size() == kMostFindings || !slow_hosts_.insert(&host).second)
        return;
    const auto index = static_cast<uint8_t>(slow - host.ports.begin());
    const Path path{.local_port = index, .remote_port = index};
    health::Event event = reporter_.event_between(health::Kind::kSlowRail, peer, &path);
    event.cause = fmt::format("{} on {} runs at {:g} Gb/s, and the other ports at {:g}", slow->name,
                              host.host, slow->megabits / 1e3, usual.megabits / 1e3);
    reporter_.record(std::move(event));
}

void RailWatch::watch_shares(const PeerRecord& peer, Time now) {
    for (const Link* rail : rails_of(peer.links())) {
        const PathHealth& path = peers_.process.hosts.health(rail->path());
        const bool lagging = path.has_been_late && path.weight < kLaggingShare;
        if (lagging && lags_.size() < kMostFindings) lags_.try_emplace(&path, Lag{now});
        const auto found = lags_.find(&path);
        if (found == lags_.end()) continue;
        Lag& lag = found->second;
        const auto tell = [&](health::Kind kind) {
            health::Event event = reporter_.event_between(kind, peer, &rail->path());
            event.cause = "it has carried less than an eighth of what its speed promises";
            event.pause = now - lag.since;
            reporter_.record(std::move(event));
        };
        // A share changes only while the rail is in use.
        const uint64_t bytes = peers_.worker.domain().counters.rail_bytes(rail->path().local_port);
        lag.looks += std::exchange(lag.port_bytes, bytes) != bytes;
        if (lag.told ? path.weight >= kSoundShare : !lagging) {
            if (lag.told) tell(health::Kind::kRailBack);
            lags_.erase(found);
        } else if (lag.looks >= kLooksToCallSlow &&
                   now - lag.since >= kLooksToCallSlow * peers_.process.timeouts.watch &&
                   !std::exchange(lag.told, true)) {
            tell(health::Kind::kSlowRail);
        }
    }
}

}  // namespace openib
