// The engine's one thread. It sleeps in epoll, and answers for the process while the application
// is elsewhere. It runs only background deliveries and completions.
#pragma once

#include <thread>

#include "btl_openib/engine/supervisor.h"

namespace openib {

class Service {
public:
    Service(Core& core, Inbound& inbound);
    Service(const Service&) = delete;
    Service& operator=(const Service&) = delete;
    // Drains and says goodbye, for Config::close_timeout at most.
    ~Service();

private:
    void listen(int fd, std::function<void()> on_readable);
    void run();
    // Under the lock. Gives the time of the next round, or nothing once the engine has closed.
    std::optional<Time> run_round(Time now);
    void on_completion_event(DeviceQueues& queues);
    void rearm();
    void serve_agenda(Time now);
    bool has_closed(Time now);
    void fetch_cards(const std::vector<Peer*>& peers);

    Core& core_;
    Inbound& inbound_;
    Supervisor supervisor_;
    Descriptor epoll_;
    std::deque<std::function<void()>> handlers_;
    const Duration watch_interval_;
    const Time started_ = Clock::now();
    Time watched_at_ = started_;
    Duration tick_{};
    unsigned quiet_rounds_ = 0;
    std::optional<Time> rearm_at_;
    std::optional<Time> close_by_;
    std::thread thread_;
};

}  // namespace openib
