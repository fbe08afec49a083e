// Strided copies, which Open MPI's accelerator interface lacks, from the CUDA library that the
// process has loaded.
#pragma once

#include <mutex>

#include "btl_openib/gpu/accelerator.h"
#include "opal/mca/common/openib/driver_call.h"

namespace openib {

class CudaRows {
public:
    // As gpu::Accelerator::copy_rows, on a thread that has a context. Thread safe.
    bool copy(std::span<const gpu::Accelerator::Rows> all, gpu::Accelerator::Direction direction);

private:
    struct Copy2d;

    bool lie_in_allocations(std::span<const gpu::Accelerator::Rows> all) const;
    bool start(const gpu::Accelerator::Rows& rows, gpu::Accelerator::Direction direction) const;

    const DriverCall<uintptr_t*, size_t*, uintptr_t> find_allocation_{"cuMemGetAddressRange_v2"};
    const DriverCall<void**, unsigned> create_stream_{"cuStreamCreate"};
    const DriverCall<uintptr_t, uintptr_t, size_t, void*> start_1d_{"cuMemcpyAsync"};
    const DriverCall<const Copy2d*, void*> start_2d_{"cuMemcpy2DAsync_v2"};
    const DriverCall<void*> await_stream_{"cuStreamSynchronize"};
    std::once_flag created_;
    // Not the default one, which would wait for the program's kernels. It is never destroyed, since
    // the program may reset its GPU.
    void* stream_ = nullptr;
};

}  // namespace openib
