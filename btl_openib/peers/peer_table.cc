#include "btl_openib/peers/peer_table.h"

#include <stdexcept>

namespace openib {
namespace {

Gate gate_in(PeerRecord::State state) {
    using enum PeerRecord::State;
    if (state < kLeaving) return Gate::kOpen;
    if (state == kLeaving) return Gate::kLeaving;
    return state == kClosing || state == kFailing ? Gate::kClosing : Gate::kGone;
}

bool may_follow(PeerRecord::State state, PeerRecord::State next) {
    using enum PeerRecord::State;
    if (state >= kFailing) return next == kLost;
    if (state < kLeaving) return next != kGone && next != kLost;
    if (next == kClosing || next == kFailing) return true;
    return state == kClosing ? next == kGone : state == kGone && next == kKnown;
}

}  // namespace

PeerRecord& PeerTable::named(ProcessName name) {
    if (PeerRecord* known = find(name)) return *known;
    bool was_forgotten = false;
    ChannelControl& channel = worker.channel(name, was_forgotten);
    ++present_;
    while (peers_.size() <= channel.index()) peers_.emplace_back();
    return peers_[channel.index()].emplace(channel, name == process.name, was_forgotten);
}

PeerRecord* PeerTable::find(ProcessName name) {
    const ChannelControl* channel = worker.find_channel(name);
    const bool is_known = channel && channel->index() < peers_.size() && peers_[channel->index()];
    return is_known ? &*peers_[channel->index()] : nullptr;
}

void PeerTable::on_first_link(PeerRecord& peer) {
    linked_.push_back(&peer);
    worker.domain().counters.linked_peers += !peer.is_self;
}

void PeerTable::on_last_link_gone(PeerRecord& peer) {
    std::erase(linked_, &peer);
    worker.domain().counters.linked_peers -= !peer.is_self;
}

void PeerTable::enter(PeerRecord& peer, PeerRecord::State state) {
    if (state == peer.state_) return;
    if (!may_follow(peer.state_, state)) throw std::logic_error("a peer's state cannot change so");
    const Gate before = gate_in(peer.state_);
    present_ += peer.has_ended();
    peer.state_ = state;
    present_ -= peer.has_ended();
    if (gate_in(state) != before) peer.channel.set_gate(gate_in(state));
}

bool PeerTable::some_open_peer_lacks_last_messages() const {
    return std::ranges::any_of(peers_, [this](const auto& peer) {
        return peer && peer->open() && lacks_last_messages(*peer);
    });
}

void PeerTable::release(PeerRecord& peer, Time now) {
    peer.released_ = true;
    if (--peer.users_ != 0 || is_of_our_job(peer)) return;
    departures_[peer].released_at = now;
    look_soon(peer);
}

void PeerTable::pin(PeerRecord& peer, bool pinned) {
    if (is_of_our_job(peer)) return;
    departures_[peer].pinned = pinned;
    if (!pinned) look_soon(peer);
}

void PeerTable::forget_or_keep(PeerRecord& peer, Time now) {
    using Leftovers = WorkerControl::Leftovers;
    const Departure& departure = departures_.of(peer);
    if (!peer.is_released() || is_of_our_job(peer) || peer.lost() || closing_ || departure.pinned)
        return;
    const ProcessName name = peer.name();
    const Leftovers leftovers = worker.leftovers(name);
    if (leftovers == Leftovers::kForGood) return;
    const Time due = leftovers == Leftovers::kForNow
                         ? now + process.timeouts.watch
                         : departure.released_at + process.timeouts.attempt;
    if (due > now) return look_at(peer, due);
    present_ -= !peer.has_ended();
    departures_.erase(peer);
    peers_[peer.channel.index()].reset();
    worker.forget(name);
}

void PeerTable::look_at(PeerRecord& peer, Time due) {
    const Time before = std::exchange(peer.due_, due);
    if (before == due) return;
    if (before != kNever) deadlines_.erase({before, peer.name().key()});
    if (due != kNever) deadlines_.emplace(due, peer.name().key());
}

std::vector<WorkItem*> PeerTable::take_due(Time now) {
    while (next_deadline() <= now) {
        PeerRecord& peer = named(ProcessName::from_key(deadlines_.begin()->second));
        look_at(peer, kNever);
        look_soon(peer);
    }
    return work_.take();
}

}  // namespace openib
