#include "btl_openib/base/thread.h"

#include <fmt/format.h>
#include <sys/epoll.h>

#include <array>
#include <climits>

#include "btl_openib/base/data_lock.h"
#include "btl_openib/base/signals.h"

namespace openib {

std::thread start_thread(const char* name, Log& log, std::function<void()> body) {
    DataLock::forbid("pthread_create");
    const MaskForNewThread mask;
    return std::thread([name, &log, body = std::move(body)] {
        pthread_setname_np(pthread_self(), name);
        try {
            body();
        } catch (const std::exception& error) {
            log.report("thread", fmt::format("the thread {} cannot go on, so the job stops: {}",
                                             name, error.what()));
            std::_Exit(1);
        }
    });
}

Poller::Poller() : epoll_(epoll_create1(EPOLL_CLOEXEC), "epoll_create1") {}

// Edge-triggered, because the descriptors of a dead adapter stay readable for good.
void Poller::watch(int fd, std::function<void()> on_readable) {
    epoll_event event{EPOLLIN | EPOLLET, {.ptr = &handlers_.emplace_back(std::move(on_readable))}};
    published_.fetch_add(1, std::memory_order_release);
    if (epoll_ctl(epoll_.fd(), EPOLL_CTL_ADD, fd, &event) != 0)
        throw std::system_error(errno, std::generic_category(), "epoll_ctl");
}

void Poller::wait_until(Time deadline) {
    std::array<epoll_event, 32> events{};
    int64_t sleep = -1;
    if (deadline != kNever) {
        const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
        sleep = std::clamp<int64_t>(left.count(), 0, INT_MAX);
    }
    const int count =
        epoll_wait(epoll_.fd(), events.data(), events.size(), static_cast<int>(sleep));
    published_.load(std::memory_order_acquire);
    for (int index = 0; index < count; ++index)
        (*static_cast<std::function<void()>*>(events[index].data.ptr))();
}

}  // namespace openib
