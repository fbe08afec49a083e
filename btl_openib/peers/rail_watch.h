// Finds the dead and degraded rails that failover and striping would hide. It only observes: which
// rails carry traffic is decided elsewhere.
//
//     sound ---> suspected: pinged in rounds --- only the other rails answer ---> dead
//       ^------------------------------ it answers --------------------------------'
#pragma once

#include <map>
#include <set>

#include "btl_openib/peers/peer_table.h"
#include "btl_openib/peers/reporter.h"
#include "btl_openib/peers/routes.h"

namespace openib {

class RailWatch {
public:
    RailWatch(PeerTable& peers, const Routes& routes, const Reporter& reporter)
        : peers_(peers), routes_(routes), reporter_(reporter) {}

    // A rail to the peer's host has failed, or is wanted and missing.
    void suspect(const PeerRecord& peer, Time now);
    void note_pong(const PeerRecord& peer);
    // For a peer with several links whose work is moving.
    void watch_shares(const PeerRecord& peer, Time now);
    // Gives the time for the next call.
    Time serve(Time now);

private:
    // A rail is dead if it stays silent over many rounds in which its peer is heard on another. So
    // a peer that is slow or stopped condemns no rail.
    struct Check {
        ProcessName peer;
        Time started;
        Time next_round;
        uint32_t stream_position;
        unsigned rounds = 0;
        unsigned rounds_heard = 0;
        bool ponged = false;
    };

    struct DeadRail {
        const Card* host;
        Path path;
        std::vector<const PathHealth*> addresses;
        Time since;
        health::Event event;
    };

    struct Lag {
        Time since;
        uint64_t port_bytes = 0;
        unsigned looks = 0;
        bool told = false;
    };

    struct Survey {
        const Candidate* working = nullptr;
        std::vector<const Candidate*> missing;
    };

    Survey survey(const PeerRecord& peer);
    // False when it is over.
    bool run_round(Check& check, Time now);
    void condemn(const PeerRecord& peer, const Survey& rails, Time since, Time now);
    void compare_speeds(const PeerRecord& peer);

    PeerTable& peers_;
    const Routes& routes_;
    const Reporter& reporter_;
    std::map<const Card*, Check> checks_;  // by host
    std::vector<DeadRail> dead_;
    std::set<const Card*> slow_hosts_;
    std::map<const PathHealth*, Lag> lags_;
};

}  // namespace openib
