#include "opal/mca/common/openib/cuda_rows.h"

#include <algorithm>
#include <utility>

namespace openib {

// CUDA_MEMCPY2D.
struct CudaRows::Copy2d {
    struct End {
        static constexpr int kUnifiedAddress = 4;

        size_t x = 0;
        size_t y = 0;
        int memory_type = kUnifiedAddress;
        void* host_address = nullptr;
        uintptr_t address = 0;
        void* array = nullptr;
        size_t pitch = 0;
    };

    End from;
    End to;
    size_t width;
    size_t height;
};

bool CudaRows::copy(std::span<const gpu::Accelerator::Rows> all,
                    gpu::Accelerator::Direction direction) {
    if (!lie_in_allocations(all)) return false;
    std::call_once(created_, [this] {
        if (!create_stream_(&stream_, 0)) stream_ = nullptr;
    });
    if (!stream_) return false;
    const bool started =
        std::ranges::all_of(all, [&](const auto& rows) { return start(rows, direction); });
    return await_stream_(stream_) && started;
}

// The driver judges a copy by its first byte, and a datatype can have blocks anywhere.
bool CudaRows::lie_in_allocations(std::span<const gpu::Accelerator::Rows> all) const {
    uintptr_t begin = 0;
    size_t size = 0;
    return std::ranges::all_of(all, [&](const gpu::Accelerator::Rows& rows) {
        if (rows.gpu - begin >= size && !find_allocation_(&begin, &size, rows.gpu)) return false;
        return rows.gpu - begin + (rows.count - 1) * rows.gpu_pitch + rows.length <= size;
    });
}

bool CudaRows::start(const gpu::Accelerator::Rows& rows,
                     gpu::Accelerator::Direction direction) const {
    Copy2d copy{{.address = rows.gpu, .pitch = rows.gpu_pitch},
                {.address = reinterpret_cast<uintptr_t>(rows.host), .pitch = rows.host_pitch},
                rows.length,
                rows.count};
    if (direction == gpu::Accelerator::Direction::kToGpu) std::swap(copy.from, copy.to);
    return rows.count == 1 ? start_1d_(copy.to.address, copy.from.address, rows.length, stream_)
                           : start_2d_(&copy, stream_);
}

}  // namespace openib
