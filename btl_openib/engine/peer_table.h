// The peers, by name. Used under the data lock.
#pragma once

#include <unordered_map>

#include "btl_openib/engine/peer.h"

namespace openib {

class PeerTable {
public:
    PeerTable(ChannelContext& context, ProcessName self) : context_(context), self_(self) {}
    PeerTable(const PeerTable&) = delete;
    PeerTable& operator=(const PeerTable&) = delete;

    // Makes one if there is none.
    Peer& named(ProcessName name) {
        const auto [place, is_new] = peers_.try_emplace(name.key(), context_, name, name == self_);
        Peer& peer = place->second;
        if (!is_new) return peer;
        ++present_;
        context_.counters.peers += !peer.is_self;
        if (const auto grave = tombstones_.extract(name.key())) {
            peer.contact.secret = grave.mapped().secret;
            peer.sender.restart(grave.mapped().next_sent);
            peer.receiver.restart(context_.mailbox, grave.mapped().next_received);
            peer.released = true;
        }
        return peer;
    }
    Peer* find(ProcessName name) {
        const auto found = peers_.find(name.key());
        return found == peers_.end() ? nullptr : &found->second;
    }
    std::unordered_map<uint64_t, Peer>& all() { return peers_; }

    void set_state(Peer& peer, Peer::State state) {
        present_ += (peer.state == Peer::State::kGone) - (state == Peer::State::kGone);
        peer.state = state;
    }
    bool all_gone() const { return present_ == 0; }

    // Nothing may refer to the peer. It may not have forgotten us, so its numbers are kept.
    void forget(Peer& peer) {
        if (peer.traffic() != 0)
            tombstones_[peer.name.key()] = {peer.contact.secret, peer.sender.next(),
                                            peer.receiver.next()};
        set_state(peer, Peer::State::kGone);
        --context_.counters.peers;
        context_.counters.datagram_peers -= peer.counted_on_datagrams;
        peers_.erase(peer.name.key());
    }

private:
    friend struct EngineTables;

    struct Tombstone {
        uint64_t secret;
        uint32_t next_sent;
        uint32_t next_received;
    };

    ChannelContext& context_;
    const ProcessName self_;
    size_t present_ = 0;
    std::unordered_map<uint64_t, Peer> peers_;
    std::unordered_map<uint64_t, Tombstone> tombstones_;
};

}  // namespace openib
