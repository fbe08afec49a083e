#include "btl_openib/base/control_plane.h"
#include <utility>

namespace openib {
namespace {

constexpr auto kHelperLingers = std::chrono::milliseconds(500);

// Look-ups wait for other hosts, so several can overlap. An adapter takes commands in turn anyway.
unsigned most_threads(CallQueue::Kind kind) {
    return kind == CallQueue::Kind::kAddresses || kind == CallQueue::Kind::kCards ? 4 : 1;
}

}  // namespace

ControlPlane::ControlPlane(Log& log) : log_(log) {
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
    if (calls.idle != 0) calls.arrival.notify_one();
    if (calls.waiting.size() > calls.idle && calls.threads < most_threads(queue.kind)) bell_.ring();
}

void ControlPlane::start() {
    thread_is_running_ = true;
    thread_ = start_thread("openib-control", log_, [this] {
        for (Time next = run_round(); !has_stopped(); next = run_round()) poller_.wait_until(next);
    });
}

void ControlPlane::stop() {
    {
        const std::lock_guard hold(mutex_);
        stopping_ = true;
        for (auto& [queue, calls] : calls_) calls.arrival.notify_all();
    }
    bell_.ring();
    if (thread_.joinable()) thread_.join();
    thread_is_running_ = false;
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
    for (auto& [queue, calls] : calls_) {
        while (calls.waiting.size() > calls.idle && calls.threads < most_threads(queue.kind)) {
            ++calls.threads;
            ++calls.idle;
            const auto helper = helpers_.emplace(helpers_.end());
            hold.unlock();  // the data plane takes this lock, and making a thread can block
            *helper = start_thread("openib-calls", log_,
                                   [this, &queued = calls, helper] { help(queued, helper); });
            hold.lock();
        }
    }
    return next;
}

void ControlPlane::help(Calls& calls, std::list<std::thread>::iterator self) {
    std::unique_lock hold(mutex_);
    const auto has_news = [&] { return stopping_ || !calls.waiting.empty(); };
    while (calls.arrival.wait_for(hold, kHelperLingers, has_news) && !calls.waiting.empty()) {
        Task task = std::exchange(calls.waiting.front(), {});
        calls.waiting.pop_front();
        --calls.idle;
        hold.unlock();
        std::exchange(task, {})();
        hold.lock();
        ++calls.idle;
    }
    --calls.idle;
    --calls.threads;
    finished_.splice(finished_.end(), helpers_, self);
    bell_.ring();
}

bool ControlPlane::has_stopped() {
    const std::lock_guard hold(mutex_);
    return stopping_ && posted_.empty() && helpers_.empty() && finished_.empty() &&
           std::ranges::all_of(calls_,
                               [](const auto& each) { return each.second.waiting.empty(); });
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
