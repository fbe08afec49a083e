// Copies of many small blocks between the host and a GPU, in few calls of the driver: each call
// costs as much as moving tens of kilobytes.
#pragma once

#include <vector>

#include "btl_openib/gpu/accelerator.h"

namespace openib::gpu {

class BlockCopies {
public:
    BlockCopies(Accelerator& accelerator, Accelerator::Direction direction)
        : accelerator_(accelerator), direction_(direction) {}

    // The end that is not in host memory for sure may be in either kind. Destinations must not
    // overlap.
    void add(void* to, const void* from, size_t size);
    // Returns when all have arrived. It may read between the GPU's blocks, but never writes there.
    void finish();

private:
    struct Block {
        uintptr_t gpu;
        std::byte* host;
        size_t size;
    };

    bool to_gpu() const { return direction_ == Accelerator::Direction::kToGpu; }
    bool read_with_gaps();
    bool copy_as_rows();

    Accelerator& accelerator_;
    const Accelerator::Direction direction_;
    std::vector<Block> blocks_;
};

}  // namespace openib::gpu
