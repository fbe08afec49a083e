#include "btl_openib/connect/reaper.h"

#include <system_error>
#include <utility>

namespace openib {

void Reaper::take(QpHandle queue_pair) {
    const std::lock_guard hold(mutex_);
    waiting_.push_back(std::move(queue_pair));
    if (running_) return;
    try {
        worker_ = std::async(std::launch::async, [this] { run(); });
        running_ = true;
    } catch (const std::system_error&) {
        waiting_.clear();
    }
}

void Reaper::run() {
    std::unique_lock hold(mutex_);
    while (!waiting_.empty()) {
        std::deque<QpHandle> batch = std::exchange(waiting_, {});
        hold.unlock();
        batch.clear();
        hold.lock();
    }
    running_ = false;
}

}  // namespace openib
