// Owns the peers' state machines, and gives each the events and the turns that concern it. Used
// under the data lock, except where noted.
#pragma once

#include "btl_openib/peers/admission.h"
#include "btl_openib/peers/connecting.h"
#include "btl_openib/peers/port_monitor.h"
#include "btl_openib/peers/ring_turnover.h"

namespace openib {

class PeerManager {
public:
    // Without the lock. Opens the worker's ports and their carriers, and completes the process's
    // card.
    explicit PeerManager(WorkerControl& worker);
    PeerManager(const PeerManager&) = delete;
    PeerManager& operator=(const PeerManager&) = delete;

    // Until the worker has none left.
    void handle_events(Time now);

    // The progress thread's round: take_due(), then serve() for each of those, then serve_all().
    std::vector<WorkItem*> take_due(Time now) { return peers_.take_due(now); }
    // Sets the peer's next deadline, and may forget it. `soon` is for work that only waits for the
    // adapter. True if some of the peer's work has ended since the last call.
    bool serve(WorkItem& item, Time now, Time soon);
    struct Outlook {
        Time due;
        bool wants_room;  // some peer waits for a link to become evictable
    };
    Outlook serve_all(Time now);

    void start_closing() { peers_.start_closing(); }
    bool has_closed() const { return peers_.all_have_ended() && farewells_.empty(); }
    // On the control thread, without the lock.
    void stop_connecting() { connector_.close(); }

    // For the layers' calls.
    PeerTable& peers() { return peers_; }
    Heartbeats& heartbeats() { return heartbeats_; }
    const Routes& routes() const { return routes_; }
    void learn_card(PeerRecord& peer, Card card) { cards_.learn(peer, std::move(card), false); }
    // Throws Error, with the reason and the remedy, if no path can exist.
    void check_reachable(const PeerRecord& peer) const;

private:
    void handle(const Event& event, Time now);
    Time serve_open(PeerRecord& peer, Time now, bool moved);
    // True if the peer has no link, and no machine has anything to do for it.
    bool come_to_rest(PeerRecord& peer);
    void rest(const PeerRecord& peer);
    void recall_credits(Time now);

    WorkerControl& worker_;
    Process& process_;
    PeerTable peers_{worker_};
    Reporter reporter_{process_};
    Routes routes_{process_};
    Trouble trouble_{peers_, reporter_};
    Cards cards_{peers_, trouble_,
                 [this](PeerRecord& peer, uint64_t secret) { closer_.on_restart(peer, secret); }};
    LinkSlots slots_{worker_.domain()};
    RailWatch rail_watch_{peers_, routes_, reporter_};
    RingTurnover ring_turnover_{peers_};
    Eviction eviction_{peers_, slots_, connector_};
    Attempts attempts_{peers_, slots_, connector_, eviction_, trouble_, rail_watch_};
    ExtraRails extra_rails_{peers_, routes_, reporter_, cards_, attempts_, rail_watch_};
    Connecting connecting_{peers_, routes_,   trouble_,  cards_,
                           slots_, eviction_, attempts_, extra_rails_};
    Farewells farewells_{peers_, connector_};
    Recovery recovery_{peers_,     reporter_, trouble_,  cards_,    slots_,
                       connector_, eviction_, attempts_, farewells_};
    Closer closer_{peers_,     routes_,   reporter_,
                   trouble_,   cards_,    attempts_,
                   farewells_, recovery_, [this](const PeerRecord& peer) { rest(peer); }};
    RollCall roll_call_{peers_, routes_, reporter_, trouble_, cards_, connector_};
    Liveness liveness_{peers_,     trouble_,  cards_,     slots_,
                       connector_, attempts_, roll_call_, rail_watch_};
    Heartbeats heartbeats_{peers_, routes_, trouble_, cards_, connector_, attempts_};
    Admission admission_;
    Connector connector_;
    std::optional<PortMonitor> port_monitor_;
    Time credits_recalled_at_{};
};

}  // namespace openib
