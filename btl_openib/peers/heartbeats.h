// Notices the death of a process of another job, which no launcher reports to us.
//
// A heartbeat is a handshake message, so it takes no link. It goes by datagram, and through the
// name service where there is none or it stays unanswered. A peer that remains silent gets a
// link too, and is given up unless its adapter answers. One that has answered a heartbeat says
// goodbye before it finalizes; see farewells.h.
//
//     unanswered ---> alive --- 4 silent rounds ---> suspected --- 14, and no link ---> lost
//                       ^---------- any sign of life ----------'
#pragma once

#include <map>
#include <set>

#include "btl_openib/peers/attempts.h"
#include "btl_openib/peers/cards.h"

namespace openib {

class Heartbeats {
public:
    // What Engine::depend_on keeps for each other job.
    struct Job {
        unsigned dependents = 0;
        bool outlives_ranks = false;  // its launcher does not end it when one of them dies
        std::set<uint32_t> ranks_tried;
    };

    Heartbeats(PeerTable& peers, const Routes& routes, Trouble& trouble, Cards& cards,
               Connector& connector, const Attempts& attempts)
        : peers_(peers),
          routes_(routes),
          trouble_(trouble),
          cards_(cards),
          connector_(connector),
          attempts_(attempts) {}

    Job& job(uint32_t number) { return jobs_[number]; }
    // The caller keeps the peer until stop() gives it back.
    void start(PeerRecord& peer, Time now);
    std::vector<PeerRecord*> stop(uint32_t job, Time now);
    bool awaits_first_answers(uint32_t job, Time now) const;
    bool watches(const PeerRecord& peer) const { return watches_.contains(peer.name().key()); }

    void on_answer(const Handshake& answer, Time now);
    // Gives the time for the next call.
    Time serve(Time now);

private:
    struct Watch {
        PeerRecord* peer;
        Time first_answer_due;
        Time next{};
        uint64_t answered_by = 0;  // the secret of the engine that owes us a goodbye
        unsigned unanswered = 0;   // heartbeats in a row
        unsigned silent_rounds = 0;
        uint32_t stream_position = 0;
        uint64_t probed_link = 0;
        uint32_t probe = 0;  // a request on that link
    };

    Duration interval() const;
    void run_round(Watch& watch, Time now);
    static bool has_shown_life(Watch& watch);
    void mind_silence(Watch& watch, Time now);
    bool send(const Watch& watch, Handshake::Step step, Time now);
    void end(Watch& watch, Time now);

    PeerTable& peers_;
    const Routes& routes_;
    Trouble& trouble_;
    Cards& cards_;
    Connector& connector_;
    const Attempts& attempts_;
    std::map<uint32_t, Job> jobs_;
    std::map<uint64_t, Watch> watches_;  // by the process's key
    Time next_ = kNever;
};

}  // namespace openib
