// Gives our few rings to the peers that earn one, and takes the rings that peers offer us. A ring
// is named by its seed. Its writer gives it back when asked, and when the link that it wrote
// through has gone. Used under the data lock.
#pragma once

#include "btl_openib/path/channel_table.h"

namespace openib {

class Rings {
public:
    Rings(ChannelSet& set, ChannelTable& channels);

    // The reader's side. Those with a ring here, and then a null.
    Channel* const* polled() const { return polled_.data(); }
    // Puts the first of them last.
    void rotate() { std::rotate(polled_.begin(), polled_.begin() + 1, polled_.end() - 1); }
    // For a small message that came by send.
    void count_message(Channel& channel, const Link& link) {
        if (++channel.ring_account().small_messages >= threshold_) [[unlikely]]
            on_earned(channel, link);
    }
    std::vector<WorkerControl::RingHolder> holders() const;
    void recall(Channel& channel);
    bool is_recalling(ProcessName peer) const;
    void on_return(Channel& channel, uint64_t seed, bool unaffordable);
    // The peer must have no way left to write to it.
    void take_back(Channel& channel);
    // After a notice may have been lost.
    void repeat_offer(Channel& channel);

    // The writer's side. False for an offer that is malformed.
    bool on_offer(Link& link, const RingOffer& offer);
    void on_recall(Channel& channel, uint64_t seed);

private:
    struct Ring {
        Channel* channel;
        uint64_t seed;
        std::unique_ptr<Slab> slab{};  // null while it is being registered
        uint64_t ordered_link = 0;
        bool recalled = false;
    };

    Ring* ring_of(const Channel& channel);
    void on_earned(Channel& channel, const Link& link);
    void create(uint64_t seed, uint64_t ordered_link);
    void on_mirror(ProcessName name, uint64_t link_id, const RingOffer& offer,
                   std::unique_ptr<Slab>& slab);

    std::vector<Channel*> polled_{nullptr};
    ChannelSet& set_;
    ChannelTable& channels_;
    Provisioner& provisioner_;
    const int64_t threshold_;
    const uint32_t slots_;
    const size_t most_;
    uint64_t last_seed_;  // they grow, so that a writer can tell an old offer
    std::vector<Ring> rings_;
};

}  // namespace openib
