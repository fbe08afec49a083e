// The calls that are looked up by name: the program's, and the vendors' for GPUDirect.
#include "contrib/softgpu/softgpu.h"

#include <unistd.h>

#include "contrib/softgpu/gpu.h"

using softgpu::Gpu;
using Kind = softgpu::Memory::Kind;

extern "C" {

void* softgpu_malloc(size_t bytes) { return Gpu::get().allocate(bytes, Kind::kPlain); }
void* softgpu_malloc_managed(size_t bytes) { return Gpu::get().allocate(bytes, Kind::kManaged); }
void* softgpu_malloc_mapped(size_t bytes) { return Gpu::get().allocate(bytes, Kind::kMapped); }
int softgpu_remap(void* address) { return Gpu::get().remap(address) ? 0 : -1; }
int softgpu_free(void* address) { return Gpu::get().release(address) ? 0 : -1; }

int softgpu_memcpy(void* to, const void* from, size_t bytes) {
    return Gpu::get().copy_unseen({to, from, bytes}) ? 0 : -1;
}

unsigned long long softgpu_copied_bytes() { return Gpu::get().copied_bytes(); }

int hsa_amd_portable_export_dmabuf(const void* address, size_t size, int* fd, uint64_t* offset) {
    return (*fd = Gpu::get().export_pages("hsa", address, size, *offset)) < 0;
}

// It fills in only the type, which follows the structure's size.
int hsa_amd_pointer_info(const void* address, uint32_t* info, void* /*allocate*/,
                         uint32_t* /*agent_count*/, void* /*agents*/) {
    enum Type : uint32_t { kUnknown = 0, kAllocated = 1, kMapped = 6 };
    if (!Gpu::get().is_of("hsa") || info[0] < 2 * sizeof *info) return 1;
    const auto allocation = Gpu::get().find(address);
    info[1] = !allocation ? kUnknown : allocation->kind == Kind::kMapped ? kMapped : kAllocated;
    return 0;
}

int hsa_amd_register_deallocation_callback(void* address, void (*callback)(void*, void*),
                                           void* context) {
    return !Gpu::get().is_of("hsa") ||
           !Gpu::get().watch(address, [=] { callback(address, context); });
}

// NOLINTBEGIN(readability-identifier-naming)
int cuDeviceGet(int* device, int index) {
    *device = index;
    return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
    constexpr int kUsesHostPageTables = 100;
    *value = Gpu::get().is_coherent();
    return attribute != kUsesHostPageTables;
}

// CUDA's descriptor starts at the range, which a memfd's does only at the allocation's start.
int cuMemGetHandleForAddressRange(void* handle, uintptr_t address, size_t size, int type,
                                  unsigned long long flags) {
    if (type != 1 || flags != 0) return 1;
    uint64_t offset = 0;
    const int fd = Gpu::get().export_pages("cuda", reinterpret_cast<void*>(address), size, offset);
    if (fd >= 0 && offset != 0) close(fd);
    *static_cast<int*>(handle) = fd;
    return fd < 0 || offset != 0;
}
// NOLINTEND(readability-identifier-naming)

}  // extern "C"
