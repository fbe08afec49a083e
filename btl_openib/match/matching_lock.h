#pragma once

#include <mutex>

#include "btl_openib/base/spin_lock.h"

namespace openib::match {

// Covers all of the protocol's state, but only while `threaded` is true or it is shared.
class MatchingLock {
public:
    explicit MatchingLock(const bool& threaded) : taken_(&threaded), threaded_(threaded) {}

    [[gnu::always_inline]] bool is_taken() const { return *taken_; }
    // With the background thread. Only while no thread holds it or is about to.
    void set_shared(bool shared) { taken_ = shared ? &kAlways : &threaded_; }

    std::unique_lock<SpinLock> guard() {
        return is_taken() ? std::unique_lock(lock_) : std::unique_lock<SpinLock>();
    }

    // For a caller that knows that there are threads.
    [[gnu::always_inline]] void lock() { lock_.lock(); }
    [[gnu::always_inline]] bool lock_if_free() { return lock_.lock_if_free(); }
    [[gnu::always_inline]] void unlock() { lock_.unlock(); }

    // Releases the lock around a call that may take long: a registration, or a copy between
    // processes. Other threads may change any state meanwhile.
    template <class Slow>
    auto without(const Slow& slow) {
        const Released released(is_taken() ? &lock_ : nullptr);
        return slow();
    }

private:
    class Released {
    public:
        explicit Released(SpinLock* lock) : lock_(lock) {
            if (lock_) lock_->unlock();
        }
        Released(const Released&) = delete;
        Released& operator=(const Released&) = delete;
        ~Released() {
            if (lock_) lock_->lock();
        }

    private:
        SpinLock* lock_;
    };

    static constexpr bool kAlways = true;

    const bool* taken_;
    SpinLock lock_;
    const bool& threaded_;
};

}  // namespace openib::match
