// The thread that keeps a worker and its peers going while the application is outside MPI: it
// acknowledges, retransmits, recovers and evicts. It sleeps until an event or a deadline, and never
// walks all peers. run() shows all that happens.
#pragma once

#include "btl_openib/api/background_thread.h"
#include "btl_openib/peers/peer_manager.h"

namespace openib {

class ProgressThread {
public:
    ProgressThread(Worker& worker, PeerManager& manager);
    ProgressThread(const ProgressThread&) = delete;
    ProgressThread& operator=(const ProgressThread&) = delete;
    // Says goodbye to every peer, within Config::close_timeout.
    ~ProgressThread();

private:
    void run();
    void arm(Time now);
    void watch_new_adapters();
    void count_round(Time now);
    void serve_peers(Time now);
    bool has_closed(Time now);

    Worker& worker_;
    PeerManager& manager_;
    const Process& process_;
    WorkList& work_;
    BackgroundThread background_;
    Poller poller_;
    std::vector<Adapter*> adapters_;
    bool disarmed_ = false;      // a completion event has come
    bool was_attended_ = false;  // the application polled between the last two rounds
    Time armed_at_{};
    const Duration longest_tick_;
    Duration tick_{};
    unsigned quiet_rounds_ = 0;
    unsigned busy_rounds_ = 0;  // in close succession
    Time busy_at_{};
    Time close_by_ = kNever;
    std::thread thread_;
};

}  // namespace openib
