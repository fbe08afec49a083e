// The peers by name: their states, who uses them, and when the progress thread looks at each.
#pragma once

#include <deque>
#include <set>

#include "btl_openib/peers/peer_record.h"

namespace openib {

class PeerTable {
public:
    explicit PeerTable(WorkerControl& worker)
        : worker(worker), process(worker.domain().process), work_(worker.domain().work) {}
    PeerTable(const PeerTable&) = delete;
    PeerTable& operator=(const PeerTable&) = delete;

    // Makes one if there is none.
    PeerRecord& named(ProcessName name);
    PeerRecord* find(ProcessName name);
    // Those that have a link, in any state.
    const std::vector<PeerRecord*>& linked() const { return linked_; }
    void on_first_link(PeerRecord& peer);
    void on_last_link_gone(PeerRecord& peer);

    // Also sets the channel's gate. Only a peer that has gone can become open again.
    void enter(PeerRecord& peer, PeerRecord::State state);
    // Our own engine is closing.
    bool closing() const { return closing_; }
    void start_closing() { closing_ = true; }
    bool all_have_ended() const { return present_ == 0; }
    // Under mpirun, every rank of a job has had what it needs before any starts to close. Under
    // srun, MPI_Finalize may wait only for the ranks of one host.
    bool shares_a_fence(const PeerRecord& peer) const {
        return is_of_our_job(peer) && process.config.carriers.has_name_service;
    }
    // Something that the peer may be waiting for has not been acknowledged. Windows are freed
    // collectively, so nobody waits for a background message.
    bool lacks_last_messages(const PeerRecord& peer) const {
        return !shares_a_fence(peer) && peer.channel.has_foreground_messages();
    }
    bool some_open_peer_lacks_last_messages() const;
    bool is_of_our_job(const PeerRecord& peer) const { return peer.name().job == process.name.job; }

    static void retain(PeerRecord& peer) { ++peer.users_; }
    void release(PeerRecord& peer, Time now);
    // While a layer keeps data under its handle, a peer is not forgotten.
    void pin(PeerRecord& peer, bool pinned);
    // For a peer at rest. Forgets it if it is of a job that has left, or says when to try again.
    void forget_or_keep(PeerRecord& peer, Time now);

    void look_soon(const PeerRecord& peer) { work_.add(peer.channel.work_item()); }
    void look_now(const PeerRecord& peer) { work_.add_urgent(peer.channel.work_item()); }
    void wake() { work_.wake(); }
    // Replaces the peer's deadline. kNever leaves it with none.
    void look_at(PeerRecord& peer, Time due);
    Time next_deadline() const { return deadlines_.empty() ? kNever : deadlines_.begin()->first; }
    // The listed peers and those that are due.
    std::vector<WorkItem*> take_due(Time now);

    WorkerControl& worker;
    Process& process;

private:
    struct Departure {
        Time released_at{};
        bool pinned = false;
    };

    WorkList& work_;
    bool closing_ = false;
    size_t present_ = 0;
    std::deque<std::optional<PeerRecord>> peers_;  // by their channels' indices
    std::vector<PeerRecord*> linked_;
    std::set<std::pair<Time, uint64_t>> deadlines_;  // with the peer's key
    PerPeer<Departure> departures_;                  // of other jobs' peers
};

}  // namespace openib
