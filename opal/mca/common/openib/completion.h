// Completing a request, and waiting for one. Open MPI's inline functions hand a request from one
// thread to another with relaxed atomics up to 5.0.10, which only x86-64 forgives. These keep to
// the same protocol, so libmpi may be at the other end, and add release and acquire.
#pragma once

#include <atomic>
#include <thread>

#include "opal/mca/common/openib/compat.h"

namespace openib {

// REQUEST_PENDING, REQUEST_COMPLETED, or the ompi_wait_sync_t of a thread that waits.
[[gnu::always_inline]] inline std::atomic_ref<void*> completion_of(ompi_request_t& request) {
    return std::atomic_ref(const_cast<void*&>(request.req_complete));
}

[[gnu::always_inline]] inline bool is_complete(ompi_request_t& request) {
    return completion_of(request).load(std::memory_order_acquire) == REQUEST_COMPLETED;
}

// The waiter's stack frame, and `sync` with it, lasts until `signaling` is false.
[[gnu::noinline]] inline void wake_waiter(ompi_wait_sync_t& sync, int error) {
    if (error != MPI_SUCCESS) [[unlikely]] {
        sync.status = OMPI_MAJOR_VERSION == 4 ? OPAL_ERROR : error;
        __atomic_store_n(&sync.count, 0, __ATOMIC_RELEASE);
    } else if (__atomic_sub_fetch(&sync.count, 1, __ATOMIC_ACQ_REL) != 0) {
        return;
    }
    signal_waiter(sync);
    __atomic_store_n(&sync.signaling, false, __ATOMIC_RELEASE);
}

// Set the status first. The request may be freed at once, by its callback or by a waiting thread.
[[gnu::always_inline]] inline void mark_complete(ompi_request_t& request) {
    if (request.req_complete_cb && std::exchange(request.req_complete_cb, nullptr)(&request) != 0)
        [[unlikely]]
        return;
    if (!opal_using_threads()) {
        if (auto* waiter =
                const_cast<void*>(std::exchange(request.req_complete, REQUEST_COMPLETED)))
            wait_sync_update(static_cast<ompi_wait_sync_t*>(waiter), 1,
                             request.req_status.MPI_ERROR);
        return;
    }
    const int error = request.req_status.MPI_ERROR;
    if (void* waiter =
            completion_of(request).exchange(REQUEST_COMPLETED, std::memory_order_acq_rel))
        wake_waiter(*static_cast<ompi_wait_sync_t*>(waiter), error);
}

// Of the threads that wait in Open MPI, one polls and the rest sleep.
[[gnu::noinline]] inline void wait_among_threads(ompi_request_t& request) {
    // Open MPI's wait also ends when a process fails.
    if (ulfm_enabled()) return ompi_request_wait_completion(&request);
    ompi_wait_sync_t sync;
    WAIT_SYNC_INIT(&sync, 1);
    void* pending = REQUEST_PENDING;
    if (completion_of(request).compare_exchange_strong(pending, &sync, std::memory_order_acq_rel)) {
        ompi_sync_wait_mt(&sync);
        while (__atomic_load_n(&sync.signaling, __ATOMIC_ACQUIRE)) std::this_thread::yield();
    }
    WAIT_SYNC_RELEASE_NOWAIT(&sync);
}

[[gnu::always_inline]] inline void wait_until_complete(ompi_request_t& request) {
    if (opal_using_threads()) {
        if (!is_complete(request)) wait_among_threads(request);
    } else {
        while (!is_complete(request)) opal_progress();
    }
}

}  // namespace openib
