// Registration, puts, gets and atomics.
#include <fmt/format.h>

#include "opal/mca/btl/openib/module.h"

namespace openib::btl {
namespace {

using Handle = mca_btl_base_registration_handle_t;
using Callback = mca_btl_base_rdma_completion_fn_t;

// The handle of a local buffer that could not be registered, and which the engine copies instead.
Region unregistered;

struct Caller {
    Handle* local_handle;
    Callback callback;
    void* context;
    void* data;
};

struct Operation : Transfer {
    mca_btl_base_endpoint_t* endpoint;
    Caller caller;
};

Region* region_of(Handle* handle) { return reinterpret_cast<Region*>(handle); }

Rights rights_for(uint32_t flags) {
    flags &= MCA_BTL_REG_FLAG_ACCESS_ANY;
    // ob1 asks for remote write on a get's destination only because iWARP needs it.
    if ((flags & ~MCA_BTL_REG_FLAG_REMOTE_WRITE) == MCA_BTL_REG_FLAG_LOCAL_WRITE)
        return kGetDestination;
    Rights rights = 0;
    if (flags & MCA_BTL_REG_FLAG_LOCAL_WRITE) rights |= kGetDestination;
    if (flags & MCA_BTL_REG_FLAG_REMOTE_READ) rights |= kRemoteRead;
    if (flags & MCA_BTL_REG_FLAG_REMOTE_WRITE) rights |= kRemoteWrite;
    if (flags & MCA_BTL_REG_FLAG_REMOTE_ATOMIC) rights |= kRemoteAtomic;
    return rights;
}

DeviceSet adapters_for(mca_btl_base_endpoint_t* endpoint, Rights rights) {
    const bool for_one_peer =
        endpoint && endpoint != MCA_BTL_ENDPOINT_ANY && !(rights & kRemoteAtomic);
    return for_one_peer ? engine->adapters_for(peer_of(endpoint)) : kAllDevices;
}

// Without a handle ob1 sends a large message in fragments, which need no link.
bool goes_in_fragments(mca_btl_base_endpoint_t* endpoint, Rights rights) {
    return rights == kRemoteRead && endpoint && endpoint != MCA_BTL_ENDPOINT_ANY &&
           !engine->prefers_rdma(peer_of(endpoint));
}

Handle* register_memory(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint,
                        void* address, size_t size, uint32_t flags) noexcept {
    const Rights rights = rights_for(flags);
    if (goes_in_fragments(endpoint, rights)) return nullptr;
    Region* region = engine->register_memory(address, size, rights, adapters_for(endpoint, rights));
    if (!region && (rights & ~kGetDestination) == 0) region = &unregistered;
    if (!region && (rights & kRemoteAtomic)) {
        runtime->log.report(
            "window",
            fmt::format("cannot register {} bytes for a window. It must be writable memory, and "
                        "fit in half of the locked-memory limit (`ulimit -l`).",
                        size));
    }
    return reinterpret_cast<Handle*>(region);
}

Handle* register_any_memory(mca_btl_base_module_t* self, mca_btl_base_endpoint_t* endpoint,
                            void* address, size_t size, uint32_t flags) noexcept {
    if (!runtime->gpu().holds(address))
        return register_memory(self, endpoint, address, size, flags);
    const Rights rights = rights_for(flags);
    if (goes_in_fragments(endpoint, rights)) return nullptr;
    // osc/rdma would apply atomics to it with the processor.
    if (rights & kRemoteAtomic) {
        runtime->log.report("gpu-window",
                            "osc/rdma cannot serve a window in GPU memory; use --mca osc openib.");
        return nullptr;
    }
    return reinterpret_cast<Handle*>(
        runtime->gpu().register_memory(address, size, rights, adapters_for(endpoint, rights)));
}

int deregister_memory(mca_btl_base_module_t* /*module*/, Handle* handle) noexcept {
    if (region_of(handle) != &unregistered) engine->deregister_memory(region_of(handle));
    return OPAL_SUCCESS;
}

int deregister_any_memory(mca_btl_base_module_t* self, Handle* handle) noexcept {
    if (!region_of(handle)->remote.on_gpu) return deregister_memory(self, handle);
    runtime->gpu().deregister_memory(region_of(handle));
    return OPAL_SUCCESS;
}

void on_finished(Completion& completion) {
    const std::unique_ptr<Operation> operation(&static_cast<Operation&>(completion));
    const Caller& caller = operation->caller;
    if (!caller.callback) return;
    caller.callback(&module, operation->endpoint, operation->local, caller.local_handle,
                    caller.context, caller.data,
                    operation->failed ? OPAL_ERR_UNREACH : OPAL_SUCCESS);
}

struct Request {
    Transfer::Op op;
    void* local;
    uint64_t remote_address;
    size_t size;
    uint64_t operand = 0;
    uint64_t compare = 0;
};

[[gnu::always_inline]] inline Operation& prepare(const Request& request,
                                                 mca_btl_base_endpoint_t* endpoint,
                                                 const Handle* remote_handle,
                                                 const Caller& caller) {
    auto* operation = new Operation;
    operation->run = on_finished;
    operation->op = request.op;
    operation->local = request.local;
    operation->remote_address = request.remote_address;
    operation->size = request.size;
    operation->operand = request.operand;
    operation->compare = request.compare;
    operation->endpoint = endpoint;
    operation->caller = caller;
    if (region_of(caller.local_handle) != &unregistered)
        operation->region = region_of(caller.local_handle);
    if (remote_handle)
        std::memcpy(static_cast<void*>(&operation->key), remote_handle, sizeof(RemoteKey));
    return *operation;
}

[[gnu::always_inline]] inline int start(const Request& request, mca_btl_base_endpoint_t* endpoint,
                                        const Handle* remote_handle, const Caller& caller) {
    engine->start(peer_of(endpoint), prepare(request, endpoint, remote_handle, caller));
    return OPAL_SUCCESS;
}

// A process without a GPU may still get from a peer that has one.
template <Transfer::Op kOp, bool kHasGpu>
int move_bytes(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint, void* local,
               uint64_t remote_address, Handle* local_handle, Handle* remote_handle, size_t size,
               int /*flags*/, int /*order*/, Callback callback, void* context,
               void* data) noexcept {
    Operation& operation = prepare({kOp, local, remote_address, size}, endpoint, remote_handle,
                                   {local_handle, callback, context, data});
    if (kHasGpu || (kOp == Transfer::Op::kGet && operation.key.on_gpu)) {
        runtime->gpu().start(peer_of(endpoint), operation);
    } else {
        engine->start(peer_of(endpoint), operation);
    }
    return OPAL_SUCCESS;
}

bool is_for_64_bit_integers(int flags) {
    return (flags & (MCA_BTL_ATOMIC_FLAG_32BIT | MCA_BTL_ATOMIC_FLAG_FLOAT)) == 0;
}

int fetch_and_apply(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint,
                    void* local, uint64_t remote_address, Handle* local_handle,
                    Handle* remote_handle, mca_btl_base_atomic_op_t op, uint64_t operand, int flags,
                    int /*order*/, Callback callback, void* context, void* data) noexcept {
    if (op != MCA_BTL_ATOMIC_ADD || !is_for_64_bit_integers(flags)) return OPAL_ERR_NOT_SUPPORTED;
    return start({Transfer::Op::kFetchAdd, local, remote_address, sizeof operand, operand},
                 endpoint, remote_handle, {local_handle, callback, context, data});
}

int apply(mca_btl_base_module_t* self, mca_btl_base_endpoint_t* endpoint, uint64_t remote_address,
          Handle* remote_handle, mca_btl_base_atomic_op_t op, uint64_t operand, int flags,
          int order, Callback callback, void* context, void* data) noexcept {
    return fetch_and_apply(self, endpoint, nullptr, remote_address, nullptr, remote_handle, op,
                           operand, flags, order, callback, context, data);
}

int compare_and_swap(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint,
                     void* local, uint64_t remote_address, Handle* local_handle,
                     Handle* remote_handle, uint64_t compare, uint64_t value, int flags,
                     int /*order*/, Callback callback, void* context, void* data) noexcept {
    if (!is_for_64_bit_integers(flags)) return OPAL_ERR_NOT_SUPPORTED;
    if (!remote_handle) {
        // 4.1's osc/rdma sends even a word that it has mapped here, and which others reach by the
        // processor.
        std::atomic_ref(*reinterpret_cast<uint64_t*>(remote_address))
            .compare_exchange_strong(compare, value);
        std::memcpy(local, &compare, sizeof compare);
        callback(&module, endpoint, local, local_handle, context, data, OPAL_SUCCESS);
        return OPAL_SUCCESS;
    }
    return start({Transfer::Op::kCompareSwap, local, remote_address, sizeof value, value, compare},
                 endpoint, remote_handle, {local_handle, callback, context, data});
}

}  // namespace

void add_rdma_functions() {
    module.btl_register_mem = register_memory;
    module.btl_deregister_mem = deregister_memory;
    module.btl_put = move_bytes<Transfer::Op::kPut, false>;
    module.btl_get = move_bytes<Transfer::Op::kGet, false>;
    module.btl_atomic_op = apply;
    module.btl_atomic_fop = fetch_and_apply;
    module.btl_atomic_cswap = compare_and_swap;
}

void add_gpu_functions() {
    module.btl_register_mem = register_any_memory;
    module.btl_deregister_mem = deregister_any_memory;
    if (module.btl_put) module.btl_put = move_bytes<Transfer::Op::kPut, true>;
    if (module.btl_get) module.btl_get = move_bytes<Transfer::Op::kGet, true>;
    offer_gpu_gets(module);
}

}  // namespace openib::btl
