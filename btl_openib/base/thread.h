// The engine's threads, and how they sleep.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/descriptor.h"
#include "btl_openib/base/host.h"

namespace openib {

// The thread takes only the signals that it raises itself. An exception that leaves `body`
// may have left a message half taken, so it is reported and ends the process.
std::thread start_thread(const char* name, Log& log, std::function<void()> body);

// Calls a handler for each descriptor that has become readable.
class Poller {
public:
    Poller();

    // Any thread may add a descriptor, one at a time.
    void watch(int fd, std::function<void()> on_readable);
    // Returns after the first events, or at the deadline.
    void wait_until(Time deadline);

private:
    Descriptor epoll_;
    std::deque<std::function<void()>> handlers_;
    std::atomic<size_t> published_{0};  // orders a handler's making before its first call
};

}  // namespace openib
