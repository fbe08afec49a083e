// Follows the adapters' events and the ports' states, and brings into use a port that comes up
// after the start. It runs on the control thread, and takes the data lock for each change.
#pragma once

#include <bitset>

#include "btl_openib/connect/connector.h"
#include "btl_openib/peers/cards.h"

namespace openib {

class PortMonitor {
public:
    PortMonitor(PeerTable& peers, const Reporter& reporter, const Cards& cards,
                Connector& connector);
    PortMonitor(const PortMonitor&) = delete;
    PortMonitor& operator=(const PortMonitor&) = delete;

private:
    Time tick(Time now);
    void read_events(Device& device);
    void on_queue_pair_event(Adapter& adapter, uint32_t qpn, ibv_event_type type);
    void follow(Port& port);
    bool bring_into_use(Port& fresh);
    void apply(Port& port, Port fresh);
    void record_change(const Port& port, const Port& fresh);

    PeerTable& peers_;
    const Reporter& reporter_;
    const Cards& cards_;
    Connector& connector_;
    WorkerControl& worker_;
    DataLock& lock_;
    Process& process_;
    std::bitset<kMaxPorts> in_use_;
    std::bitset<kMaxPorts> given_up_;
    std::array<Time, kMaxPorts> down_since_{};
    std::array<uint32_t, kMaxPorts> best_megabits_{};
    Time poll_at_{};
    Time poll_unused_at_{};
};

}  // namespace openib
