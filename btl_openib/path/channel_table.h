// A worker's channels, by their peer's name. Used under the data lock.
#pragma once

#include <unordered_map>

#include "btl_openib/path/peer.h"

namespace openib {

class ChannelTable {
public:
    explicit ChannelTable(ChannelSet& set) : set_(set) {}
    ChannelTable(const ChannelTable&) = delete;
    ChannelTable& operator=(const ChannelTable&) = delete;

    static Channel& of(Peer& peer) { return peer.channel_; }

    // Makes one if there is none.
    Channel& named(ProcessName name) {
        if (Channel* known = find(name)) return *known;
        if (free_indices_.empty()) {
            free_indices_.push_back(by_index_.size());
            by_index_.push_back(nullptr);
        }
        const uint32_t index = free_indices_.back();
        free_indices_.pop_back();
        Peer& peer = peers_.try_emplace(name.key(), set_, name, index).first->second;
        Channel& channel = *(by_index_[index] = &of(peer));
        set_.resources.counters.peers += !peer.is_self;
        if (const auto grave = tombstones_.find(name.key()); grave != tombstones_.end()) {
            channel.contact().secret = grave->second.secret;
            channel.sender().restart(grave->second.next_sent);
            channel.receiver().restart(set_.resources.mailbox, grave->second.next_received);
        }
        return channel;
    }

    Channel* find(ProcessName name) {
        const auto found = peers_.find(name.key());
        return found == peers_.end() ? nullptr : &of(found->second);
    }
    // The channel of a datagram's sender, if it is in the short form and its key is right.
    [[gnu::always_inline]] Channel* sender_of_short(ByteView datagram) const {
        if (datagram.size() < sizeof(FragmentHeader) + sizeof(DatagramKey)) return nullptr;
        const DatagramKey key = *read_plain<DatagramKey>(datagram.last(sizeof(DatagramKey)));
        const uint64_t secret = set_.datagrams.secret();
        const uint32_t handle = handle_in(key, secret);
        Channel* channel = handle < by_index_.size() ? by_index_[handle] : nullptr;
        const bool is_right = channel &&
                              key == datagram_key(secret, handle, channel->contact().secret) &&
                              channel->datagrams().has_address();
        return is_right ? channel : nullptr;
    }
    bool was_forgotten(ProcessName name) const { return tombstones_.contains(name.key()); }

    template <class Visit>
    void for_each(Visit visit) {
        for (Channel* channel : by_index_) {
            if (channel) visit(*channel);
        }
    }

    // Nothing may refer to the channel. Its peer may not have forgotten us, so its numbers are
    // kept.
    void forget(Channel& channel) {
        const uint64_t key = channel.name().key();
        tombstones_.erase(key);
        if (channel.traffic() != 0)
            tombstones_[key] = {channel.contact().secret, channel.sender().next(),
                                channel.received()};
        channel.set_gate(Gate::kGone);
        --set_.resources.counters.peers;
        by_index_[free_indices_.emplace_back(channel.peer().index)] = nullptr;
        peers_.erase(key);
    }

    static status::Entries status();

private:
    struct Tombstone {
        uint64_t secret;
        uint32_t next_sent;
        uint32_t next_received;
    };

    ChannelSet& set_;
    std::unordered_map<uint64_t, Peer> peers_;
    status::Rows<Channel*> by_index_;
    std::vector<uint32_t> free_indices_;
    std::unordered_map<uint64_t, Tombstone> tombstones_;
};

}  // namespace openib
