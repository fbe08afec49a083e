// The thread that keeps the data plane going while the application is outside MPI: it acknowledges,
// retransmits, recovers and parks. It sleeps until an event or a deadline, and never walks all
// peers.
#pragma once

#include <thread>

#include "btl_openib/base/thread.h"
#include "btl_openib/engine/worker.h"

namespace openib {

class Service {
public:
    explicit Service(Worker& worker);
    Service(const Service&) = delete;
    Service& operator=(const Service&) = delete;
    // Says goodbye to every peer, within Config::close_timeout.
    ~Service();

private:
    void run();
    void arm(Time now);
    void watch_new_adapters();
    void count_round(Time now);
    void serve_peers(Time now);
    bool share_out_links(Time now);
    void recall_credits(Time now);
    bool has_closed(Time now);

    Worker& worker_;
    Poller poller_;
    std::vector<Adapter*> adapters_;
    bool disarmed_ = false;  // a completion event has come
    bool was_attended_ = false;
    Time armed_at_{};
    Time recalled_at_{};
    const Duration longest_tick_;
    Duration tick_{};
    unsigned quiet_rounds_ = 0;
    unsigned busy_rounds_ = 0;  // in close succession
    Time busy_at_{};
    Time close_by_ = kNever;
    std::thread thread_;
};

}  // namespace openib
