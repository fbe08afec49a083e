// Gives our few rings to the peers that are busy now, and takes the rings that peers offer us.
// A ring is named by its seed. Its writer gives it back when asked, and when the link that it wrote
// through has gone. Used under the data lock.
#pragma once

#include <memory>
#include <vector>

#include "btl_openib/engine/peer.h"

namespace openib {

struct Worker;

class Rings {
public:
    explicit Rings(Worker& worker);

    // The reader's side. The first counts a small message that came by send.
    void count_message(Peer& peer) {
        if (most_ != 0 && ++peer.connection().small_messages >= threshold_) on_busy_peer(peer);
    }
    void on_return(Peer& peer, uint64_t seed, bool unaffordable);
    // The peer must have no way left to write to it.
    void take_back(Peer& peer);
    // After a notice may have been lost.
    void repeat_offer(Peer& peer);
    // The peer must have a ring here.
    RingOffer offer_for(const Peer& peer);
    bool is_recalling(const Peer& peer) const;

    // The writer's side. False for an offer that is malformed.
    bool on_offer(Link& link, const RingOffer& offer);
    void on_recall(Peer& peer, uint64_t seed);

private:
    struct Ring {
        Peer* peer;
        uint64_t seed;
        std::unique_ptr<Slab> slab{};  // null while it is being registered
        uint32_t next_when_seen = 0;
        Time busy_at{};
        bool recalled = false;
    };

    Ring* ring_of(const Peer& peer);
    void on_busy_peer(Peer& peer);
    void create(Peer& peer);
    void recall_quiet_ring(Time candidate_busy_since, Time now);
    void on_mirror(ProcessName name, uint64_t link_id, const RingOffer& offer,
                   std::unique_ptr<Slab>& slab);

    Worker& worker_;
    const int64_t threshold_;
    const uint32_t slots_;
    const size_t most_;
    uint64_t last_seed_;  // they grow, so that a writer can tell an old offer
    std::vector<Ring> rings_;
};

}  // namespace openib
