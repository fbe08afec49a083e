// The open sessions of this process, and the thread that plays their adapters.
#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include "contrib/softhca/connectx/session.h"

namespace softhca::connectx {

// Null unless it is one of this process's device files. Takes no lock.
Session* session_of(int descriptor);

class Adapter {
public:
    // A forked child gets one of its own.
    static Adapter& get();

    // Gives the device file.
    int open(const Device& device);
    void close(int descriptor);
    // Does the adapters' work once, under `mutex`, and says whether there was any.
    bool work();
    // Waits for the thread to do that.
    void settle();

    // Taken before any context's mutex, and never with the process's.
    std::mutex mutex;

private:
    void run();

    std::vector<Session*> sessions_;
    bool has_thread_ = false;
    uint64_t rounds_ = 0;
    std::condition_variable wake_;
    std::condition_variable round_done_;
};

}  // namespace softhca::connectx
