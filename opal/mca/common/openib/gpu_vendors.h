// What GPUDirect needs and Open MPI's accelerator interface lacks, from the CUDA or HSA library
// that the process has loaded. Both may be there, since other transports link them.
#pragma once

#include "btl_openib/gpu/accelerator.h"
#include "opal/mca/common/openib/driver_call.h"

namespace openib {

// Thread safe. Those functions that gpu::Accelerator has too are described there.
class GpuVendors {
public:
    // `component` is the name of Open MPI's accelerator.
    GpuVendors(std::string_view component, const std::string& kernel_config);

    // Whether other pages can be put behind this address with no change of its allocation's id.
    bool is_remappable(const void* address) const;
    std::optional<Dmabuf> export_dmabuf(uintptr_t begin, size_t size) const;
    bool is_coherent(int gpu) const;
    // Nothing if only Open MPI can tell.
    std::optional<bool> is_live(const Allocation& allocation) const;
    bool watch(const Allocation& allocation) const;
    static void set_free_listener(const gpu::Accelerator::FreeListener& listener);

private:
    struct HsaPointerInfo;

    const bool is_cuda_;
    const bool is_rocm_;
    const DriverCall<void*, uintptr_t, size_t, int, unsigned long long> cuda_export_{
        "cuMemGetHandleForAddressRange"};
    const DriverCall<int*, int> cuda_device_{"cuDeviceGet"};
    const DriverCall<int*, int, int> cuda_device_attribute_{"cuDeviceGetAttribute"};
    const DriverCall<void*, int, uintptr_t> cuda_pointer_attribute_{"cuPointerGetAttribute"};
    const DriverCall<const void*, size_t, int*, uint64_t*> hsa_export_{
        "hsa_amd_portable_export_dmabuf"};
    const DriverCall<const void*, HsaPointerInfo*, void*, void*, void*> hsa_describe_{
        "hsa_amd_pointer_info"};
    const DriverCall<void*, void (*)(void*, void*), void*> hsa_watch_{
        "hsa_amd_register_deallocation_callback"};
    const bool hsa_may_export_;
};

}  // namespace openib
