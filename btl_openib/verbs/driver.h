// Makes one device's queues for one back end. All of them are posted to and polled under one lock,
// which lets them share a thread domain and its doorbell.
#pragma once

#include "btl_openib/base/backend.h"
#include "btl_openib/verbs/device.h"
#include "btl_openib/verbs/mlx5/completion_ring.h"

namespace openib {

class Driver {
public:
    // Throws std::system_error, with EOPNOTSUPP if the device or its provider lacks the back end.
    Driver(Device& device, Backend backend, DataLock& lock);
    Driver(const Driver&) = delete;
    Driver& operator=(const Driver&) = delete;

    // As the verbs do, these give null and set errno. Each result goes to the class that wraps it.
    ibv_cq* create_cq(uint32_t size, ibv_comp_channel* channel, uint32_t vector) const;
    ibv_srq* create_srq(uint32_t depth) const;
    ibv_qp* create_qp(ibv_qp_init_attr& attributes) const;

    // DatagramTarget::vector, which lasts as long as the handle.
    const void* vector_of(ibv_ah* handle) const;

    // For the direct back end: where an object's memory is. Throws.
    mlx5dv_cq reveal(ibv_cq* cq) const;
    mlx5dv_srq reveal(ibv_srq* srq) const;
    mlx5dv_qp reveal(ibv_qp* qp) const;

    Device& device;
    const Backend backend;
    DataLock& lock;
    // The direct back end's, under that lock.
    mlx5::Doorbell doorbell;
    QpnTable<mlx5::Requests> queue_pairs;

private:
    void enter_thread_domain();
    void find_libmlx5();
    void reveal(mlx5dv_obj& objects, uint64_t kind) const;

    // ibv_dealloc_td is static, and so cannot be part of a type that several files share.
    static void free_thread_domain(ibv_td* domain) { ibv_dealloc_td(domain); }

    Handle<ibv_td, free_thread_domain> thread_domain_;
    DomainHandle parent_domain_;
    decltype(&mlx5dv_init_obj) init_object_ = nullptr;
};

}  // namespace openib
