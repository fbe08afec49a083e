// The threads that may block. The control thread runs handshakes and follows the ports. It leaves
// each slow call to a helper thread. One helper stays, and more come while calls can overlap.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "btl_openib/base/thread.h"

namespace openib {

// Calls of one kind wait only for each other, so that a dead port delays no other port's work.
struct CallQueue {
    enum class Kind : uint8_t { kCommands, kAddresses, kFlush, kDestroy, kCards, kMemory };

    Kind kind;
    uint8_t index = 0;  // of the port

    auto operator<=>(const CallQueue&) const = default;
};

class ControlPlane {
public:
    using Task = std::function<void()>;

    // `is_finalizing` may be empty, and runs on the control thread.
    ControlPlane(Log& log, std::function<bool()> is_finalizing);
    ~ControlPlane() { stop(); }

    // Any thread may call these, with or without the data lock. A task is also destroyed on the
    // thread that ran it, so it can be handed things whose release blocks.
    void post(Task task);
    void offload(CallQueue queue, Task task);
    void wake() const { bell_.ring(); }

    // For the control thread, or before it starts. `tick` follows each wake-up, and gives the
    // time by which it must run again.
    void watch(int fd, Task on_readable) { poller_.watch(fd, std::move(on_readable)); }
    void on_each_round(std::function<Time(Time)> tick) { ticks_.push_back(std::move(tick)); }

    // Throws std::system_error if the control thread or the helper that stays cannot be made.
    void start();
    // Runs the tasks that are left, and those that they add.
    void stop();
    // Does the work of all the threads once, for a caller that has not started them.
    void run_pending();

private:
    struct Calls {
        std::deque<Task> waiting;
        unsigned running = 0;
    };

    Time run_round();
    bool has_drained();
    // These need the mutex.
    size_t startable_calls() const;
    Time add_helpers(std::unique_lock<std::mutex>& hold);
    void add_helper(std::unique_lock<std::mutex>& hold);
    void help(std::unique_lock<std::mutex>& hold, bool stays);

    Log& log_;
    const std::function<bool()> is_finalizing_;
    Poller poller_;
    Bell bell_;
    std::vector<std::function<Time(Time)>> ticks_;

    std::mutex mutex_;  // never held across a task
    std::vector<Task> posted_;
    std::map<CallQueue, Calls> calls_;
    std::condition_variable arrival_;
    Time call_started_at_{};  // the latest
    Time add_helper_at_{};    // after one could not be made
    unsigned idle_helpers_ = 0;
    std::list<std::thread> helpers_;
    std::list<std::thread> finished_;
    bool thread_is_running_ = false;
    bool stopping_ = false;
    bool dismissed_ = false;  // stop() has taken the helpers, to join them
    std::thread thread_;
};

}  // namespace openib
