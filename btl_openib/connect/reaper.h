#pragma once

#include <deque>
#include <future>
#include <mutex>

#include "btl_openib/verbs/handles.h"

namespace openib {

// Destroys queue pairs on a thread of its own. A driver can take seconds over one whose packets
// wait for a dead wire, and neither the recovery nor the other peers should wait for that.
class Reaper {
public:
    void take(QpHandle queue_pair);

private:
    void run();

    std::mutex mutex_;
    std::deque<QpHandle> waiting_;
    bool running_ = false;
    std::future<void> worker_;  // last, as its destructor waits for the thread
};

}  // namespace openib
