#include "btl_openib/engine/stopped_peers.h"

#include <set>

#include "btl_openib/engine/cards.h"
#include "btl_openib/engine/events.h"
#include "btl_openib/engine/path_choice.h"

namespace openib {
namespace {

// They begin a quarter of the way to the timeout, and are an eighth of it apart.
constexpr uint8_t kRollCalls = 6;
// A peer that has only just been continued answers once, and must have time to connect.
constexpr uint8_t kEnoughAnswers = 3;
constexpr Duration kShortestRollCall = std::chrono::milliseconds(200);

void tell_of_wait(Worker& worker, Peer& peer, Duration silence, const char* cause) {
    if (std::exchange(peer.connection().wait_was_told, true)) return;
    health::Event event = event_between(worker, health::Kind::kPeerStopped, peer, nullptr);
    event.cause = cause;
    event.pause = silence;
    record(worker, std::move(event));
}

// Only for the job's own ranks does the launcher report a death. A limit is no fault of the peer's.
bool may_wait_for(const Worker& worker, const Peer& peer) {
    const std::optional<Fault>& fault = peer.attended->first_fault;
    return worker.config.wait_for_stopped && peer.name.job == worker.process.name.job &&
           !peer.is_self && peer.contact.secret != 0 && peer.has_work() &&
           !(fault && fault->failure.is_limit());
}

// The ranks that are likely to share a rank's host and its order of ports, whether the launcher
// fills hosts and sockets or deals ranks out to them. Each is a neighbour of its neighbours.
std::vector<ProcessName> neighbours_of(const Process& process, ProcessName name) {
    const int64_t size = process.host.directory.job_size();
    const int64_t hosts = (size + process.local_size - 1) / process.local_size;
    std::vector<ProcessName> names;
    for (const int64_t step : std::set<int64_t>{1, 2, hosts, 2 * hosts}) {
        for (const int64_t rank : {name.rank - step, name.rank + step}) {
            if (rank >= 0 && rank < size) names.push_back({name.job, static_cast<uint32_t>(rank)});
        }
    }
    return names;
}

bool have_the_same_ports(const Peer& one, const Peer& other) {
    return one.contact.has_card() && other.contact.has_card() &&
           &one.contact.host_card() == &other.contact.host_card();
}

void ping_on_every_path(Worker& worker, const Peer& peer) {
    for (const Candidate& candidate : worker.hosts.candidates(peer.contact)) {
        if (can_be_pinged(candidate.path)) worker.datagrams.ping(peer, candidate.path);
    }
}

// A neighbour whose card has to be fetched is pinged from the next call on.
void call_roll_on_the_fabric(Worker& worker, const Peer& peer, Time now) {
    if (!peer.contact.has_card()) return;
    ping_on_every_path(worker, peer);
    for (const ProcessName name : neighbours_of(worker.process, peer.name)) {
        if (name == worker.process.name) continue;
        Peer& neighbour = worker.peers.named(name);
        if (!neighbour.lost && has_card(worker, neighbour, now) &&
            have_the_same_ports(peer, neighbour))
            ping_on_every_path(worker, neighbour);
    }
}

}  // namespace

bool has_run_out_of_time(Worker& worker, Peer& peer, Time now) {
    Connection& connection = peer.connection();
    const Duration limit = worker.timeouts.reconnect;
    const bool is_overdue = connection.in_trouble_for >= limit;
    RollCall& roll = connection.roll_call;
    if (!may_wait_for(worker, peer) || connection.in_trouble_for < limit / 4) {
        roll = {};
        return is_overdue;
    }
    if (is_overdue && roll.answers >= kEnoughAnswers) return true;
    if (now < roll.next) return false;
    if (roll.calls < kRollCalls) {
        ++roll.calls;
        roll.awaits_answer = roll.awaits_echo = true;
        roll.next = now + std::max(limit / 8, kShortestRollCall);
        if (worker.config.carriers.has_name_service) {
            worker.connector.call_roll(peer.name, peer.contact.secret);
        } else {
            call_roll_on_the_fabric(worker, peer, now);
        }
        return false;
    }
    if (!is_overdue) return false;
    if (roll.echoes == 0) return true;
    if (roll.answers == 0 && roll.echoes >= kEnoughAnswers) {
        tell_of_wait(worker, peer, connection.in_trouble_for,
                     worker.config.carriers.has_name_service
                         ? "it has answered neither on the fabric nor through the launcher"
                         : "only other ranks of its host have answered");
    }
    roll = {};
    connection.in_trouble_for = {};
    return false;
}

void on_roll_call_answer(Peer& peer, bool is_echo) {
    if (!peer.attended) return;
    RollCall& roll = peer.attended->roll_call;
    (is_echo ? roll.echoes : roll.answers) +=
        std::exchange(is_echo ? roll.awaits_echo : roll.awaits_answer, false);
}

void note_pong_in_roll_calls(Worker& worker, Peer& from, bool is_closing) {
    if (worker.config.carriers.has_name_service || from.name.job != worker.process.name.job) return;
    on_roll_call_answer(from, false);
    if (is_closing) return;
    for (const ProcessName name : neighbours_of(worker.process, from.name)) {
        Peer* silent = worker.peers.find(name);
        if (!silent || !silent->attended || !have_the_same_ports(*silent, from)) continue;
        on_roll_call_answer(*silent, true);
    }
}

void note_unacknowledged_wait(Worker& worker, Peer& peer, bool moved) {
    Connection& connection = peer.connection();
    if (moved || peer.sender.idle() || peer.sender.paused() || peer.awaits_fence()) {
        connection.unacknowledged_for = {};
        connection.wait_was_told = connection.wait_was_told && !moved;
        return;
    }
    connection.unacknowledged_for += worker.timeouts.watch;
    if (connection.unacknowledged_for >= worker.timeouts.reconnect)
        tell_of_wait(worker, peer, connection.unacknowledged_for, "only its adapter has answered");
}

}  // namespace openib
