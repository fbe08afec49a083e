// MLX5_SINGLE_THREADED=1 takes the locks out of libmlx5's queues, and it then aborts when two
// threads meet in one. Ours do: a helper destroys a queue pair while another thread polls.
#pragma once

#include <infiniband/verbs.h>

#include <mutex>

namespace openib {

// What is opened or created while one exists has its locks. The variable is hidden for that time
// only, so other libraries still see it.
class ProviderLocks {
public:
    // For opening a device.
    ProviderLocks();
    // For creating a queue on a device that is open.
    explicit ProviderLocks(const ibv_context& context);
    ProviderLocks(const ProviderLocks&) = delete;
    ProviderLocks& operator=(const ProviderLocks&) = delete;
    // Keeps errno.
    ~ProviderLocks();

private:
    std::unique_lock<std::mutex> hiding_;  // held only if the variable was set
};

}  // namespace openib
