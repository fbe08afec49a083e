#include "btl_openib/engine/heartbeats.h"

#include <fmt/format.h>

#include "btl_openib/engine/cards.h"
#include "btl_openib/engine/dialling.h"
#include "btl_openib/engine/path_choice.h"

namespace openib {
namespace {

// The first silent round can end two rounds after a death, so the last ends within the timeout.
constexpr unsigned kRoundsPerTimeout = 16;
constexpr unsigned kSilentRoundsToGiveUp = kRoundsPerTimeout - 2;
constexpr unsigned kSilentRoundsToDial = 4;
constexpr unsigned kUnansweredForAllPaths = 2;
constexpr unsigned kUnansweredForNameService = 4;
constexpr unsigned kAttemptsForFirstAnswer = 5;

}  // namespace

Duration Heartbeats::interval() const { return worker_.timeouts.reconnect / kRoundsPerTimeout; }

void Heartbeats::start(Peer& peer) {
    const Time due = Clock::now() + kAttemptsForFirstAnswer * worker_.timeouts.attempt;
    watches_.emplace(peer.name.key(), Watch{&peer, due});
    next_ = {};
    worker_.work.wake();
}

std::vector<Peer*> Heartbeats::stop(uint32_t job) {
    std::vector<Peer*> peers;
    for (const uint32_t rank : jobs_[job].ranks_tried) {
        if (auto watch = watches_.extract(ProcessName{job, rank}.key())) {
            end(watch.mapped());
            peers.push_back(watch.mapped().peer);
        }
    }
    jobs_.erase(job);
    return peers;
}

void Heartbeats::end(Watch& watch) {
    watch.peer->is_suspected = false;
    if (watch.peer->open() && watch.peer->contact.has_card()) send(watch, Handshake::Step::kDetach);
}

bool Heartbeats::awaits_first_answers(uint32_t job, Time now) const {
    return std::ranges::any_of(watches_, [&](const auto& entry) {
        const Watch& watch = entry.second;
        return watch.peer->name.job == job && watch.peer->open() && watch.answered_by == 0 &&
               now < watch.first_answer_due;
    });
}

void Heartbeats::on_answer(const Handshake& answer) {
    const auto found = watches_.find(answer.from.key());
    if (found == watches_.end() || found->second.peer->contact.secret != answer.reply_secret)
        return;
    Watch& watch = found->second;
    watch.unanswered = 0;
    watch.peer->is_suspected = false;
    jobs_[answer.from.job].outlives_ranks = answer.link_id != 0;
    // The ranks of a job start together, and must not all go on in step.
    if (std::exchange(watch.answered_by, answer.reply_secret) != answer.reply_secret) {
        watch.next = Clock::now() + interval() / 256 * (random_word() % 256);
        next_ = std::min(next_, watch.next);
        worker_.work.wake();
    }
}

Time Heartbeats::serve(Time now) {
    if (worker_.closing) {
        for (auto& [key, watch] : std::exchange(watches_, {})) end(watch);
        return kNever;
    }
    if (now < next_) return next_;
    next_ = kNever;
    for (auto& [key, watch] : watches_) {
        if (now >= watch.next) run_round(watch, now);
        next_ = std::min(next_, watch.next);
    }
    return next_;
}

// Rounds are counted, not time, because this process may have been stopped itself.
void Heartbeats::run_round(Watch& watch, Time now) {
    Peer& peer = *watch.peer;
    watch.next = now + interval();
    if (!peer.open() || !has_card(worker_, peer, now)) return;
    if (watch.answered_by != peer.contact.secret) {
        peer.is_suspected = false;
        watch.next = now + doubled(worker_.timeouts.ping, watch.unanswered,
                                   std::max(interval(), worker_.timeouts.ping));
    } else if (has_shown_life(watch)) {
        watch.silent_rounds = 0;
        peer.is_suspected = false;
    } else {
        mind_silence(watch, now);
    }
    if (peer.open() && !send(watch, Handshake::Step::kHeartbeat)) watch.first_answer_due = now;
    ++watch.unanswered;
}

bool Heartbeats::has_shown_life(Watch& watch) {
    const Peer& peer = *watch.peer;
    const bool moved =
        std::exchange(watch.stream_position, peer.stream_position()) != peer.stream_position();
    const bool probe_was_answered = std::ranges::any_of(peer.links, [&](const auto& link) {
        return link->id() == watch.probed_link && link->connected() && link->is_placed(watch.probe);
    });
    if (probe_was_answered) watch.probed_link = 0;
    return watch.unanswered == 0 || moved || probe_was_answered;
}

// A link that has been probed fails by itself if nothing answers, so its verdict is waited for.
void Heartbeats::mind_silence(Watch& watch, Time now) {
    Peer& peer = *watch.peer;
    if (!peer.attended || !wait_is_excused(worker_, peer, now)) ++watch.silent_rounds;
    if (watch.silent_rounds < kSilentRoundsToDial) return;
    peer.is_suspected = true;
    worker_.work.add_urgent(peer);
    Link* link = fastest_link(peer.links);
    if (link && link->id() != watch.probed_link && link->has_room() && link->confirm()) {
        watch.probed_link = link->id();
        watch.probe = link->last_request();
    }
    if (peer.connected() || watch.silent_rounds < kSilentRoundsToGiveUp) return;
    worker_.lose(peer,
                 fmt::format("The peer's job is connected to ours, and has given no sign of life "
                             "within {:g} s (btl_openib_reconnect_timeout). Check that it is "
                             "running. To wait for a rank in a debugger, set that timeout to 0",
                             seconds_of(worker_.timeouts.reconnect)));
}

// False if nothing can carry it.
bool Heartbeats::send(const Watch& watch, Handshake::Step step) {
    const Peer& peer = *watch.peer;
    const auto tell = [&](const Path& path) {
        worker_.connector.tell(step, peer.name, peer.contact.secret, path, 0);
    };
    const std::optional<Path> best = best_datagram_path(worker_, peer);
    if (best && watch.unanswered < kUnansweredForAllPaths) {
        tell(*best);
    } else if (best) {
        for (const Candidate& candidate : worker_.hosts.candidates(peer.contact)) {
            if (can_be_pinged(candidate.path) && worker_.ports[candidate.path.local_port].active)
                tell(complete(candidate.path, CarrierKind::kDatagram, peer.contact.card()));
        }
    }
    const bool has_name_service = worker_.config.carriers.has_name_service;
    if (has_name_service && (!best || watch.unanswered >= kUnansweredForNameService))
        tell(name_service_path());
    return best || has_name_service;
}

}  // namespace openib
