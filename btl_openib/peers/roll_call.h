// Tells a peer that is stopped, as in a debugger, from one that runs and that no path reaches.
//
// The fabric cannot, so the peer is called through the job's name service, which does not use the
// fabric. We call ourselves each time too: silence means something only if that echo comes back.
// Where there is no name service, the peer is pinged, and so are its neighbours on its host: if
// they answer on the same ports, the fabric is not what keeps it silent.
//
//     a quarter of the timeout ---> six calls ---> it has answered, or nobody has: it is given up
//                ^--------- only echoes have come: it is stopped, and is waited for
#pragma once

#include "btl_openib/connect/connector.h"
#include "btl_openib/peers/cards.h"
#include "btl_openib/peers/routes.h"

namespace openib {

class RollCall {
public:
    RollCall(PeerTable& peers, const Routes& routes, const Reporter& reporter, Trouble& trouble,
             Cards& cards, Connector& connector)
        : peers_(peers),
          process_(peers.process),
          routes_(routes),
          reporter_(reporter),
          trouble_(trouble),
          cards_(cards),
          connector_(connector) {}

    // For a peer that is out of reach. True once it is time to give it up.
    bool has_run_out_of_time(const PeerRecord& peer, Time now);
    bool has_answered(const PeerRecord& peer) const { return all_.of(peer).round.answers != 0; }
    // `is_echo`: it was our call to ourselves, or to a neighbour.
    void on_answer(const PeerRecord& peer, bool is_echo);
    void on_pong(const PeerRecord& from, bool is_closing);
    // For each look at a peer with a working link. Its adapter answers for a stopped process, so it
    // is waited for anyway, and this only says so.
    void note_unacknowledged_wait(const PeerRecord& peer, bool moved);
    void rest(const PeerRecord& peer) { all_.erase(peer); }

private:
    struct Round {
        Time next{};
        uint8_t calls = 0;
        uint8_t answers = 0;
        uint8_t echoes = 0;
        bool awaits_answer = false;
        bool awaits_echo = false;
    };

    struct Wait {
        Round round;
        Duration unacknowledged_for{};
        bool was_told = false;
    };

    bool may_wait_for(const PeerRecord& peer) const;
    void call_on_the_fabric(const PeerRecord& peer, Time now);
    void tell_of_wait(const PeerRecord& peer, Duration silence, const char* cause);

    PeerTable& peers_;
    const Process& process_;
    const Routes& routes_;
    const Reporter& reporter_;
    Trouble& trouble_;
    Cards& cards_;
    Connector& connector_;
    PerPeer<Wait> all_;
};

}  // namespace openib
