// The end of a connection: goodbyes, and a peer that comes back with a new engine.
//
//     open --- we close and its work is done, or it says goodbye ---> Leaving
//       |                                                                | both have said it,
//       |                                                                v or time is up
//       '--- it shows a new secret -----------------------------------> Closing
//                                                                        | its links have gone
//     Known <--- its new engine is known; kept messages go to that ---- Gone
//
// A lost peer takes the last two steps as Failing and Lost.
#pragma once

#include "btl_openib/peers/recovery.h"

namespace openib {

class Closer {
public:
    // `on_reopened` lets the other machines forget the peer's old engine.
    Closer(PeerTable& peers, const Routes& routes, const Reporter& reporter, Trouble& trouble,
           Cards& cards, Attempts& attempts, Farewells& farewells, Recovery& recovery,
           std::function<void(PeerRecord&)> on_reopened)
        : peers_(peers),
          timeouts_(peers.process.timeouts),
          routes_(routes),
          reporter_(reporter),
          trouble_(trouble),
          cards_(cards),
          attempts_(attempts),
          farewells_(farewells),
          recovery_(recovery),
          on_reopened_(std::move(on_reopened)) {}

    // Takes a peer as far along the diagram as it can go now. It is for one that is not open, and
    // for all once our engine is closing. Gives the time for the next call.
    Time advance(PeerRecord& peer, Time now);
    void on_goodbye(PeerRecord& peer, const event::Goodbye& goodbye);
    void on_restart(PeerRecord& peer, uint64_t secret);
    void rest(const PeerRecord& peer) { all_.erase(peer); }

private:
    struct Parting {
        Time waiting_since = kNever;  // in the present state
        Time next_goodbye{};
        uint8_t datagram_goodbyes = 0;
        uint64_t next_secret = 0;  // of the engine that has taken its place
    };

    void enter(PeerRecord& peer, PeerRecord::State state);
    bool has_waited(const PeerRecord& peer, Time now, Duration long_enough);
    void start_leaving(PeerRecord& peer);
    void cancel_attempts(const PeerRecord& peer);
    Time exchange_goodbyes(const PeerRecord& peer, Time now);
    void plan_farewell(const PeerRecord& peer, Time now);
    bool finish_closing(PeerRecord& peer);
    void reopen(PeerRecord& peer);
    Time await_return(PeerRecord& peer, Time now);

    PeerTable& peers_;
    const Timeouts& timeouts_;
    const Routes& routes_;
    const Reporter& reporter_;
    Trouble& trouble_;
    Cards& cards_;
    Attempts& attempts_;
    Farewells& farewells_;
    Recovery& recovery_;
    const std::function<void(PeerRecord&)> on_reopened_;
    PerPeer<Parting> all_;
};

}  // namespace openib
