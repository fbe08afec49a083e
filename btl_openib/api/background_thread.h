// The thread on which the layers work while the application is outside MPI: they match, apply
// accumulates, register memory and copy from GPUs. Any of that can block, so it is kept from the
// progress thread. It exists only once there has been such work.
#pragma once

#include <condition_variable>
#include <mutex>

#include "btl_openib/base/thread.h"
#include "btl_openib/path/worker.h"

namespace openib {

class BackgroundThread {
public:
    explicit BackgroundThread(Worker& worker) : worker_(worker) {}
    BackgroundThread(const BackgroundThread&) = delete;
    BackgroundThread& operator=(const BackgroundThread&) = delete;
    // Does the work that is left.
    ~BackgroundThread();

    // For the progress thread, under the data lock. Where no thread can be made, it does the work
    // itself, and gives true if that should be repeated soon.
    bool hand_over_work();

private:
    void start();
    void run();

    Worker& worker_;
    std::mutex mutex_;  // never held with the data lock, except to signal
    std::condition_variable signal_;
    bool has_work_ = false;
    bool stopping_ = false;
    std::thread thread_;
};

}  // namespace openib
