// Registration, puts and gets.
#include "btl_openib/api/transfer_in_extents.h"
#include "opal/mca/btl/openib/module.h"

namespace openib::btl {
namespace {

using Handle = mca_btl_base_registration_handle_t;
using Callback = mca_btl_base_rdma_completion_fn_t;

// The handle of a local buffer that the engine copies, or that is registered as it moves.
Region unregistered;

struct Operation : Transfer {
    mca_btl_base_endpoint_t* endpoint;
    Handle* local_handle;
    Callback callback;
    void* context;
    void* data;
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
    return rights;
}

DeviceSet adapters_for(mca_btl_base_endpoint_t* endpoint) {
    const bool for_one_peer = endpoint && endpoint != MCA_BTL_ENDPOINT_ANY;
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
    const bool is_local = (rights & ~kGetDestination) == 0;
    const Need need = is_local ? Need::kOrCopy : Need::kAlways;
    Region* region = nullptr;
    if (!is_local || !has_several_extents(size))
        region = engine->register_memory(address, size, rights, adapters_for(endpoint), need);
    if (!region && is_local) region = &unregistered;
    return reinterpret_cast<Handle*>(region);
}

Handle* register_any_memory(mca_btl_base_module_t* self, mca_btl_base_endpoint_t* endpoint,
                            void* address, size_t size, uint32_t flags) noexcept {
    if (!runtime->gpu().holds(address))
        return register_memory(self, endpoint, address, size, flags);
    const Rights rights = rights_for(flags);
    if (goes_in_fragments(endpoint, rights)) return nullptr;
    return reinterpret_cast<Handle*>(
        runtime->gpu().register_memory(address, size, rights, adapters_for(endpoint)));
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
    if (!operation->callback) return;
    operation->callback(&module, operation->endpoint, operation->local, operation->local_handle,
                        operation->context, operation->data,
                        operation->failed ? OPAL_ERR_UNREACH : OPAL_SUCCESS);
}

// A process without a GPU may still get from a peer that has one.
template <Transfer::Op kOp, bool kHasGpu>
int move_bytes(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint, void* local,
               uint64_t remote_address, Handle* local_handle, Handle* remote_handle, size_t size,
               int /*flags*/, int /*order*/, Callback callback, void* context,
               void* data) noexcept {
    Operation& operation = *new Operation;
    operation.run = on_finished;
    operation.op = kOp;
    operation.local = local;
    operation.remote_address = remote_address;
    operation.size = size;
    operation.endpoint = endpoint;
    operation.local_handle = local_handle;
    operation.callback = callback;
    operation.context = context;
    operation.data = data;
    if (region_of(local_handle) != &unregistered) operation.region = region_of(local_handle);
    if (remote_handle)
        std::memcpy(static_cast<void*>(&operation.key), remote_handle, sizeof(RemoteKey));
    const auto start = [endpoint](Transfer& transfer) {
        if (kHasGpu || (kOp == Transfer::Op::kGet && transfer.key.on_gpu)) {
            runtime->gpu().start(peer_of(endpoint), transfer);
        } else {
            engine->start(peer_of(endpoint), transfer);
        }
    };
    if (region_of(local_handle) == &unregistered && has_several_extents(size)) {
        transfer_in_extents(*engine, operation, adapters_for(endpoint), start);
    } else {
        start(operation);
    }
    return OPAL_SUCCESS;
}

}  // namespace

void add_rdma_functions() {
    module.btl_register_mem = register_memory;
    module.btl_deregister_mem = deregister_memory;
    module.btl_put = move_bytes<Transfer::Op::kPut, false>;
    module.btl_get = move_bytes<Transfer::Op::kGet, false>;
}

void add_gpu_functions() {
    module.btl_register_mem = register_any_memory;
    module.btl_deregister_mem = deregister_any_memory;
    if (module.btl_put) module.btl_put = move_bytes<Transfer::Op::kPut, true>;
    if (module.btl_get) module.btl_get = move_bytes<Transfer::Op::kGet, true>;
    offer_gpu_gets(module);
}

}  // namespace openib::btl
