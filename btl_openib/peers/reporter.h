// Tells the user, and the embedder's account of link health, what has happened.
#pragma once

#include "btl_openib/peers/peer_record.h"

namespace openib {

class Reporter {
public:
    explicit Reporter(Process& process) : process_(process) {}

    // "rank 0 on alpha (mlx5_0:1) and rank 3 on beta (mlx5_1:1)". Each `path` may be null.
    std::string name_both_ends(const PeerRecord& peer, const Path* path) const;
    void trace(std::string_view what, const PeerRecord& peer, const Path* path) const;

    // The caller adds the cause and the pause.
    health::Event event_between(health::Kind kind, const PeerRecord& peer, const Path* path) const;
    void record(health::Event event) const;
    // For a link that worked and has failed, and then for when its traffic flows again.
    void record_link_event(health::Kind kind, const PeerRecord& peer, const Link& link,
                           Time now) const;
    void record_port_event(health::Kind kind, const Port& port, std::string cause,
                           Duration pause = {}) const;

private:
    Process& process_;
};

}  // namespace openib
