// The pretend GPU as a component of Open MPI's accelerator framework, and as a vendor's library.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>

#include "contrib/softgpu/copies.h"
#include "contrib/softgpu/softgpu.h"

extern "C" {
#include "opal_config.h"
// After it.
#include "opal/constants.h"
#include "opal/mca/accelerator/accelerator.h"
}

namespace softgpu {
namespace {

std::string variable(const char* name) {
    const char* text = getenv(name);
    return text ? text : "";
}

double read_rate() {
    const std::string text = variable("SOFTGPU_BYTES_PER_SECOND");
    char* end = nullptr;
    const double number = strtod(text.c_str(), &end);
    const size_t power =
        *end ? std::string_view("kmg").find(static_cast<char>(tolower(*end))) + 1 : 0;
    if (!(number == 0 || (number >= 1 && number < 1e18)) ||
        (*end && (power == 0 || end[1] || end == text.c_str())))
        throw std::runtime_error("SOFTGPU_BYTES_PER_SECOND must be a number, such as 500M");
    return number * static_cast<double>(uint64_t{1} << 10 * power);
}

// Empty if the variable is unset.
std::string read_choice(const char* name, std::initializer_list<std::string_view> choices) {
    std::string text = variable(name);
    std::string all;
    for (const std::string_view choice : choices) {
        if (text.empty() || text == choice) return text;
        (all += all.empty() ? "" : ", ") += choice;
    }
    throw std::runtime_error(std::string(name) + " must be one of " + all);
}

struct Gpu {
    const std::string failing = read_choice("SOFTGPU_FAIL", {"copy", "stream", "pin"});
    const std::string exporter = read_choice("SOFTGPU_DMABUF", {"hsa", "cuda", "none"});
    std::mutex mutex;
    Memory memory;
    Copies copies{memory, read_rate()};
    std::map<uintptr_t, size_t> pinned;
    std::deque<Copies::Stream> streams;

    bool is_pinned(const void* address, size_t size) const {
        const auto begin = reinterpret_cast<uintptr_t>(address);
        const auto after = pinned.upper_bound(begin);
        return memory.in_range(address) ||
               (after != pinned.begin() &&
                begin + size <= std::prev(after)->first + std::prev(after)->second);
    }
};

// Never destroyed: a program's allocations outlive MPI.
Gpu* gpu = nullptr;

struct Event : opal_accelerator_event_t {
    Copies::Stream* stream;
    uint64_t count;
};
using softgpu_event_t = Event;
OBJ_CLASS_INSTANCE(softgpu_event_t, opal_accelerator_event_t, nullptr, nullptr);

int status_of(bool succeeded) { return succeeded ? OPAL_SUCCESS : OPAL_ERROR; }

int check_address(const void* address, int* device, uint64_t* flags) {
    *device = MCA_ACCELERATOR_NO_DEVICE_ID;
    *flags = 0;
    if (!gpu->memory.in_range(address)) return 0;
    const std::lock_guard hold(gpu->mutex);
    const Memory::Allocation* allocation = gpu->memory.find(address);
    if (!allocation) return 0;
    *device = 0;
    *flags = allocation->managed ? MCA_ACCELERATOR_FLAGS_UNIFIED_MEMORY : 0;
    return 1;
}

int create_stream(int /*device*/, opal_accelerator_stream_t** stream) {
    if (gpu->failing == "stream") return OPAL_ERR_OUT_OF_RESOURCE;
    const std::lock_guard hold(gpu->mutex);
    *stream = OBJ_NEW(opal_accelerator_stream_t);
    (*stream)->stream = &gpu->streams.emplace_back();
    return OPAL_SUCCESS;
}

// From 6.0 on, there is a further argument.
int create_event(int /*device*/, opal_accelerator_event_t** result, auto... /*for_ipc*/) {
    Event* event = OBJ_NEW(softgpu_event_t);
    event->stream = nullptr;
    *result = event;
    return OPAL_SUCCESS;
}

int record_event(int /*device*/, opal_accelerator_event_t* base,
                 opal_accelerator_stream_t* stream) {
    const std::lock_guard hold(gpu->mutex);
    auto& event = static_cast<Event&>(*base);
    event.stream = static_cast<Copies::Stream*>(stream->stream);
    event.count = event.stream->started();
    return OPAL_SUCCESS;
}

int query_event(int /*device*/, opal_accelerator_event_t* base) {
    const std::lock_guard hold(gpu->mutex);
    const auto& event = static_cast<Event&>(*base);
    if (!event.stream) return OPAL_SUCCESS;
    if (!gpu->copies.has_reached(*event.stream, event.count)) return OPAL_ERR_RESOURCE_BUSY;
    return status_of(!event.stream->failed);
}

// As ROCm does, it believes a direction that it is told.
bool goes_as_said(void* to, const void* from, opal_accelerator_transfer_type_t type) {
    const bool to_gpu =
        type == MCA_ACCELERATOR_TRANSFER_HTOD || type == MCA_ACCELERATOR_TRANSFER_DTOD;
    const bool from_gpu =
        type == MCA_ACCELERATOR_TRANSFER_DTOH || type == MCA_ACCELERATOR_TRANSFER_DTOD;
    return type == MCA_ACCELERATOR_TRANSFER_UNSPEC ||
           (gpu->memory.in_range(to) == to_gpu && gpu->memory.in_range(from) == from_gpu);
}

int copy_now(int /*to_device*/, int /*from_device*/, void* to, const void* from, size_t size,
             opal_accelerator_transfer_type_t type) {
    if (gpu->failing == "copy" || !goes_as_said(to, from, type)) return OPAL_ERROR;
    std::unique_lock hold(gpu->mutex);
    const auto due = gpu->copies.schedule({to, from, size});
    const bool copied = gpu->copies.carry_out({to, from, size});
    hold.unlock();
    while (Copies::Clock::now() < due) continue;
    return status_of(copied);
}

// As with CUDA, a copy blocks unless its host memory is pinned.
int start_copy(int to_device, int from_device, void* to, const void* from, size_t size,
               opal_accelerator_stream_t* stream, opal_accelerator_transfer_type_t type) {
    if (gpu->failing == "copy" || !goes_as_said(to, from, type)) return OPAL_ERROR;
    std::unique_lock hold(gpu->mutex);
    if (!gpu->is_pinned(to, size) || !gpu->is_pinned(from, size)) {
        hold.unlock();
        return copy_now(to_device, from_device, to, from, size, type);
    }
    gpu->copies.start(*static_cast<Copies::Stream*>(stream->stream), {to, from, size});
    return OPAL_SUCCESS;
}

int pin_host(int /*device*/, void* address, size_t size) {
    const std::lock_guard hold(gpu->mutex);
    return status_of(gpu->failing != "pin" &&
                     gpu->pinned.emplace(reinterpret_cast<uintptr_t>(address), size).second);
}

int unpin_host(int /*device*/, void* address) {
    const std::lock_guard hold(gpu->mutex);
    return status_of(gpu->pinned.erase(reinterpret_cast<uintptr_t>(address)) != 0);
}

int address_range(int /*device*/, const void* address, void** base, size_t* size) {
    const std::lock_guard hold(gpu->mutex);
    const Memory::Allocation* allocation = gpu->memory.find(address);
    if (!allocation) return OPAL_ERROR;
    *base = reinterpret_cast<void*>(allocation->begin);
    *size = allocation->size;
    return OPAL_SUCCESS;
}

int buffer_id(int /*device*/, const void* address, opal_accelerator_buffer_id_t* id) {
    const std::lock_guard hold(gpu->mutex);
    const Memory::Allocation* allocation = gpu->memory.find(address);
    if (allocation) *id = allocation->id;
    return status_of(allocation != nullptr);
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
        return status_of((*address = softgpu_malloc(size)) != nullptr);
    };
    module.mem_release = [](int, void* address) { return status_of(softgpu_free(address) == 0); };
    module.get_address_range = address_range;
    module.get_buffer_id = buffer_id;
    module.host_register = pin_host;
    module.host_unregister = unpin_host;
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
    try {
        if (!gpu) gpu = new Gpu;
    } catch (const std::exception& error) {
        fprintf(stderr, "softgpu: %s\n", error.what());
        _exit(1);
    }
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

// A descriptor for whole pages of one allocation, or -1.
int export_pages(const void* address, size_t size, uint64_t& offset) {
    const std::lock_guard hold(gpu->mutex);
    const Memory::Allocation* allocation = gpu->memory.find(address);
    if (!allocation || allocation->managed) return -1;
    offset = reinterpret_cast<uintptr_t>(address) - allocation->begin;
    if (offset != Memory::whole_pages(offset) || size != Memory::whole_pages(size) ||
        size > Memory::whole_pages(allocation->size) - offset)
        return -1;
    return fcntl(allocation->fd, F_DUPFD_CLOEXEC, 0);
}

}  // namespace
}  // namespace softgpu

using softgpu::gpu;

extern "C" {

opal_accelerator_base_component_t mca_accelerator_soft_component = softgpu::make_component();

void* softgpu_malloc(size_t bytes) {
    const std::lock_guard hold(gpu->mutex);
    return gpu->memory.allocate(bytes, false);
}

void* softgpu_malloc_managed(size_t bytes) {
    const std::lock_guard hold(gpu->mutex);
    return gpu->memory.allocate(bytes, true);
}

int softgpu_free(void* address) {
    const std::lock_guard hold(gpu->mutex);
    return !address || gpu->memory.release(address) ? 0 : -1;
}

int softgpu_memcpy(void* to, const void* from, size_t bytes) {
    const std::lock_guard hold(gpu->mutex);
    return gpu->copies.carry_out({to, from, bytes}) ? 0 : -1;
}

unsigned long long softgpu_copied_bytes() {
    const std::lock_guard hold(gpu->mutex);
    return gpu->copies.copied_bytes();
}

int hsa_amd_portable_export_dmabuf(const void* address, size_t size, int* fd, uint64_t* offset) {
    if (!gpu || (!gpu->exporter.empty() && gpu->exporter != "hsa")) return 1;
    return (*fd = softgpu::export_pages(address, size, *offset)) < 0;
}

// CUDA's descriptor starts at the range, which a memfd's does only at the allocation's start.
// NOLINTNEXTLINE(readability-identifier-naming)
int cuMemGetHandleForAddressRange(void* handle, uintptr_t address, size_t size, int type,
                                  unsigned long long flags) {
    if (!gpu || gpu->exporter != "cuda" || type != 1 || flags != 0) return 1;
    uint64_t offset = 0;
    const int fd = softgpu::export_pages(reinterpret_cast<void*>(address), size, offset);
    if (fd >= 0 && offset != 0) close(fd);
    *static_cast<int*>(handle) = fd;
    return fd < 0 || offset != 0;
}

}  // extern "C"
