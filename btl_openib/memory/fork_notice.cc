#include "btl_openib/memory/fork_notice.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>

namespace openib {
namespace {

struct ForkListeners {
    const pid_t process = getpid();
    std::mutex mutex;
    std::list<std::function<void()>> functions;
};

// A handler cannot be removed, so they are never destroyed.
ForkListeners* fork_listeners = nullptr;

void announce_fork() {
    if (fork_listeners->process != getpid()) return;
    const std::lock_guard hold(fork_listeners->mutex);
    for (const auto& function : fork_listeners->functions) function();
}

}  // namespace

ForkNotice::ForkNotice(std::function<void()> on_fork) {
    static std::once_flag once;
    std::call_once(once, [] {
        fork_listeners = new ForkListeners;
        pthread_atfork(announce_fork, announce_fork, nullptr);
    });
    const std::lock_guard hold(fork_listeners->mutex);
    place_ = fork_listeners->functions.insert(fork_listeners->functions.end(), std::move(on_fork));
}

ForkNotice::~ForkNotice() {
    const std::lock_guard hold(fork_listeners->mutex);
    fork_listeners->functions.erase(place_);
}

}  // namespace openib
