#include "btl_openib/api/background_thread.h"

namespace openib {

BackgroundThread::~BackgroundThread() {
    if (thread_.joinable()) {
        std::unique_lock hold(mutex_);
        stopping_ = true;
        hold.unlock();
        signal_.notify_one();
        thread_.join();
    }
    const std::lock_guard hold(worker_.lock());
    worker_.run_background_work();
}

bool BackgroundThread::hand_over_work() {
    if (!worker_.has_background_work()) return false;
    if (!thread_.joinable()) worker_.lock().without([this] { start(); });
    if (!thread_.joinable()) return worker_.run_background_work();
    std::unique_lock hold(mutex_);
    has_work_ = true;
    hold.unlock();
    signal_.notify_one();
    return false;
}

// Tracers such as EZTrace crash on a thread that starts during MPI_Finalize.
void BackgroundThread::start() {
    const Host& host = worker_.domain().process.host;
    if (host.is_finalizing && host.is_finalizing()) return;
    try {
        thread_ = start_thread("openib-layers", host.log, [this] { run(); });
    } catch (const std::system_error& error) {  // as under a limit on pids
        host.log.trace(error.what());
    }
}

void BackgroundThread::run() {
    const auto is_called = [this] { return has_work_ || stopping_; };
    for (bool again = false;;) {
        std::unique_lock signal_hold(mutex_);
        again ? void(signal_.wait_for(signal_hold, std::chrono::milliseconds(1), is_called))
              : signal_.wait(signal_hold, is_called);
        if (stopping_) return;
        has_work_ = false;
        signal_hold.unlock();

        const std::lock_guard hold(worker_.lock());
        WorkList& work = worker_.domain().work;
        again = worker_.run_background_work();
        // The layers may have started transfers, whose completions only the progress thread polls.
        if (!work.empty()) work.wake();
    }
}

}  // namespace openib
