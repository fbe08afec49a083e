#include "btl_openib/peers/roll_call.h"

namespace openib {
namespace {

// They begin a quarter of the way to the timeout, and are an eighth of it apart.
constexpr uint8_t kRollCalls = 6;
// A peer that has only just been continued answers once, and must have time to connect.
constexpr uint8_t kEnoughAnswers = 3;
constexpr Duration kShortestRollCall = std::chrono::milliseconds(200);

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

bool have_the_same_ports(const Contact& one, const Contact& other) {
    return one.has_card() && other.has_card() && &one.host_card() == &other.host_card();
}

}  // namespace

void RollCall::tell_of_wait(const PeerRecord& peer, Duration silence, const char* cause) {
    if (std::exchange(all_[peer].was_told, true)) return;
    health::Event event = reporter_.event_between(health::Kind::kPeerStopped, peer, nullptr);
    event.cause = cause;
    event.pause = silence;
    reporter_.record(std::move(event));
}

// Only for the job's own ranks does the launcher report a death. Our own limit is no fault of the
// peer's. One that is at its limit answers the calls.
bool RollCall::may_wait_for(const PeerRecord& peer) const {
    const std::optional<Fault>& fault = trouble_.first_fault(peer);
    return process_.config.wait_for_stopped && peers_.is_of_our_job(peer) && !peer.is_self &&
           peer.contact().secret != 0 && peer.has_work() &&
           !(fault && fault->failure.cause == Cause::kLimit);
}

// A neighbour whose card has to be fetched is pinged from the next call on.
void RollCall::call_on_the_fabric(const PeerRecord& peer, Time now) {
    if (!peer.contact().has_card()) return;
    routes_.ping_all(peer);
    for (const ProcessName name : neighbours_of(process_, peer.name())) {
        if (name == process_.name) continue;
        PeerRecord& neighbour = peers_.named(name);
        if (!neighbour.lost() && cards_.obtain(neighbour, now) &&
            have_the_same_ports(peer.contact(), neighbour.contact()))
            routes_.ping_all(neighbour);
    }
}

bool RollCall::has_run_out_of_time(const PeerRecord& peer, Time now) {
    const Duration limit = process_.timeouts.reconnect;
    const Duration silence = trouble_.time_in(peer);
    const bool is_overdue = silence >= limit;
    const bool has_name_service = process_.config.carriers.has_name_service;
    if (!may_wait_for(peer) || silence < limit / 4) {
        if (Wait* wait = all_.find(peer)) wait->round = {};
        return is_overdue;
    }
    Round& round = all_[peer].round;
    if (is_overdue && round.answers >= kEnoughAnswers) return true;
    if (now < round.next) return false;
    if (round.calls < kRollCalls) {
        ++round.calls;
        round.awaits_answer = round.awaits_echo = true;
        round.next = now + std::max(limit / 8, kShortestRollCall);
        has_name_service ? connector_.call_roll(peer.name(), peer.contact().secret)
                         : call_on_the_fabric(peer, now);
        return false;
    }
    if (!is_overdue) return false;
    if (round.echoes == 0) return true;
    if (round.answers == 0 && round.echoes >= kEnoughAnswers) {
        tell_of_wait(peer, silence,
                     has_name_service
                         ? "it has answered neither on the fabric nor through the launcher"
                         : "only other ranks of its host have answered");
    }
    round = {};
    trouble_.restart_time(peer);
    return false;
}

void RollCall::on_answer(const PeerRecord& peer, bool is_echo) {
    Wait* wait = all_.find(peer);
    if (!wait) return;
    Round& round = wait->round;
    bool& awaited = is_echo ? round.awaits_echo : round.awaits_answer;
    (is_echo ? round.echoes : round.answers) += awaited;
    awaited = false;
}

void RollCall::on_pong(const PeerRecord& from, bool is_closing) {
    if (process_.config.carriers.has_name_service || !peers_.is_of_our_job(from)) return;
    on_answer(from, false);
    if (is_closing) return;
    for (const ProcessName name : neighbours_of(process_, from.name())) {
        const PeerRecord* silent = peers_.find(name);
        if (silent && have_the_same_ports(silent->contact(), from.contact()))
            on_answer(*silent, true);
    }
}

void RollCall::note_unacknowledged_wait(const PeerRecord& peer, bool moved) {
    if (moved) return rest(peer);
    Wait& wait = all_[peer];
    const bool waits =
        peer.channel.has_messages() && !peer.channel.is_paused() && !peer.awaits_fence();
    wait.unacknowledged_for =
        waits ? wait.unacknowledged_for + process_.timeouts.watch : Duration{};
    if (wait.unacknowledged_for >= process_.timeouts.reconnect)
        tell_of_wait(peer, wait.unacknowledged_for, "only its adapter has answered");
}

}  // namespace openib
