#include "btl_openib/base/control_plane.h"

#include <algorithm>
#include <system_error>
#include <utility>

namespace openib {
namespace {

constexpr auto kHelperLingers = std::chrono::milliseconds(500);
constexpr auto kStuckAfter = std::chrono::milliseconds(250);
constexpr auto kPauseAfterRefusal = std::chrono::milliseconds(250);

// Look-ups wait for other hosts, so several can overlap. An adapter takes commands in turn anyway.
unsigned most_threads(CallQueue::Kind kind) {
    return kind == CallQueue::Kind::kAddresses || kind == CallQueue::Kind::kCards ? 4 : 1;
}

}  // namespace

ControlPlane::ControlPlane(Log& log, std::function<bool()> is_finalizing)
    : log_(log), is_finalizing_(std::move(is_finalizing)) {
    poller_.watch(bell_.fd(), [this] { bell_.silence(); });
}

void ControlPlane::post(Task task) {
    const std::lock_guard hold(mutex_);
    posted_.push_back(std::move(task));
    if (posted_.size() == 1) bell_.ring();
}

void ControlPlane::offload(CallQueue queue, Task task) {
    const std::lock_guard hold(mutex_);
    Calls& calls = calls_[queue];
    calls.waiting.push_back(std::move(task));
    if (calls.running + calls.waiting.size() > most_threads(queue.kind)) return;
    arrival_.notify_one();
    if (startable_calls() > idle_helpers_) bell_.ring();
}

void ControlPlane::start() {
    {
        std::unique_lock hold(mutex_);
        add_helper(hold);
    }
    thread_is_running_ = true;
    thread_ = start_thread("openib-control", log_, [this] {
        for (Time next = run_round(); !has_drained(); next = run_round()) poller_.wait_until(next);
    });
}

void ControlPlane::stop() {
    std::unique_lock hold(mutex_);
    stopping_ = true;
    hold.unlock();
    bell_.ring();
    if (thread_.joinable()) thread_.join();
    thread_is_running_ = false;

    hold.lock();
    dismissed_ = true;
    std::list<std::thread> helpers = std::exchange(helpers_, {});
    helpers.splice(helpers.end(), finished_);
    hold.unlock();
    arrival_.notify_all();
    for (std::thread& helper : helpers) helper.join();
}

Time ControlPlane::run_round() {
    std::unique_lock hold(mutex_);
    std::vector<Task> tasks = std::exchange(posted_, {});
    std::list<std::thread> finished = std::exchange(finished_, {});
    hold.unlock();
    for (std::thread& helper : finished) helper.join();
    for (Task& task : tasks) std::exchange(task, {})();
    Time next = kNever;
    for (const auto& tick : ticks_) next = std::min(next, tick(Clock::now()));
    if (!thread_is_running_) return next;
    hold.lock();
    return std::min(next, add_helpers(hold));
}

size_t ControlPlane::startable_calls() const {
    size_t count = 0;
    for (const auto& [queue, calls] : calls_)
        count += std::min<size_t>(calls.waiting.size(), most_threads(queue.kind) - calls.running);
    return count;
}

// A tracer may have closed its files before it calls PMPI_Finalize, and EZTrace then crashes on a
// new thread. So from then on, only a call that is stuck is a reason for one.
Time ControlPlane::add_helpers(std::unique_lock<std::mutex>& hold) {
    while (startable_calls() > idle_helpers_) {
        const Time now = Clock::now();
        if (now < add_helper_at_) return add_helper_at_;
        if (is_finalizing_ && is_finalizing_()) {
            const Time stuck_at = (idle_helpers_ != 0 ? now : call_started_at_) + kStuckAfter;
            if (now < stuck_at) return stuck_at;
        }
        try {
            add_helper(hold);
        } catch (const std::system_error&) {  // as under a limit on pids; the calls take turns
            add_helper_at_ = now + kPauseAfterRefusal;
        }
    }
    return kNever;
}

void ControlPlane::add_helper(std::unique_lock<std::mutex>& hold) {
    const bool stays = helpers_.empty();
    ++idle_helpers_;
    const auto self = helpers_.emplace(helpers_.end());
    hold.unlock();  // the data plane takes this lock, and making a thread can block
    try {
        *self = start_thread("openib-calls", log_, [this, self, stays] {
            std::unique_lock own_hold(mutex_);
            help(own_hold, stays);
            if (dismissed_) return;
            --idle_helpers_;
            finished_.splice(finished_.end(), helpers_, self);
            bell_.ring();
        });
    } catch (const std::system_error&) {
        hold.lock();
        --idle_helpers_;
        helpers_.erase(self);
        throw;
    }
    hold.lock();
}

void ControlPlane::help(std::unique_lock<std::mutex>& hold, bool stays) {
    const auto can_start = [](const auto& entry) {
        return !entry.second.waiting.empty() &&
               entry.second.running < most_threads(entry.first.kind);
    };
    while (!dismissed_) {
        const auto found = std::ranges::find_if(calls_, can_start);
        if (found != calls_.end()) {
            Calls& calls = found->second;
            Task task = std::exchange(calls.waiting.front(), {});
            calls.waiting.pop_front();
            ++calls.running;
            --idle_helpers_;
            call_started_at_ = Clock::now();
            hold.unlock();
            std::exchange(task, {})();
            hold.lock();
            ++idle_helpers_;
            --calls.running;
            if (stopping_) bell_.ring();
        } else if (stays) {
            arrival_.wait(hold);
        } else if (arrival_.wait_for(hold, kHelperLingers) == std::cv_status::timeout &&
                   startable_calls() == 0) {
            return;
        }
    }
}

bool ControlPlane::has_drained() {
    const std::lock_guard hold(mutex_);
    return stopping_ && posted_.empty() && idle_helpers_ == helpers_.size() &&
           startable_calls() == 0;
}

void ControlPlane::run_pending() {
    for (bool again = true; again;) {
        poller_.wait_until(Clock::now());
        run_round();
        again = !posted_.empty();
        for (auto& [queue, calls] : calls_) {
            for (Task& task : std::exchange(calls.waiting, {})) {
                std::exchange(task, {})();
                again = true;
            }
        }
    }
}

}  // namespace openib
