// What has gone wrong with a peer, for how long, and its loss.
//
//     sound --- it is needed, and out of reach ---> in trouble --- for too long ---> lost
//       ^------------------ work moves ------------------'
#pragma once

#include "btl_openib/peers/peer_table.h"
#include "btl_openib/peers/reporter.h"

namespace openib {

struct Fault {
    Path path;
    Failure failure;
    bool ended_a_link = false;
};

class Trouble {
public:
    Trouble(PeerTable& peers, const Reporter& reporter) : peers_(peers), reporter_(reporter) {}

    // Keeps the first. A link's cause is known later than that of the attempt that follows it, and
    // a limit explains more than anything else.
    void note_fault(const PeerRecord& peer, const Fault& fault);
    const std::optional<Fault>& first_fault(const PeerRecord& peer) const {
        return all_.of(peer).first_fault;
    }
    bool is_at_a_limit(const PeerRecord& peer) const {
        return first_fault(peer) && first_fault(peer)->failure.is_limit();
    }
    // An attempt has got its queue pair, so this host's limit was a passing one.
    void forget_own_limit(const PeerRecord& peer);
    // Work moves again.
    void clear(const PeerRecord& peer);

    // For how long it has been wanted and out of reach.
    Duration time_in(const PeerRecord& peer) const { return all_.of(peer).time_in; }
    void add_time(const PeerRecord& peer, Duration more) { all_[peer].time_in += more; }
    void restart_time(const PeerRecord& peer);

    // It answers no heartbeats, so a link must show that it lives.
    bool is_suspected(const PeerRecord& peer) const { return all_.of(peer).suspected; }
    void suspect(const PeerRecord& peer, bool suspected);

    // It has work that datagrams cannot carry or a failed link to settle, or it may be dead.
    bool needs_link(const PeerRecord& peer) const;
    // Gives the peer up for good. `reason` goes to the user, after the names of both ends and the
    // fault, which is the first unless one is given.
    void lose(PeerRecord& peer, std::string_view reason, std::optional<Fault> fault = {});
    void rest(const PeerRecord& peer) { all_.erase(peer); }

private:
    struct Account {
        std::optional<Fault> first_fault;
        Duration time_in{};
        bool suspected = false;
    };

    PeerTable& peers_;
    const Reporter& reporter_;
    PerPeer<Account> all_;
};

}  // namespace openib
