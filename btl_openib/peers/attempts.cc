#include "btl_openib/peers/attempts.h"

namespace openib {
namespace {

using AttemptTurn = Attempt::Turn;

constexpr Duration kNameServiceAttempt = std::chrono::seconds(30);

Duration longest_silence(const CarrierConfig& config, CarrierKind carrier) {
    if (carrier == CarrierKind::kDatagram) return config.datagram_resend * config.datagram_attempts;
    return carrier == CarrierKind::kRdmacm ? config.rdmacm_resolve_timeout : kNameServiceAttempt;
}

}  // namespace

bool Attempts::wait_is_excused(const PeerRecord& peer, Time now) const {
    if (trouble_.is_at_a_limit(peer) && peers_.linked().empty()) return false;
    return waits_for_slot(peer) || std::ranges::any_of(of(peer), [&](const Attempt& attempt) {
               return attempt.turn == AttemptTurn::kOurs ||
                      (attempt.turn == AttemptTurn::kPeerIsBusy &&
                       now - attempt.news_at < 2 * timeouts_.attempt);
           });
}

bool Attempts::has_slot(const PeerRecord& peer, bool first_in_line) const {
    return peer.is_self || ((first_in_line || !slots_.has_line()) && may_connect());
}

void Attempts::wait_for_slot(PeerRecord& peer, Time now) {
    all_[peer].waits_for_slot = true;
    slots_.join_line(peer);
    eviction_.note_demand(peer, now);
}

void Attempts::serve_line(const std::function<bool(const PeerRecord&)>& still_waits,
                          const std::function<void(PeerRecord&)>& go_on) {
    for (size_t turns = slots_.line().size(); turns != 0; --turns) {
        PeerRecord& peer = *slots_.line().front();
        const bool waits = still_waits(peer);
        if (waits && !may_connect()) return;
        slots_.leave_line();
        all_[peer].waits_for_slot = false;
        if (waits) go_on(peer);
        peers_.look_soon(peer);
    }
}

void Attempts::start(const PeerRecord& peer, const Candidate& candidate, bool optional, Time now,
                     uint64_t id) {
    const Path path = complete(candidate.path, candidate.path.carrier, peer.contact().card());
    all_[peer].open.push_back({id, path, optional, now});
    connector_.start({peer.name(), peer.contact().secret, path, id, optional,
                      peer.is_self ? LinkSlots::uncounted() : slots_.take(true)});
}

void Attempts::on_news(const PeerRecord& peer, uint64_t id, LinkOwner::AttemptNews news, Time now) {
    using enum LinkOwner::AttemptNews;
    if (std::ranges::count(of(peer), id, &Attempt::id) == 0) return;
    Attempt& attempt = *std::ranges::find(all_[peer].open, id, &Attempt::id);
    attempt.news_at = now;
    attempt.turn = news == kAsked  ? AttemptTurn::kPeers
                   : news == kBusy ? AttemptTurn::kPeerIsBusy
                                   : AttemptTurn::kOurs;
    if (news == kAsked) {
        trouble_.forget_own_limit(peer);
        return peers_.look_soon(peer);
    }
    // The other carriers take another way than the data.
    if (attempt.path.carrier == CarrierKind::kDatagram)
        peers_.process.hosts.note_verdict(peer.contact(), attempt.path, true, now);
}

bool Attempts::end(const PeerRecord& peer, uint64_t id, const Failure* failure, Time now) {
    const auto found = std::ranges::find(of(peer), id, &Attempt::id);
    if (found == of(peer).end()) return false;
    const Attempt ended = *found;
    all_[peer].open.erase(found);
    if (!peer.is_self) slots_.note_attempt_ended();
    if (!failure || failure->cause == Cause::kClosed) return true;

    back_off(peer, ended.path, now, ended.optional);
    note_path_failure(peer, ended.path, *failure, ended.started_at, now);
    if (failure->is_fault() && !ended.optional) trouble_.note_fault(peer, {ended.path, *failure});
    // The processes of one host draw on the same adapter.
    if (failure->cause == Cause::kPeerLimit &&
        peer.contact().host_card().host == peers_.process.card.host)
        slots_.on_limit(now);
    return true;
}

void Attempts::back_off(const PeerRecord& peer, const Path& path, Time now, bool optional) {
    constexpr size_t kMostRemembered = 32;
    Progress& progress = all_[peer];
    progress.pace.note(now, timeouts_.attempt / (optional ? 4 : 200), timeouts_.attempt);
    if (progress.failed.size() == kMostRemembered) progress.failed.erase(progress.failed.begin());
    progress.failed.push_back(path);
}

template <class Test>
void Attempts::cancel(const PeerRecord& peer, Cause cause, Time now, Test test) {
    const Failure failure{cause};
    for (size_t index = of(peer).size(); index-- != 0;) {
        const Attempt& attempt = of(peer)[index];
        if (!test(attempt)) continue;
        connector_.forget(attempt.id, true);
        end(peer, attempt.id, &failure, now);
    }
}

void Attempts::cancel_all(const PeerRecord& peer, Cause cause, Time now) {
    cancel(peer, cause, now, [](const Attempt&) { return true; });
}

void Attempts::cancel_silent(const PeerRecord& peer, Time now) {
    cancel(peer, Cause::kNoAnswer, now, [&](const Attempt& attempt) {
        const Duration limit =
            longest_silence(peers_.process.config.carriers, attempt.path.carrier);
        return attempt.turn != AttemptTurn::kOurs &&
               now - attempt.news_at > (attempt.optional ? std::min(limit, timeouts_.link) : limit);
    });
}

// An attempt that has been answered is left to finish, as the peer may be counting on it.
void Attempts::on_link_ready(const PeerRecord& peer, const Link& link, Time now) {
    cancel(peer, Cause::kClosed, now, [&](const Attempt& attempt) {
        return (attempt.turn != AttemptTurn::kOurs || attempt.news_at == Time{}) && !peer.is_self &&
               (!attempt.optional || share_a_port(attempt.path, link.path()));
    });
    if (Progress* progress = all_.find(peer)) {
        progress->pace = {};
        progress->failed.clear();
    }
}

void Attempts::note_path_failure(const PeerRecord& peer, const Path& path, const Failure& failure,
                                 Time since, Time now) {
    if (!failure.blames_path()) return;
    // All that one fault breaks counts once.
    RemoteHosts& hosts = peers_.process.hosts;
    const PathHealth& health = hosts.health(path);
    if (health.proven() || since > health.failed_at)
        hosts.note_verdict(peer.contact(), path, false, now);
    rail_watch_.suspect(peer, now);
}

void Attempts::rest(const PeerRecord& peer) {
    const bool waits = waits_for_slot(peer);
    all_.erase(peer);
    if (waits) all_[peer].waits_for_slot = true;
}

}  // namespace openib
