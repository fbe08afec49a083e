// The calls that are looked up by name: the program's, and the vendors' for a dma-buf.
#include "contrib/softgpu/softgpu.h"

#include <unistd.h>

#include "contrib/softgpu/gpu.h"

using softgpu::Gpu;

extern "C" {

void* softgpu_malloc(size_t bytes) { return Gpu::get().allocate(bytes, false); }
void* softgpu_malloc_managed(size_t bytes) { return Gpu::get().allocate(bytes, true); }
int softgpu_free(void* address) { return Gpu::get().release(address) ? 0 : -1; }

int softgpu_memcpy(void* to, const void* from, size_t bytes) {
    return Gpu::get().copy_unseen({to, from, bytes}) ? 0 : -1;
}

unsigned long long softgpu_copied_bytes() { return Gpu::get().copied_bytes(); }

int hsa_amd_portable_export_dmabuf(const void* address, size_t size, int* fd, uint64_t* offset) {
    return (*fd = Gpu::get().export_pages("hsa", address, size, *offset)) < 0;
}

// CUDA's descriptor starts at the range, which a memfd's does only at the allocation's start.
// NOLINTNEXTLINE(readability-identifier-naming)
int cuMemGetHandleForAddressRange(void* handle, uintptr_t address, size_t size, int type,
                                  unsigned long long flags) {
    if (type != 1 || flags != 0) return 1;
    uint64_t offset = 0;
    const int fd = Gpu::get().export_pages("cuda", reinterpret_cast<void*>(address), size, offset);
    if (fd >= 0 && offset != 0) close(fd);
    *static_cast<int*>(handle) = fd;
    return fd < 0 || offset != 0;
}

}  // extern "C"
