#pragma once

#include <functional>
#include <list>

namespace openib {

// Calls a function before and after each fork of the process that made it, for as long as it
// exists. A child, which may inherit any lock held, calls nothing.
class ForkNotice {
public:
    explicit ForkNotice(std::function<void()> on_fork);
    ForkNotice(const ForkNotice&) = delete;
    ForkNotice& operator=(const ForkNotice&) = delete;
    ~ForkNotice();

private:
    std::list<std::function<void()>>::iterator place_;
};

}  // namespace openib
