// The pretend GPU as a component of Open MPI's accelerator framework.
#include "contrib/softgpu/gpu.h"
#include "opal/mca/common/openib/patches/ompi_headers.h"

namespace softgpu {
namespace {

struct Event : opal_accelerator_event_t {
    Gpu::Mark mark;
};
using softgpu_event_t = Event;
OBJ_CLASS_INSTANCE(softgpu_event_t, opal_accelerator_event_t, nullptr, nullptr);

int status_of(bool succeeded) { return succeeded ? OPAL_SUCCESS : OPAL_ERROR; }

Copies::Stream& stream_in(opal_accelerator_stream_t* stream) {
    return *static_cast<Copies::Stream*>(stream->stream);
}

int check_address(const void* address, int* device, uint64_t* flags) {
    const auto allocation = Gpu::get().find(address);
    *device = allocation ? 0 : MCA_ACCELERATOR_NO_DEVICE_ID;
    *flags = allocation && allocation->kind == Memory::Kind::kManaged
                 ? MCA_ACCELERATOR_FLAGS_UNIFIED_MEMORY
                 : 0;
    return allocation.has_value();
}

int create_stream(int /*device*/, opal_accelerator_stream_t** result) {
    Copies::Stream* stream = Gpu::get().new_stream();
    if (!stream) return OPAL_ERR_OUT_OF_RESOURCE;
    *result = OBJ_NEW(opal_accelerator_stream_t);
    (*result)->stream = stream;
    return OPAL_SUCCESS;
}

// From 6.0 on, there is a further argument.
int create_event(int /*device*/, opal_accelerator_event_t** result, auto... /*for_ipc*/) {
    Event* event = OBJ_NEW(softgpu_event_t);
    event->mark = {};
    *result = event;
    return OPAL_SUCCESS;
}

int record_event(int /*device*/, opal_accelerator_event_t* event,
                 opal_accelerator_stream_t* stream) {
    static_cast<Event*>(event)->mark = Gpu::get().mark(stream_in(stream));
    return OPAL_SUCCESS;
}

int query_event(int /*device*/, opal_accelerator_event_t* event) {
    const Gpu::Progress progress = Gpu::get().progress_at(static_cast<Event*>(event)->mark);
    return progress == Gpu::Progress::kBusy ? OPAL_ERR_RESOURCE_BUSY
                                            : status_of(progress == Gpu::Progress::kDone);
}

// As ROCm does, it believes a direction that it is told.
bool goes_as_said(void* to, const void* from, opal_accelerator_transfer_type_t type) {
    const bool to_gpu =
        type == MCA_ACCELERATOR_TRANSFER_HTOD || type == MCA_ACCELERATOR_TRANSFER_DTOD;
    const bool from_gpu =
        type == MCA_ACCELERATOR_TRANSFER_DTOH || type == MCA_ACCELERATOR_TRANSFER_DTOD;
    return type == MCA_ACCELERATOR_TRANSFER_UNSPEC ||
           (Gpu::get().in_range(to) == to_gpu && Gpu::get().in_range(from) == from_gpu);
}

int copy_now(int /*to_device*/, int /*from_device*/, void* to, const void* from, size_t size,
             opal_accelerator_transfer_type_t type) {
    return status_of(goes_as_said(to, from, type) && Gpu::get().copy({to, from, size}));
}

int start_copy(int /*to_device*/, int /*from_device*/, void* to, const void* from, size_t size,
               opal_accelerator_stream_t* stream, opal_accelerator_transfer_type_t type) {
    return status_of(goes_as_said(to, from, type) &&
                     Gpu::get().start_copy(stream_in(stream), {to, from, size}));
}

int address_range(int /*device*/, const void* address, void** base, size_t* size) {
    const auto allocation = Gpu::get().find(address);
    if (!allocation) return OPAL_ERROR;
    *base = reinterpret_cast<void*>(allocation->begin);
    *size = allocation->size;
    return OPAL_SUCCESS;
}

int buffer_id(int /*device*/, const void* address, opal_accelerator_buffer_id_t* id) {
    const auto allocation = Gpu::get().find(address);
    if (allocation) *id = allocation->id;
    return status_of(allocation.has_value());
}

opal_accelerator_base_module_t make_module() {
    opal_accelerator_base_module_t module{};
    module.check_addr = check_address;
    module.create_stream = create_stream;
    module.create_event = create_event;
    module.record_event = record_event;
    module.query_event = query_event;
    module.mem_copy_async = start_copy;
    module.mem_copy = module.mem_move = copy_now;
    module.mem_alloc = [](int, void** address, size_t size) {
        return status_of((*address = Gpu::get().allocate(size, Memory::Kind::kPlain)) != nullptr);
    };
    module.mem_release = [](int, void* address) { return status_of(Gpu::get().release(address)); };
    module.get_address_range = address_range;
    module.get_buffer_id = buffer_id;
    module.host_register = [](int, void* address, size_t size) {
        return status_of(Gpu::get().pin(address, size));
    };
    module.host_unregister = [](int, void* address) {
        return status_of(Gpu::get().unpin(address));
    };
    module.get_device = [](int* device) { return *device = 0; };
    module.get_device_pci_attr = [](int, opal_accelerator_pci_attr_t*) {
        return int{OPAL_ERR_NOT_IMPLEMENTED};
    };
    module.device_can_access_peer = [](int* access, int, int) { return *access = 0; };
#if OPAL_MAJOR_VERSION > 5
    module.is_ipc_enabled = [] { return false; };
    module.num_devices = [](int* count) { return *count = 1, int{OPAL_SUCCESS}; };
#endif
    return module;
}

opal_accelerator_base_module_t* start_gpu() {
    static opal_accelerator_base_module_t module = make_module();
    Gpu::get();
    return &module;
}

opal_accelerator_base_component_t make_component() {
    opal_accelerator_base_component_t component{};
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
    component.base_version = {OPAL_ACCELERATOR_BASE_VERSION_1_0_0, .mca_component_name = "soft"};
#pragma GCC diagnostic pop
    component.accelerator_init = start_gpu;
    component.accelerator_finalize = [](opal_accelerator_base_module_t*) {};
    return component;
}

}  // namespace
}  // namespace softgpu

extern "C" {
opal_accelerator_base_component_t mca_accelerator_soft_component = softgpu::make_component();
}
