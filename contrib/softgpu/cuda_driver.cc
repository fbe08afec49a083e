// The pretend GPU as libcuda.so.1, with the calls that CUDA builds of Open MPI make. As there, a
// context is current for each thread, and a reset leaves all handles dangling. There is no IPC.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <vector>

#include "contrib/softgpu/gpu.h"

namespace {

using softgpu::Gpu;
using Kind = softgpu::Memory::Kind;
using Stream = softgpu::Copies::Stream;
using Event = Gpu::Mark;

enum Result {
    kSuccess = 0,
    kInvalidValue = 1,
    kOutOfMemory = 2,
    kInvalidContext = 201,
    kNotReady = 600,
    kNotSupported = 801,
};
enum Attribute { kContext = 1, kMemoryType = 2, kBufferId = 7, kIsManaged = 8, kOrdinal = 9 };
constexpr unsigned kDeviceMemory = 2;

// CUDA_MEMCPY2D.
struct Copy2d {
    struct End {
        size_t x;
        size_t y;
        int memory_type;
        void* host_address;
        char* address;
        void* array;
        size_t pitch;

        char* row(size_t index) const { return address + (y + index) * pitch + x; }
    };

    End from;
    End to;
    size_t width;
    size_t height;
};

std::atomic<unsigned long long> copy_calls{0};
std::atomic<bool> was_reset{false};
thread_local std::vector<bool> current_before_push;

// The ids of the allocations from a pool, which belong to no context.
std::set<uint64_t> pooled;
std::mutex pooled_mutex;

bool is_pooled(uint64_t id) {
    const std::lock_guard hold(pooled_mutex);
    return pooled.contains(id);
}

void* context() { return &was_reset; }
Result result_of(bool succeeded) { return succeeded ? kSuccess : kInvalidValue; }

Result destroy_handle() {
    if (!was_reset) return kSuccess;
    fputs("softgpu: a handle was used after the GPU was reset\n", stderr);
    abort();
}

Result progress_at(Event event) {
    const Gpu::Progress progress = Gpu::get().progress_at(event);
    return progress == Gpu::Progress::kBusy ? kNotReady
                                            : result_of(progress == Gpu::Progress::kDone);
}

Result wait_for(Event event) {
    Result result = kNotReady;
    while (result == kNotReady) result = progress_at(event);
    return result;
}

// Gives zeros for the host's memory.
Result describe(void* value, Attribute attribute, const void* address) {
    const auto found = Gpu::get().find(address);
    switch (attribute) {
        case kContext:
            *static_cast<void**>(value) = found && !is_pooled(found->id) ? context() : nullptr;
            return kSuccess;
        case kMemoryType:
            *static_cast<unsigned*>(value) = found ? kDeviceMemory : 0;
            return kSuccess;
        case kBufferId:
            *static_cast<uint64_t*>(value) = found ? found->id : 0;
            return kSuccess;
        case kIsManaged:
            *static_cast<unsigned*>(value) = found && found->kind == Kind::kManaged;
            return kSuccess;
        case kOrdinal:
            *static_cast<int*>(value) = 0;
            return kSuccess;
    }
    return kInvalidValue;
}

template <class Value>
Result give(Value* to, Value value) {
    *to = value;
    return kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

Result cuInit(unsigned /*flags*/) { return kSuccess; }
Result cuDeviceGetCount(int* count) { return give(count, 1); }
Result cuDeviceCanAccessPeer(int* can, int /*one*/, int /*other*/) { return give(can, 0); }
Result cuDeviceGetPCIBusId() { return kNotSupported; }
Result cuDevicePrimaryCtxRetain(void** result, int /*device*/) { return give(result, context()); }
Result cuDevicePrimaryCtxReset_v2(int /*device*/) { return was_reset = true, kSuccess; }

Result cuCtxGetCurrent(void** result) {
    return give(result, Gpu::is_current ? context() : nullptr);
}
Result cuCtxSetCurrent(void* wanted) { return give(&Gpu::is_current, wanted != nullptr); }
Result cuCtxGetDevice(int* device) { return Gpu::is_current ? give(device, 0) : kInvalidContext; }

Result cuCtxPushCurrent_v2(void* wanted) {
    if (!wanted) return kInvalidValue;
    current_before_push.push_back(Gpu::is_current);
    return cuCtxSetCurrent(wanted);
}

Result cuCtxPopCurrent_v2(void** popped) {
    cuCtxGetCurrent(popped);
    Gpu::is_current = !current_before_push.empty() && current_before_push.back();
    if (!current_before_push.empty()) current_before_push.pop_back();
    return kSuccess;
}

Result cuPointerGetAttribute(void* value, Attribute attribute, const void* address) {
    return Gpu::get().find(address) ? describe(value, attribute, address) : kInvalidValue;
}

Result cuPointerGetAttributes(unsigned count, const Attribute* attributes, void** values,
                              const void* address) {
    for (unsigned i = 0; i < count; ++i) {
        if (describe(values[i], attributes[i], address) != kSuccess) return kInvalidValue;
    }
    return kSuccess;
}

Result cuPointerSetAttribute(const void* /*value*/, int /*attribute*/, const void* address) {
    return result_of(Gpu::get().find(address).has_value());
}

Result cuMemAlloc_v2(void** address, size_t size) {
    if (!Gpu::is_current) return kInvalidContext;
    return (*address = Gpu::get().allocate(size, Kind::kPlain)) ? kSuccess : kOutOfMemory;
}

Result cuMemAllocAsync(void** address, size_t size, Stream* /*stream*/) {
    const Result result = cuMemAlloc_v2(address, size);
    const std::lock_guard hold(pooled_mutex);
    if (const auto found = Gpu::get().find(*address)) pooled.insert(found->id);
    return result;
}

Result cuMemFree_v2(void* address) { return result_of(Gpu::get().release(address)); }

Result cuMemGetAddressRange_v2(uintptr_t* base, size_t* size, const void* address) {
    if (!Gpu::is_current) return kInvalidContext;
    const auto found = Gpu::get().find(address);
    if (!found) return kInvalidValue;
    *base = found->begin;
    return give(size, found->size);
}

Result cuMemHostRegister_v2(void* address, size_t size, unsigned /*flags*/) {
    return Gpu::is_current ? result_of(Gpu::get().pin(address, size)) : kInvalidContext;
}

Result cuMemHostUnregister(void* address) {
    return result_of(!was_reset && Gpu::get().unpin(address));
}

Result cuMemcpy(void* to, const void* from, size_t size) {
    return Gpu::is_current ? result_of(Gpu::get().copy({to, from, size})) : kInvalidContext;
}

Result cuMemcpyAsync(void* to, const void* from, size_t size, Stream* stream) {
    ++copy_calls;
    if (!stream) return cuMemcpy(to, from, size);
    return result_of(Gpu::get().start_copy(*stream, {to, from, size}));
}

Result cuMemcpy2DAsync_v2(const Copy2d* copy, Stream* stream) {
    constexpr int kUnifiedAddress = 4;
    ++copy_calls;
    for (const Copy2d::End& end : {copy->from, copy->to}) {
        if (end.memory_type != kUnifiedAddress || end.pitch < copy->width) return kInvalidValue;
    }
    for (size_t row = 0; row < copy->height; ++row) {
        if (!Gpu::get().start_copy(*stream, {copy->to.row(row), copy->from.row(row), copy->width}))
            return kInvalidValue;
    }
    return kSuccess;
}

// For the tests: how many asynchronous copies have been asked for.
unsigned long long softgpu_cuda_copy_calls() { return copy_calls; }

Result cuStreamCreate(Stream** stream, unsigned /*flags*/) {
    if (!Gpu::is_current) return kInvalidContext;
    return (*stream = Gpu::get().new_stream()) ? kSuccess : kOutOfMemory;
}

Result cuStreamSynchronize(Stream* stream) {
    return stream ? wait_for(Gpu::get().mark(*stream)) : kSuccess;
}
Result cuStreamDestroy_v2(Stream* /*stream*/) { return destroy_handle(); }

Result cuEventCreate(Event** event, unsigned /*flags*/) {
    return Gpu::is_current ? give(event, new Event) : kInvalidContext;
}

Result cuEventRecord(Event* event, Stream* stream) {
    return give(event, stream ? Gpu::get().mark(*stream) : Event());
}
Result cuEventQuery(Event* event) { return progress_at(*event); }
Result cuEventSynchronize(Event* event) { return wait_for(*event); }

Result cuEventDestroy_v2(Event* event) {
    delete event;
    return destroy_handle();
}

Result cuStreamWaitEvent() { return kNotSupported; }
Result cuIpcGetEventHandle() { return kNotSupported; }
Result cuIpcOpenEventHandle() { return kNotSupported; }
Result cuIpcGetMemHandle() { return kNotSupported; }
Result cuIpcOpenMemHandle() { return kNotSupported; }
Result cuIpcCloseMemHandle() { return kNotSupported; }

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
