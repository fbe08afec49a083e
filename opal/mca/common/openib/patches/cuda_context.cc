#include "opal/mca/common/openib/patches/cuda_context.h"

#include "opal/mca/common/openib/compat.h"

#if OMPI_MAJOR_VERSION > 4

#include <array>

#include "opal/mca/common/openib/driver_call.h"

namespace openib::patches {
namespace {

struct Driver {
    DriverCall<void**> get_current{"cuCtxGetCurrent"};
    DriverCall<void*> push_current{"cuCtxPushCurrent_v2"};
    DriverCall<int*, int> get_device{"cuDeviceGet"};
    DriverCall<void**, int> retain_primary{"cuDevicePrimaryCtxRetain"};
    DriverCall<unsigned, const int*, void**, const void*> describe{"cuPointerGetAttributes"};
};

// First used once Open MPI has loaded its accelerator, and with that the driver.
const Driver& driver() {
    static const Driver calls;
    return calls;
}

void* current_context() {
    void* context = nullptr;
    return driver().get_current(&context) ? context : nullptr;
}

std::optional<int> gpu_of_memory_without_context(const void* address) {
    enum { kContext = 1, kMemoryType = 2, kDeviceOrdinal = 9 };
    constexpr unsigned kDeviceMemory = 2;
    void* context = nullptr;
    unsigned type = 0;
    int gpu = 0;
    const std::array<int, 3> attributes{kContext, kMemoryType, kDeviceOrdinal};
    std::array<void*, 3> values{&context, &type, &gpu};
    if (!driver().describe(values.size(), attributes.data(), values.data(), address) || context ||
        type != kDeviceMemory)
        return std::nullopt;
    return gpu;
}

void enter_primary_context(int gpu) {
    int device = 0;
    void* context = nullptr;
    if (driver().get_device(&device, gpu) && driver().retain_primary(&context, device))
        driver().push_current(context);
}

opal_accelerator_base_module_check_addr_fn_t check_by_open_mpi;

// Open MPI pushes the memory's context, which fails, and pops all the same.
int check_address(const void* address, int* gpu, uint64_t* flags) {
    void* const before = current_context();
    const int on_gpu = check_by_open_mpi(address, gpu, flags);
    if (on_gpu <= 0) return on_gpu;
    void* const after = current_context();
    if (before && after != before) {
        driver().push_current(before);
    } else if (const auto owner = after ? std::nullopt : gpu_of_memory_without_context(address)) {
        enter_primary_context(*gpu = *owner);
    }
    return on_gpu;
}

}  // namespace

// A later session may select the accelerator afresh.
void keep_cuda_context() {
    const char* name = opal_accelerator_base_selected_component.base_version.mca_component_name;
    if (std::string_view(name) == "cuda" && opal_accelerator.check_addr != check_address)
        check_by_open_mpi = std::exchange(opal_accelerator.check_addr, check_address);
}

bool belongs_to_no_cuda_context(const void* address) {
    return gpu_of_memory_without_context(address).has_value();
}

}  // namespace openib::patches

#endif
