#include "opal/mca/common/openib/gpu_vendors.h"

#include <mutex>
#include <set>

#include "btl_openib/gpu/kernel_support.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/patches/cuda_context.h"

#if OMPI_MAJOR_VERSION > 4

namespace openib {
namespace {

// HSA keeps a callback until its allocation is freed, which can be after MPI has ended.
struct WatchedAllocations {
    std::mutex mutex;
    std::set<uintptr_t> begins;
    gpu::Accelerator::FreeListener listener;
};

WatchedAllocations& watched_allocations() {
    static auto* const watched = new WatchedAllocations;
    return *watched;
}

void before_hsa_free(void* address, void* /*context*/) {
    WatchedAllocations& watched = watched_allocations();
    const auto begin = reinterpret_cast<uintptr_t>(address);
    const std::lock_guard hold(watched.mutex);
    watched.begins.erase(begin);
    if (watched.listener) watched.listener(begin);
}

}  // namespace

// The start of hsa_amd_pointer_info_t. HSA fills in no more than `size` bytes.
struct GpuVendors::HsaPointerInfo {
    enum Type : uint32_t { kUnknown = 0, kAllocated = 1 };

    uint32_t size = sizeof(HsaPointerInfo);
    Type type = kUnknown;
};

GpuVendors::GpuVendors(std::string_view component, const std::string& kernel_config)
    : is_cuda_(component == "cuda"),
      is_rocm_(component == "rocm"),
      hsa_may_export_(!is_cuda_ && hsa_export_.function &&
                      gpu::kernel_has_peer_dmabuf(kernel_config)) {}

// For memory from hipMemMap, older versions of HSA say "unknown" and newer ones have a type.
bool GpuVendors::is_remappable(const void* address) const {
    if (is_cuda_) return patches::belongs_to_no_cuda_context(address);
    HsaPointerInfo info;
    if (!hsa_describe_(address, &info, nullptr, nullptr, nullptr) ||
        info.type == HsaPointerInfo::kUnknown)
        return is_rocm_;
    return info.type != HsaPointerInfo::kAllocated;
}

std::optional<Dmabuf> GpuVendors::export_dmabuf(uintptr_t begin, size_t size) const {
    constexpr int kCudaDmabufHandle = 1;
    Dmabuf result{-1, 0};
    if (!is_rocm_ && cuda_export_(&result.fd, begin, size, kCudaDmabufHandle, 0)) return result;
    if (hsa_may_export_ &&
        hsa_export_(reinterpret_cast<void*>(begin), size, &result.fd, &result.offset))
        return result;
    return std::nullopt;
}

// A GPU can use the processor's own page tables only over such a link.
bool GpuVendors::is_coherent(int gpu) const {
    constexpr int kUsesHostPageTables = 100;
    int device = 0;
    int uses = 0;
    return !is_rocm_ && cuda_device_(&device, gpu) &&
           cuda_device_attribute_(&uses, kUsesHostPageTables, device) && uses != 0;
}

// accelerator/cuda would give this thread a context, and complain of a free between its calls.
std::optional<bool> GpuVendors::is_live(const Allocation& allocation) const {
    constexpr int kBufferId = 7;
    if (!is_cuda_) return std::nullopt;
    uint64_t id = 0;
    return cuda_pointer_attribute_(&id, kBufferId, allocation.begin) && id == allocation.id;
}

bool GpuVendors::watch(const Allocation& allocation) const {
    if (is_cuda_) return false;
    WatchedAllocations& watched = watched_allocations();
    const std::lock_guard hold(watched.mutex);
    if (watched.begins.contains(allocation.begin)) return true;
    if (!hsa_watch_(reinterpret_cast<void*>(allocation.begin), before_hsa_free, nullptr))
        return false;
    watched.begins.insert(allocation.begin);
    return true;
}

void GpuVendors::set_free_listener(const gpu::Accelerator::FreeListener& listener) {
    WatchedAllocations& watched = watched_allocations();
    const std::lock_guard hold(watched.mutex);
    watched.listener = listener;
}

}  // namespace openib

#endif
