// Closes links by agreement, to make room or because they are idle. Each end stops adding to the
// link, waits until all that it has sent has arrived, and says kEvict. So nothing needs a replay.
// Used under the data lock.
#pragma once

#include <deque>

#include "btl_openib/engine/peer.h"

namespace openib {

struct Worker;

class Parking {
public:
    explicit Parking(Worker& worker) : worker_(worker) {}

    // Takes the peer's parking links a step on, and parks those that it no longer needs. Gives the
    // time for the next call.
    Time serve(Peer& peer, Time now);
    void on_request(Link& link, bool urgent);
    void on_refusal(Link& link);

    // The peer needs a link and there is no slot.
    void note_demand(Peer& peer, Time now);
    // Parks as many links as those who wait need. False if some must wait for a link to qualify.
    bool make_room(Time now);
    // For a link that would only be faster. If there is no room, a quiet link may go to make some.
    bool has_spare_room(Peer& peer, Time now);
    // Keeps a slot for a moment for the request that an invitation will bring.
    void note_invitation(Time now) { invitations_.push_back(now); }

private:
    static Time last_use(Peer& peer, Time now);
    Link* quiet_link(Time unused_since, Time now);
    Link* dispensable_link(Time now);
    void park_spare_link(Peer& peer, Time now);
    Time advance(Link& link, Time now);

    Worker& worker_;
    Time unused_since_{};  // links unused since then have served less than a peer that waits
    std::deque<Time> invitations_;
};

}  // namespace openib
