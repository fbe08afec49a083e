// A queue of events in the shared segment. Its owner's bell is readable while it is not empty.
#pragma once

#include <algorithm>
#include <mutex>

#include "contrib/softhca/bell.h"
#include "contrib/softhca/shared.h"

namespace softhca {

template <class Event, uint32_t kCapacity>
class Mailbox {
public:
    // NOLINTNEXTLINE(*-member-init): the pages of events_ stay untouched until they are needed.
    explicit Mailbox(const Bell& bell) : bell_(bell.name()) {}

    // Like the kernel's queues, it loses events that nobody reads for too long.
    bool post(const Event& event) {
        const std::lock_guard guard(lock_);
        if (count_ == kCapacity) return false;
        if (count_ == 0) Bell::ring(bell_);
        events_[count_] = event;
        __atomic_store_n(&count_, count_ + 1, __ATOMIC_RELEASE);
        return true;
    }

    [[nodiscard]] bool empty() const { return __atomic_load_n(&count_, __ATOMIC_ACQUIRE) == 0; }

    // `use` runs under the lock, so it cannot race with discard().
    template <class Use>
    void take(const Bell& bell, Use use) {
        for (bool taken = false; !taken;) {
            bell.wait();
            const std::lock_guard guard(lock_);
            if (count_ != 0) {
                use(events_[0]);
                std::copy(events_ + 1, events_ + count_, events_);
                --count_;
                taken = true;
            }
            if (count_ == 0) bell.silence();
        }
    }

    template <class Predicate>
    void discard(const Bell& bell, Predicate unwanted) {
        const std::lock_guard guard(lock_);
        count_ = std::remove_if(events_, events_ + count_, unwanted) - events_;
        if (count_ == 0) bell.silence();
    }

private:
    uint64_t bell_;
    SharedLock lock_;  // not first, where GCC 14 takes a write to events_ for one beyond the lock
    uint32_t count_ = 0;
    Event events_[kCapacity];  // NOLINT(*-avoid-c-arrays)
};

}  // namespace softhca
