#include "btl_openib/peers/heartbeats.h"

#include "btl_openib/link/rails.h"

#include <fmt/format.h>

namespace openib {
namespace {

// The first silent round can end two rounds after a death, so the last ends within the timeout.
constexpr unsigned kRoundsPerTimeout = 16;
constexpr unsigned kSilentRoundsToGiveUp = kRoundsPerTimeout - 2;
constexpr unsigned kSilentRoundsToConnect = 4;
constexpr unsigned kUnansweredForAllPaths = 2;
constexpr unsigned kUnansweredForNameService = 4;
constexpr unsigned kAttemptsForFirstAnswer = 5;

}  // namespace

Duration Heartbeats::interval() const {
    return peers_.process.timeouts.reconnect / kRoundsPerTimeout;
}

void Heartbeats::start(PeerRecord& peer, Time now) {
    const Time due = now + kAttemptsForFirstAnswer * peers_.process.timeouts.attempt;
    watches_.emplace(peer.name().key(), Watch{&peer, due});
    next_ = {};
    peers_.wake();
}

std::vector<PeerRecord*> Heartbeats::stop(uint32_t job, Time now) {
    std::vector<PeerRecord*> peers;
    for (const uint32_t rank : jobs_[job].ranks_tried) {
        if (auto watch = watches_.extract(ProcessName{job, rank}.key())) {
            end(watch.mapped(), now);
            peers.push_back(watch.mapped().peer);
        }
    }
    jobs_.erase(job);
    return peers;
}

void Heartbeats::end(Watch& watch, Time now) {
    trouble_.suspect(*watch.peer, false);
    if (watch.peer->open() && watch.peer->contact().has_card())
        send(watch, Handshake::Step::kDetach, now);
}

bool Heartbeats::awaits_first_answers(uint32_t job, Time now) const {
    return std::ranges::any_of(watches_, [&](const auto& entry) {
        const Watch& watch = entry.second;
        return watch.peer->name().job == job && watch.peer->open() && watch.answered_by == 0 &&
               now < watch.first_answer_due;
    });
}

void Heartbeats::on_answer(const Handshake& answer, Time now) {
    const auto found = watches_.find(answer.from.key());
    if (found == watches_.end() || found->second.peer->contact().secret != answer.reply_secret)
        return;
    Watch& watch = found->second;
    watch.unanswered = 0;
    trouble_.suspect(*watch.peer, false);
    jobs_[answer.from.job].outlives_ranks = answer.link_id != 0;
    // The ranks of a job start together, and must not all go on in step.
    if (std::exchange(watch.answered_by, answer.reply_secret) != answer.reply_secret) {
        watch.next = now + interval() / 256 * (random_word() % 256);
        next_ = std::min(next_, watch.next);
        peers_.wake();
    }
}

Time Heartbeats::serve(Time now) {
    if (peers_.closing()) {
        for (auto& [key, watch] : std::exchange(watches_, {})) end(watch, now);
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
    PeerRecord& peer = *watch.peer;
    watch.next = now + interval();
    if (!peer.open() || !cards_.obtain(peer, now)) return;
    if (watch.answered_by != peer.contact().secret) {
        trouble_.suspect(peer, false);
        watch.next = now + doubled(peers_.process.timeouts.ping, watch.unanswered,
                                   std::max(interval(), peers_.process.timeouts.ping));
    } else if (has_shown_life(watch)) {
        watch.silent_rounds = 0;
        trouble_.suspect(peer, false);
    } else {
        mind_silence(watch, now);
    }
    if (peer.open() && !send(watch, Handshake::Step::kHeartbeat, now)) watch.first_answer_due = now;
    ++watch.unanswered;
}

bool Heartbeats::has_shown_life(Watch& watch) {
    const PeerRecord& peer = *watch.peer;
    const bool moved = std::exchange(watch.stream_position, peer.channel.stream_position()) !=
                       peer.channel.stream_position();
    const bool probe_was_answered = std::ranges::any_of(peer.links(), [&](const auto& link) {
        return link->id() == watch.probed_link && link->connected() && link->is_placed(watch.probe);
    });
    if (probe_was_answered) watch.probed_link = 0;
    return watch.unanswered == 0 || moved || probe_was_answered;
}

// A link that has been probed fails by itself if nothing answers, so its verdict is waited for.
void Heartbeats::mind_silence(Watch& watch, Time now) {
    PeerRecord& peer = *watch.peer;
    if (!attempts_.wait_is_excused(peer, now)) ++watch.silent_rounds;
    if (watch.silent_rounds < kSilentRoundsToConnect) return;
    trouble_.suspect(peer, true);
    peers_.look_now(peer);
    Link* link = fastest_link(peer.links());
    if (link && link->id() != watch.probed_link && link->has_room() && link->confirm()) {
        watch.probed_link = link->id();
        watch.probe = link->last_request();
    }
    if (peer.connected() || watch.silent_rounds < kSilentRoundsToGiveUp) return;
    trouble_.lose(peer,
                  fmt::format("The peer's job is connected to ours, and has given no sign of life "
                              "within {:g} s (btl_openib_reconnect_timeout). Check that it is "
                              "running. To wait for a rank in a debugger, set that timeout to 0",
                              seconds_of(peers_.process.timeouts.reconnect)));
}

// False if nothing can carry it.
bool Heartbeats::send(const Watch& watch, Handshake::Step step, Time now) {
    const PeerRecord& peer = *watch.peer;
    const auto tell = [&](const Path& path) {
        connector_.tell(step, peer.name(), peer.contact().secret, path, 0);
    };
    const std::optional<Path> best = routes_.best_datagram_path(peer, now);
    if (best && watch.unanswered < kUnansweredForAllPaths) {
        tell(*best);
    } else if (best) {
        for (const Candidate& candidate : routes_.candidates(peer)) {
            if (can_be_pinged(candidate.path) && routes_.is_up(candidate.path))
                tell(complete(candidate.path, CarrierKind::kDatagram, peer.contact().card()));
        }
    }
    const bool has_name_service = peers_.process.config.carriers.has_name_service;
    if (has_name_service && (!best || watch.unanswered >= kUnansweredForNameService))
        tell(name_service_path());
    return best || has_name_service;
}

}  // namespace openib
