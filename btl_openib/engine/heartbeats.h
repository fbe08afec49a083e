// Notices the death of a process of another job, which no launcher reports to us.
//
// A heartbeat is a handshake message, so it takes no link. It goes by datagram, and through the
// name service where there is none or it stays unanswered. A peer that remains silent is dialled
// too, and is given up unless its adapter answers. One that has answered a heartbeat says goodbye
// before it finalizes; see farewells.h. Used under the data lock.
#pragma once

#include <map>
#include <set>

#include "btl_openib/connect/handshake.h"
#include "btl_openib/engine/peer.h"

namespace openib {

struct Worker;

class Heartbeats {
public:
    // What Engine::depend_on keeps for each other job.
    struct Job {
        unsigned dependents = 0;
        bool outlives_ranks = false;  // its launcher does not end it when one of them dies
        std::set<uint32_t> ranks_tried;
    };

    explicit Heartbeats(Worker& worker) : worker_(worker) {}

    Job& job(uint32_t number) { return jobs_[number]; }
    // The caller keeps the peer until stop() gives it back.
    void start(Peer& peer);
    std::vector<Peer*> stop(uint32_t job);
    bool awaits_first_answers(uint32_t job, Time now) const;
    bool watches(const Peer& peer) const { return watches_.contains(peer.name.key()); }

    void on_answer(const Handshake& answer);
    // Gives the time for the next call.
    Time serve(Time now);

private:
    struct Watch {
        Peer* peer;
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
    bool send(const Watch& watch, Handshake::Step step);
    void end(Watch& watch);

    Worker& worker_;
    std::map<uint32_t, Job> jobs_;
    std::map<uint64_t, Watch> watches_;  // by the process's key
    Time next_ = kNever;
};

}  // namespace openib
