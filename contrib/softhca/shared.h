// Building blocks for memory that each process maps at its own address, and may die in.
#pragma once

#include <pthread.h>

#include <cerrno>
#include <cstdint>

namespace softhca {

// A pointer that is kept as a distance from itself.
template <class T>
class Link {
public:
    Link() = default;
    Link(const Link&) = delete;
    Link& operator=(const Link&) = delete;

    Link& operator=(T* target) {
        distance_ = target == nullptr ? 0 : reinterpret_cast<intptr_t>(target) - address();
        return *this;
    }
    [[nodiscard]] T* get() const {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        return distance_ == 0 ? nullptr : reinterpret_cast<T*>(address() + distance_);
    }
    T* operator->() const { return get(); }
    T& operator*() const { return *get(); }
    explicit operator bool() const { return distance_ != 0; }

private:
    [[nodiscard]] intptr_t address() const { return reinterpret_cast<intptr_t>(this); }
    intptr_t distance_ = 0;
};

// The kernel frees it when its holder dies. What it guards is always published by a last store,
// so the next holder has nothing to repair.
class SharedLock {
public:
    SharedLock() {
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&mutex_, &attributes);
    }
    ~SharedLock() { pthread_mutex_destroy(&mutex_); }
    SharedLock(const SharedLock&) = delete;
    SharedLock& operator=(const SharedLock&) = delete;

    void lock() {
        // Most holders are done sooner than a sleep and a wake-up would be.
        constexpr int kSpins = 200;
        int result = EBUSY;
        for (int i = 0; i < kSpins && result == EBUSY; ++i) result = pthread_mutex_trylock(&mutex_);
        if (result == EBUSY) result = pthread_mutex_lock(&mutex_);
        if (result == EOWNERDEAD) pthread_mutex_consistent(&mutex_);
    }
    void unlock() { pthread_mutex_unlock(&mutex_); }

private:
    pthread_mutex_t mutex_{};
};

}  // namespace softhca
