#include "btl_openib/verbs/driver.h"

#include <dlfcn.h>

#include "btl_openib/verbs/provider_locks.h"

namespace openib {
namespace {

[[noreturn]] void lack(const char* what) {
    throw std::system_error(EOPNOTSUPP, std::generic_category(), what);
}

uint64_t operations_of(ibv_qp_type type, const DeviceLimits& limits) {
    if (type == IBV_QPT_UD) return IBV_QP_EX_WITH_SEND;
    const uint64_t atomics =
        IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;
    return IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
           (limits.atomics ? atomics : 0);
}

}  // namespace

Driver::Driver(Device& device, Backend backend, DataLock& lock)
    : device(device), backend(backend), lock(lock) {
    if (backend != Backend::kClassic) enter_thread_domain();
    if (backend == Backend::kDirect) find_libmlx5();
}

// The extended verbs work without one. Direct queues need a doorbell that nobody else rings.
void Driver::enter_thread_domain() {
    ibv_td_init_attr none{};
    thread_domain_.reset(ibv_alloc_td(device.context.get(), &none));
    if (!thread_domain_ && backend == Backend::kExtended) return;
    ibv_parent_domain_init_attr parts{};
    parts.td = created(thread_domain_.get(), "ibv_alloc_td");
    parts.pd = device.domain.get();
    parent_domain_.reset(
        created(ibv_alloc_parent_domain(device.context.get(), &parts), "ibv_alloc_parent_domain"));
}

// libibverbs has loaded it if there is such a device, and never unloads it.
void Driver::find_libmlx5() {
    if (!mlx5::kProcessorIsKnown) lack("direct queues on this processor");
    const Handle<void, dlclose> library(dlopen("libmlx5.so.1", RTLD_LAZY | RTLD_NOLOAD));
    if (!library) lack("libmlx5");
    const auto is_supported = reinterpret_cast<decltype(&mlx5dv_is_supported)>(
        dlsym(library.get(), "mlx5dv_is_supported"));
    init_object_ = reinterpret_cast<decltype(init_object_)>(
        dlvsym(library.get(), "mlx5dv_init_obj", "MLX5_1.2"));
    if (!is_supported || !init_object_ || !is_supported(device.context->device)) lack("mlx5dv");
}

// The queue keeps its lock: destroying a queue pair, on another thread, removes entries from it.
ibv_cq* Driver::create_cq(uint32_t size, ibv_comp_channel* channel, uint32_t vector) const {
    const ProviderLocks locks(*device.context);
    if (backend != Backend::kExtended)
        return ibv_create_cq(device.context.get(), static_cast<int>(size), nullptr, channel,
                             static_cast<int>(vector));
    ibv_cq_init_attr_ex attributes{};
    attributes.cqe = size;
    attributes.channel = channel;
    attributes.comp_vector = vector;
    attributes.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_SRC_QP;
    return ibv_cq_ex_to_cq(ibv_create_cq_ex(device.context.get(), &attributes));
}

// Outside the thread domain, for the same reason.
ibv_srq* Driver::create_srq(uint32_t depth) const {
    const ProviderLocks locks(*device.context);
    ibv_srq_init_attr attributes{};
    attributes.attr.max_wr = depth;
    attributes.attr.max_sge = 1;
    return ibv_create_srq(device.domain.get(), &attributes);
}

ibv_qp* Driver::create_qp(ibv_qp_init_attr& attributes) const {
    if (backend == Backend::kClassic) return ibv_create_qp(device.domain.get(), &attributes);
    ibv_qp_init_attr_ex extended{};
    extended.send_cq = attributes.send_cq;
    extended.recv_cq = attributes.recv_cq;
    extended.srq = attributes.srq;
    extended.cap = attributes.cap;
    extended.qp_type = attributes.qp_type;
    extended.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    extended.pd = parent_domain_ ? parent_domain_.get() : device.domain.get();
    extended.send_ops_flags = operations_of(attributes.qp_type, device.limits);
    ibv_qp* qp = ibv_create_qp_ex(device.context.get(), &extended);
    attributes.cap = extended.cap;
    return qp;
}

void Driver::reveal(mlx5dv_obj& objects, uint64_t kind) const {
    succeeded(init_object_(&objects, kind), "mlx5dv_init_obj");
}

const void* Driver::vector_of(ibv_ah* handle) const {
    if (backend != Backend::kDirect || !handle) return nullptr;
    mlx5dv_ah address{};
    mlx5dv_obj objects{};
    objects.ah = {handle, &address};
    reveal(objects, MLX5DV_OBJ_AH);
    return address.av;
}

mlx5dv_cq Driver::reveal(ibv_cq* cq) const {
    mlx5dv_cq queue{};
    mlx5dv_obj objects{};
    objects.cq = {cq, &queue};
    reveal(objects, MLX5DV_OBJ_CQ);
    return queue;
}

mlx5dv_srq Driver::reveal(ibv_srq* srq) const {
    mlx5dv_srq queue{};
    mlx5dv_obj objects{};
    objects.srq = {srq, &queue};
    reveal(objects, MLX5DV_OBJ_SRQ);
    return queue;
}

mlx5dv_qp Driver::reveal(ibv_qp* qp) const {
    mlx5dv_qp queues{};
    mlx5dv_obj objects{};
    objects.qp = {qp, &queues};
    reveal(objects, MLX5DV_OBJ_QP);
    return queues;
}

}  // namespace openib
