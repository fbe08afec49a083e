#include "btl_openib/engine/stopped_peers.h"

#include "btl_openib/engine/events.h"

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
        worker.connector.call_roll(peer.name, peer.contact.secret);
        return false;
    }
    if (!is_overdue) return false;
    if (roll.echoes == 0) return true;
    if (roll.answers == 0 && roll.echoes >= kEnoughAnswers) {
        tell_of_wait(worker, peer, connection.in_trouble_for,
                     "it has answered neither on the fabric nor through the launcher");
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
