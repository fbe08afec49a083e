// Keeps MPI_Win_lock_all and exclusive locks apart. The first locks each rank at its first use, in
// any order, and so would deadlock with a rank that holds one exclusive lock and wants another.
// Each needs a pass from rank 0, which has out only one kind at a time. An exclusive lock that is
// taken and left by one message is never held while its origin waits, and needs none.
#pragma once

#include <deque>
#include <unordered_map>

#include "btl_openib/window/messages.h"
#include "btl_openib/window/pass_keeper.h"
#include "btl_openib/window/targets.h"

namespace openib::window {

// Every function is called with the targets' lock, and none waits for another rank. A window whose
// parts are all mapped here uses DirectLocks instead.
class Passes {
public:
    // All three outlive it.
    Passes(const Setup& setup, const Messenger& messenger, Targets& targets);
    Passes(const Passes&) = delete;
    Passes& operator=(const Passes&) = delete;
    ~Passes();

    // Call it before use(). It may drop the lock for a while.
    void reach_keeper();

    // The target's lock uses the pass until end_use(). If the result is false it must wait for the
    // pass first; a remote lock's request does so at its target, with kParked.
    bool use(Target& target, Pass kind);
    void end_use(Target& target);
    // For a lock that has left its target's queue: lets others have their turn before it.
    void step_aside(Target& target);

    // For a rank that is waiting.
    void check_overdue(Time now);

    // False if the notice is malformed.
    bool on_notice(Peer& peer, uint32_t rank, Notice notice, uint64_t value);

private:
    struct Note {
        uint32_t rank;  // the sender's
        Notice notice;
        uint64_t value;
    };

    bool may_prolong_turn() const;
    void admit_waiting();
    void ask(Pass kind);
    void give_back_if_due();
    bool handle(const Note& note);
    bool on_grant(Pass kind);
    void ask_locks_to_step_aside(uint64_t periods);
    void resume(const Target& target);
    bool send(Peer* peer, Notice notice, uint64_t value = 0) const;
    void tell_keeper(Notice notice, Pass kind);
    void tell_member(uint32_t rank, Notice notice, uint64_t value);
    void handle_own_notes();

    const Setup& setup_;
    const Messenger& messenger_;
    Targets& targets_;
    Target* keeper_rank_ = nullptr;

    Pass held_ = Pass::kNone;
    Pass asked_ = Pass::kNone;
    Pass wanted_ = Pass::kNone;  // by `waiting_`
    bool recalled_ = false;
    size_t users_ = 0;
    size_t overstaying_ = 0;
    unsigned extensions_ = 0;  // how often threads have joined since the pass was recalled
    std::vector<Target*> waiting_;
    Time remind_at_;
    std::deque<Note> own_notes_;  // what this rank has told itself

    // On rank 0.
    PassKeeper keeper_;
    std::unordered_map<uint32_t, Peer*> members_;  // retained
};

}  // namespace openib::window
