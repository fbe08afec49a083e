// The data plane's lock. Under it there is no verb but post and poll, and no call to the launcher.
// Builds with OPENIB_CHECK_LOCKS abort when that rule is broken.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "btl_openib/base/spin_lock.h"

namespace openib {

#ifdef OPENIB_CHECK_LOCKS
inline constexpr bool kCheckLocks = true;
#else
inline constexpr bool kCheckLocks = false;
#endif

class DataLock {
public:
    [[gnu::always_inline]] void lock() {
        lock_.lock();
        if constexpr (kCheckLocks) held_here_ = true;
    }

    [[gnu::always_inline]] bool lock_if_free() {
        if (!lock_.lock_if_free()) [[unlikely]]
            return false;
        if constexpr (kCheckLocks) held_here_ = true;
        return true;
    }

    [[gnu::always_inline]] void unlock() {
        if constexpr (kCheckLocks) held_here_ = false;
        lock_.unlock();
    }

    void unlock_and_give_way() {
        if constexpr (kCheckLocks) held_here_ = false;
        lock_.unlock_and_give_way();
    }

    // Makes the call with the lock, which the caller holds, released.
    template <class Call>
    void without(Call&& call) {
        unlock();
        call();
        lock();
    }

    // Everything that can block starts with this.
    static void forbid(const char* call) {
        if constexpr (kCheckLocks) {
            if (!held_here_) return;
            std::fprintf(stderr, "openib: %s was called under the data lock\n", call);
            std::abort();
        }
    }

private:
    static inline thread_local bool held_here_ = false;
    SpinLock lock_;
};

}  // namespace openib
