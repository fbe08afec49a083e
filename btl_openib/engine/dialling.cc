#include "btl_openib/engine/dialling.h"

#include "btl_openib/engine/cards.h"
#include "btl_openib/engine/closing.h"
#include "btl_openib/engine/path_choice.h"
#include "btl_openib/engine/recovery.h"

namespace openib {
namespace {

using Turn = OpenDial::Turn;

constexpr Duration kLongestPauseForRail = std::chrono::seconds(60);
constexpr unsigned kPingsThatKeepAPlace = 2;
constexpr Duration kNameServiceAttempt = std::chrono::seconds(30);

Duration longest_silence(const CarrierConfig& config, CarrierKind carrier) {
    if (carrier == CarrierKind::kDatagram) return config.datagram_resend * config.datagram_attempts;
    return carrier == CarrierKind::kRdmacm ? config.rdmacm_resolve_timeout : kNameServiceAttempt;
}

// While other processes of the peer's host answer on this path, it is the peer that is slow.
Duration patience_for(Worker& worker, const Path& path, Time now) {
    const Duration attempt = worker.timeouts.attempt;
    const PathHealth& health = worker.hosts.health(path);
    return health.proven() && now - health.heard_at < 5 * attempt ? 4 * attempt : attempt;
}

void cancel_dial(Worker& worker, Peer& peer, const OpenDial& dial, const Failure& failure) {
    worker.connector.forget(dial.id, true);
    end_dial(worker, peer, dial, &failure);
}

template <class Test>
void cancel_dials(Worker& worker, Peer& peer, const Failure& failure, Test test) {
    std::vector<OpenDial>& dials = peer.connection().dials;
    for (size_t index = dials.size(); index-- != 0;) {
        if (test(dials[index])) cancel_dial(worker, peer, dials[index], failure);
    }
}

void place_dial(Worker& worker, Peer& peer, const Candidate& candidate, bool optional, Time now,
                uint64_t id = random_word() | 1) {
    const Path path = complete(candidate.path, candidate.path.carrier, peer.contact.card());
    peer.connection().dials.push_back({id, path, optional, now});
    worker.connector.start({peer.name, peer.contact.secret, path, id, optional,
                            peer.is_self ? LinkSlots::uncounted() : worker.slots.take(true)});
}

// With `first_in_line`, the peer has waited for a slot and one is free.
bool has_slot(const Worker& worker, const Peer& peer, bool first_in_line) {
    return peer.is_self || ((first_in_line || worker.slots.waiting.empty()) &&
                            worker.slots.may_dial(worker.connector.waiting_requests()));
}

void wait_for_slot(Worker& worker, Peer& peer, Time now) {
    peer.connection().waits_for_slot = true;
    worker.slots.waiting.push_back(&peer);
    worker.parking.note_demand(peer, now);
}

// Looks for a peer's first link.
class Search {
public:
    Search(Worker& worker, Peer& peer, Time now)
        : worker_(worker), peer_(peer), connection_(peer.connection()), now_(now) {}

    Time run(bool first_in_line) {
        const Timeouts& timeouts = worker_.timeouts;
        connection_.seeking_since = std::min(connection_.seeking_since, now_);
        if (!has_card(worker_, peer_, now_) || connection_.waits_for_slot)
            return now_ + timeouts.watch;
        if (!connection_.dialling.is_due(now_)) return connection_.dialling.next;
        for (const auto& link : peer_.links) {
            if (link->alive() &&
                now_ - link->opened_at() < patience_for(worker_, link->path(), now_))
                return now_ + timeouts.watch;
        }
        const Candidate* candidate = connection_.dials.empty() ? first_choice() : second_choice();
        if (candidate) dial(*candidate, first_in_line);
        const bool may_be_silent = std::ranges::any_of(
            connection_.dials, [](const OpenDial& dial) { return dial.turn == Turn::kPeers; });
        return now_ + (may_be_silent ? timeouts.ping : timeouts.watch);
    }

    const Candidate* first_choice() {
        const Candidate* best =
            best_candidate(worker_, peer_, now_, [this](const Candidate& candidate) {
                return is_allowed(candidate) && !is_dialled(candidate);
            });
        // A better path that has come back serves the next peer of that host.
        for (const Candidate& better : worker_.hosts.candidates(peer_.contact)) {
            if (!best || &better == best) break;
            if (!can_be_pinged(better.path) ||
                now_ - better.health->tried_at < worker_.timeouts.attempt)
                continue;
            better.health->tried_at = now_;
            worker_.datagrams.ping(peer_, better.path);
        }
        return best;
    }

private:
    // A lesser carrier is for when the better one has plainly failed, not for when the peer is
    // slow.
    bool is_allowed(const Candidate& candidate) {
        // The link to ourselves is there for atomics alone, so it must end at their adapter.
        const Card& own = worker_.hosts.own_card();
        if (peer_.is_self && own.atomic_device &&
            own.ports[candidate.path.remote_port].device != own.atomic_device)
            return false;
        if (!candidate.fallback) return true;
        const Candidate* better = best_candidate(
            worker_, peer_, now_, [](const Candidate& other) { return !other.fallback; });
        if (!better || (candidate.health->proven() && better->health->failing())) return true;
        return connection_.in_trouble_for > 5 * patience_for(worker_, better->path, now_);
    }

    bool is_dialled(const Candidate& candidate) const {
        const auto is_same = [&](const Path& path) { return same_route(path, candidate.path); };
        return std::ranges::any_of(connection_.dials, is_same, &OpenDial::path) ||
               std::ranges::any_of(peer_.links, [&](const auto& link) {
                   return link->alive() && link->initiator() && is_same(link->path());
               });
    }

    // For when every dial is silent.
    const Candidate* second_choice() {
        const Timeouts& timeouts = worker_.timeouts;
        bool out_of_patience = true;
        for (const OpenDial& dial : connection_.dials) {
            const Duration silence = now_ - dial.news_at;
            const Duration usual =
                dial.turn == Turn::kPeerIsBusy ? 2 * timeouts.attempt : timeouts.ping;
            if (dial.turn == Turn::kOurs || silence < usual) return nullptr;
            out_of_patience = out_of_patience && silence > patience_for(worker_, dial.path, now_);
        }
        const OpenDial& last = connection_.dials.back();
        const bool gets_answers = worker_.hosts.health(last.path).heard_at > last.news_at;
        const Candidate* answering =
            best_candidate(worker_, peer_, now_, [&](const Candidate& candidate) {
                const Time heard_at = candidate.health->heard_at;
                return can_be_pinged(candidate.path) && !is_dialled(candidate) &&
                       is_allowed(candidate) && heard_at > last.news_at && !gets_answers;
            });
        // The answers of a slow peer come together, so the dial gets one more look.
        if (answering && std::exchange(connection_.other_path_answers, true)) {
            connection_.other_path_answers = false;
            cancel_dials(worker_, peer_, {Cause::kNoAnswer}, [](const OpenDial&) { return true; });
            return answering;
        }
        if (connection_.pinging.is_due(now_)) {
            connection_.pinging.note(now_, timeouts.ping, timeouts.attempt / 2);
            worker_.datagrams.ping_all(peer_);
        }
        if (!out_of_patience) return nullptr;
        return best_candidate(worker_, peer_, now_, [this](const Candidate& candidate) {
            return !can_be_pinged(candidate.path) && !is_dialled(candidate) &&
                   is_allowed(candidate);
        });
    }

    void dial(const Candidate& candidate, bool first_in_line) {
        if (has_slot(worker_, peer_, first_in_line))
            return place_dial(worker_, peer_, candidate, false, now_);
        cancel_dials(worker_, peer_, {Cause::kNoAnswer}, [](const OpenDial&) { return true; });
        for (const auto& link : peer_.links) {
            if (link->alive()) link->fail({Cause::kNoAnswer});
        }
        wait_for_slot(worker_, peer_, now_);
    }

    Worker& worker_;
    Peer& peer_;
    Connection& connection_;
    const Time now_;
};

bool may_dial_optionally(const Worker& worker) {
    return worker.slots.spare() != 0 && worker.slots.may_dial(worker.connector.waiting_requests());
}

// Whether it is time to try a rail that has not answered. What a rail has done is known for the
// whole host, so a dead one is tried once for all its ranks.
bool take_turn_to_try(const Timeouts& timeouts, const Candidate& candidate, Time now) {
    PathHealth& health = *candidate.health;
    const Duration pause = can_be_pinged(candidate.path)
                               ? doubled(timeouts.ping, health.tries, 4 * timeouts.attempt)
                               : doubled(timeouts.attempt, health.tries, kLongestPauseForRail);
    if (health.tries != 0 && now - health.tried_at < pause) return false;
    health.tried_at = now;
    health.tries += health.tries < UINT8_MAX;
    return true;
}

// All are pinged at once, and the answers come in any order. So that the best are dialled and not
// the quickest, a rail keeps its place through its first pings.
void seek_rails(Worker& worker, Peer& peer, Time now) {
    const std::vector<Link*> rails = rails_of(peer.links);
    Connection& connection = peer.connection();
    if (rails.empty() || !connection.dialling.is_due(now) || !has_card(worker, peer, now)) return;
    std::vector<Path> taken;
    const auto take = [&](const Path& path) {
        if (std::ranges::none_of(taken, std::bind_front(same_addresses, path)))
            taken.push_back(path);
    };
    for (const auto& link : peer.links) {
        if (!link->fenced_here()) take(link->path());
    }
    for (const OpenDial& dial : connection.dials) take(dial.path);
    std::vector<Path> awaited;
    const size_t most = worker.transfer_context.most_rails;
    for (const Candidate& candidate : worker.hosts.candidates(peer.contact)) {
        if (taken.size() >= most || !may_dial_optionally(worker)) return;
        PathHealth& health = *candidate.health;
        const auto overlaps = std::bind_front(share_a_port, candidate.path);
        if (candidate.fallback || !worker.ports[candidate.path.local_port].active ||
            now < health.barred_until ||
            !is_worth_a_rail(candidate.megabits, rails.front()->remote().megabits) ||
            std::ranges::any_of(taken, overlaps))
            continue;
        const bool has_place =
            taken.size() + awaited.size() < most && std::ranges::none_of(awaited, overlaps);
        if (health.proven()) health.tries = 0;
        if (!health.proven() && can_be_pinged(candidate.path)) {
            if (take_turn_to_try(worker.timeouts, candidate, now))
                worker.datagrams.ping(peer, candidate.path);
            if (has_place && !health.failing() && health.tries <= kPingsThatKeepAPlace)
                awaited.push_back(candidate.path);
        } else if (has_place &&
                   (health.proven() || take_turn_to_try(worker.timeouts, candidate, now))) {
            place_dial(worker, peer, candidate, true, now);
            taken.push_back(candidate.path);
        }
    }
}

// One at a time for each rail, because the connector merges dials that cross on one path. Each
// takes the flow label after the last one's.
void seek_queue_pairs(Worker& worker, Peer& peer, Time now) {
    Connection& connection = peer.connection();
    if (!connection.dialling.is_due(now) || !peer.contact.has_card()) return;
    for (const Link* rail : rails_of(peer.links)) {
        const auto is_on_rail = std::bind_front(same_addresses, rail->path());
        size_t count = 0;
        uint64_t last_id = 0;
        for (const auto& link : peer.links) {
            if (link->fenced_here() || !is_on_rail(link->path())) continue;
            ++count;
            last_id = link->id();
        }
        if (count >= rail->remote().queue_pairs || !may_dial_optionally(worker) ||
            std::ranges::any_of(connection.dials, is_on_rail, &OpenDial::path))
            continue;
        const Candidate* candidate = best_candidate(worker, peer, now, [&](const Candidate& each) {
            return is_on_rail(each.path) && each.path.carrier == rail->path().carrier &&
                   now >= each.health->barred_until;
        });
        const uint64_t id = (random_word() & ~kFlowBits) | ((last_id + 2) & kFlowBits) | 1;
        if (candidate) place_dial(worker, peer, *candidate, true, now, id);
    }
}

// A transfer whose memory is registered with none of the adapters that have a link, or null.
const Transfer* stranded_transfer(const Peer& peer) {
    return peer.transfers ? peer.transfers->stranded() : nullptr;
}

void seek_path_for_transfer(Worker& worker, Peer& peer, Time now, bool first_in_line) {
    const Transfer* transfer = stranded_transfer(peer);
    const Connection& connection = peer.connection();
    if (!transfer || !connection.dials.empty() || !connection.dialling.is_due(now) ||
        connection.waits_for_slot || !has_card(worker, peer, now))
        return;
    const auto serves = [&](const Path& path) {
        // A link from a port that came up late can precede the notice of that port.
        const std::vector<CardPort>& theirs = peer.contact.host_card().ports;
        return path.remote_port < theirs.size() &&
               transfer->can_go_between(worker.ports[path.local_port].card.device,
                                        theirs[path.remote_port].device);
    };
    const auto is_greeting = [&](const auto& link) {
        return link->alive() && serves(link->path());
    };
    if (std::ranges::any_of(peer.links, is_greeting)) return;
    const Candidate* candidate = best_candidate(worker, peer, now, [&](const Candidate& each) {
        return !each.fallback && serves(each.path);
    });
    if (!candidate) return;
    has_slot(worker, peer, first_in_line) ? place_dial(worker, peer, *candidate, false, now)
                                          : wait_for_slot(worker, peer, now);
}

void accept_invitation(Worker& worker, Peer& peer, Time now) {
    Connection& connection = peer.connection();
    if (!has_card(worker, peer, now) && connection.fetching_card) return;
    connection.invited = false;
    if (!peer.contact.has_card() || !peer.links.empty() || !connection.dials.empty() ||
        !may_dial_optionally(worker))
        return;
    if (const Candidate* candidate = Search(worker, peer, now).first_choice())
        place_dial(worker, peer, *candidate, true, now);
}

}  // namespace

bool needs_a_link(const Worker& worker, const Peer& peer) {
    const Connection* connection = peer.attended.get();
    if (peer.has_transfers() || peer.is_suspected ||
        (connection && !connection->dormant && peer.awaits_fence()))
        return true;
    // Datagrams take over from a link that has been parked, but a fabric may pass none.
    const Link* bound = peer.sender.link();
    return !peer.sender.idle() &&
           (!peer.takes_datagrams() || (bound && bound->failure().cause != Cause::kEvicted) ||
            (connection && connection->in_trouble_for > 10 * worker.timeouts.attempt));
}

DeviceSet adapters_for(Worker& worker, const Peer& peer) {
    const std::vector<Link*> rails = rails_of(peer.links);
    if (rails.empty() || !peer.contact.has_card()) return kAllDevices;
    DeviceSet chosen = 0;
    std::vector<Path> taken;
    const auto bit_of = [&](const Path& path) {
        return device_bit(worker.ports[path.local_port].card.device);
    };
    const auto take = [&](const Path& path) {
        chosen |= bit_of(path);
        taken.push_back(path);
    };
    const auto is_free = [&](const Candidate& candidate) {
        return std::ranges::none_of(taken, std::bind_front(share_a_port, candidate.path));
    };
    for (const Link* rail : rails) take(rail->path());
    for (const Candidate& candidate : worker.hosts.candidates(peer.contact)) {
        if (taken.size() < worker.transfer_context.most_rails && is_free(candidate) &&
            !candidate.health->failing() &&
            is_worth_a_rail(candidate.megabits, rails.front()->remote().megabits))
            take(candidate.path);
    }
    if (!worker.config.failover || !std::has_single_bit(chosen)) return chosen;
    const auto is_other = [&](const Candidate& each) { return bit_of(each.path) != chosen; };
    if (const Candidate* standby = best_candidate(worker, peer, Clock::now(), is_other))
        return chosen | bit_of(standby->path);
    // Any of the ports that are down may be back when it is needed.
    for (const Candidate& each : worker.hosts.candidates(peer.contact)) chosen |= bit_of(each.path);
    return chosen;
}

bool should_start_dialling(const Worker& worker, const Peer& peer) {
    const Connection* connection = peer.attended.get();
    if (peer.connected())
        return peer.transfers && peer.transfers->lacks_rails &&
               connection->rails_wanted_until == Time{};
    return (!connection || connection->seeking_since == kNever) && needs_a_link(worker, peer);
}

bool wait_is_excused(const Worker& worker, const Peer& peer, Time now) {
    const Connection& connection = *peer.attended;
    if (connection.first_fault && connection.first_fault->failure.is_limit() &&
        worker.linked.empty())
        return false;
    return connection.waits_for_slot ||
           std::ranges::any_of(connection.dials, [&](const OpenDial& dial) {
               return dial.turn == Turn::kOurs ||
                      (dial.turn == Turn::kPeerIsBusy &&
                       now - dial.news_at < 2 * worker.timeouts.attempt);
           });
}

Time mind_dials(Worker& worker, Peer& peer, Time now) {
    const bool seeks = !peer.connected() && needs_a_link(worker, peer) &&
                       (worker.config.failover || !peer.awaits_fence());
    if (!seeks && !peer.attended) return kNever;
    Connection& connection = peer.connection();
    cancel_dials(worker, peer, {Cause::kNoAnswer}, [&](const OpenDial& dial) {
        const Duration limit = longest_silence(worker.config.carriers, dial.path.carrier);
        return dial.turn != Turn::kOurs &&
               now - dial.news_at > (dial.optional ? std::min(limit, worker.timeouts.link) : limit);
    });
    if (seeks) return Search(worker, peer, now).run(false);

    connection.seeking_since = kNever;
    if (connection.invited && !worker.closing) accept_invitation(worker, peer, now);
    if (peer.transfers && std::exchange(peer.transfers->lacks_rails, false))
        connection.rails_wanted_until = now + worker.timeouts.attempt;
    const bool wants_rails = now < connection.rails_wanted_until && !worker.closing;
    if (wants_rails) {
        seek_rails(worker, peer, now);
        seek_queue_pairs(worker, peer, now);
        worker.rail_watch.suspect(peer, now);
    }
    seek_path_for_transfer(worker, peer, now, false);
    return wants_rails || !connection.dials.empty() ? now + worker.timeouts.watch : kNever;
}

void serve_slot_queue(Worker& worker, Time now) {
    LinkSlots& slots = worker.slots;
    const auto still_waits = [&](const Peer& peer) {
        return peer.open() &&
               (peer.connected() ? stranded_transfer(peer) != nullptr : needs_a_link(worker, peer));
    };
    for (size_t turns = slots.waiting.size(); turns != 0; --turns) {
        Peer& peer = *slots.waiting.front();
        const bool waits = still_waits(peer);
        if (waits && !slots.may_dial(worker.connector.waiting_requests())) return;
        slots.waiting.pop_front();
        peer.connection().waits_for_slot = false;
        if (waits && peer.connected()) {
            seek_path_for_transfer(worker, peer, now, true);
        } else if (waits) {
            Search(worker, peer, now).run(true);
        }
        worker.work.add(peer);
    }
}

void end_dial(Worker& worker, Peer& peer, const OpenDial& dial, const Failure* failure) {
    Connection& connection = peer.connection();
    const OpenDial ended = dial;
    connection.dials.erase(connection.dials.begin() + (&dial - connection.dials.data()));
    if (!peer.is_self) worker.slots.note_dial_ended();
    if (!failure || failure->cause == Cause::kClosed) return;
    const Duration attempt = worker.timeouts.attempt;
    connection.dialling.note(Clock::now(), ended.optional ? attempt / 4 : attempt / 200, attempt);
    note_path_failure(worker, peer, ended.path, *failure, ended.placed_at);
    if (failure->is_fault() && !ended.optional) connection.note_fault(ended.path, *failure);
    // The processes of one host draw on the same adapter.
    if (failure->cause == Cause::kPeerLimit &&
        peer.contact.host_card().host == worker.process.card.host)
        worker.slots.on_limit(Clock::now());
}

void hang_up(Worker& worker, Peer& peer) {
    if (!peer.attended) return;
    for (const OpenDial& dial : peer.attended->dials) {
        if (worker.closing && !peer.heard_goodbye && dial.turn != Turn::kOurs)
            send_handshake_goodbye(worker, peer.name, peer.contact.secret, dial.path, dial.id);
    }
    cancel_dials(worker, peer, {Cause::kClosed}, [](const OpenDial&) { return true; });
}

void note_path_failure(Worker& worker, Peer& peer, const Path& path, const Failure& failure,
                       Time since) {
    // All that one fault breaks counts once.
    const PathHealth& health = worker.hosts.health(path);
    if (failure.blames_path() && (health.proven() || since > health.failed_at))
        worker.hosts.note_verdict(peer.contact, path, false);
    if (failure.blames_path()) worker.rail_watch.suspect(peer, Clock::now());
}

void on_link_ready(Worker& worker, Link& link) {
    Peer& peer = peer_of(link);
    Connection& connection = peer.connection();
    if (!link.initiator()) worker.connector.forget(link.id(), false);
    worker.hosts.note_verdict(peer.contact, link.path(), true);
    // A dial that has been answered is left to finish, as the peer may be counting on it.
    cancel_dials(worker, peer, {Cause::kClosed}, [&](const OpenDial& dial) {
        return (dial.turn != Turn::kOurs || dial.news_at == Time{}) && !peer.is_self &&
               (!dial.optional || share_a_port(dial.path, link.path()));
    });
    connection.seeking_since = kNever;
    connection.dialling = connection.pinging = {};
    connection.dormant = connection.other_path_answers = connection.takes_detours = false;
    if (connection.links_to_replace != 0) {
        --connection.links_to_replace;
        ++worker.counters.reconnections;
    }
    announce_changed_ports(worker, peer);
    repeat_questions(peer);
    worker.trace("connected", peer, &link.path());
}

}  // namespace openib
