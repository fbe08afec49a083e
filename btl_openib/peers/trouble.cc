#include "btl_openib/peers/trouble.h"

#include <fmt/format.h>

namespace openib {

void Trouble::note_fault(const PeerRecord& peer, const Fault& fault) {
    std::optional<Fault>& first = all_[peer].first_fault;
    if (!first || fault.failure.is_limit() || fault.ended_a_link > first->ended_a_link)
        first = fault;
}

void Trouble::forget_own_limit(const PeerRecord& peer) {
    if (first_fault(peer) && first_fault(peer)->failure.cause == Cause::kLimit)
        all_[peer].first_fault.reset();
}

void Trouble::clear(const PeerRecord& peer) {
    if (Account* account = all_.find(peer))
        *account = {.first_fault = {}, .suspected = account->suspected};
}

void Trouble::restart_time(const PeerRecord& peer) {
    if (Account* account = all_.find(peer)) account->time_in = {};
}

void Trouble::suspect(const PeerRecord& peer, bool suspected) {
    if (suspected != is_suspected(peer)) all_[peer].suspected = suspected;
}

// A fabric may pass no datagrams, so messages that stay unanswered need a link in the end.
bool Trouble::needs_link(const PeerRecord& peer) const {
    const Account& account = all_.of(peer);
    return peer.channel.needs_link() || account.suspected ||
           (peer.state() != PeerRecord::State::kDormant && peer.awaits_fence()) ||
           (peer.channel.has_messages() && account.time_in > 10 * peers_.process.timeouts.attempt);
}

void Trouble::lose(PeerRecord& peer, std::string_view reason, std::optional<Fault> fault) {
    if (peer.lost()) return;
    peers_.enter(peer, PeerRecord::State::kFailing);
    peers_.look_now(peer);
    if (!fault) fault = first_fault(peer);
    health::Event event =
        reporter_.event_between(health::Kind::kLoss, peer, fault ? &fault->path : nullptr);
    event.cause = fmt::format("{}{}", fault ? fault->failure.text() + ". " : "", reason);
    peers_.process.host.log.report("lost", health::describe(event));
    reporter_.record(std::move(event));
    peers_.worker.lose(peer.name(), peers_.lacks_last_messages(peer));
}

}  // namespace openib
