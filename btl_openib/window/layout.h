// Datatypes as lists of strided runs, and the walk over them. An origin's buffers are read and
// written only by Cursor::gather and Cursor::scatter, or by the engine.
#pragma once

#include <memory>
#include <vector>

#include "btl_openib/base/bytes.h"
#include "btl_openib/gpu/accelerator.h"
#include "btl_openib/window/wire.h"

namespace openib::window {

// `count` blocks of `length` bytes, `stride` apart. Addresses wrap, so an offset may be negative.
struct Run {
    uint64_t address = 0;
    int64_t stride = 0;
    uint64_t length = 0;
    uint64_t count = 0;
};

// One instance of a datatype, in the order of its type map. Constant once built.
struct Layout : std::enable_shared_from_this<Layout> {
    // Adds the next block.
    void append(int64_t offset, uint64_t length);

    std::vector<Run> runs;
    int64_t extent = 0;
    int64_t lowest = INT64_MAX;
    int64_t highest = INT64_MIN;  // one past the last byte
    uint64_t size = 0;
    uint64_t blocks = 0;
    // Set for a buffer on a GPU, which has a layout even if it is contiguous.
    gpu::Accelerator* gpu = nullptr;
};

// The first `size` bytes of a layout repeated from `address`; without a layout they are contiguous.
struct Span {
    uint64_t address = 0;
    uint64_t size = 0;
    const Layout* layout = nullptr;

    // Relative to `address`. `size` must not be 0.
    struct Bounds {
        __int128_t lowest;
        __int128_t highest;
    };
    Bounds bounds() const;

    uint64_t mean_block() const { return layout ? layout->size / layout->blocks : size; }
    bool is_on_gpu() const { return layout && layout->gpu; }
};

// If an origin's buffer is on the GPU, gives it a layout that says so. The caller holds that.
std::shared_ptr<const Layout> mark_if_on_gpu(Span& buffer, gpu::Accelerator& gpu);

// A position in a span. The caller keeps within the span's size, and keeps its layout alive.
class Cursor {
public:
    Cursor() = default;
    explicit Cursor(const Span& span) : run_{span.address, 0, span.size, 1} {
        if (span.layout) enter(span);
    }

    // The next whole blocks within `limit` bytes, or else a part of one block.
    Run take(uint64_t limit);
    // As much of the next block as fits in `limit` bytes.
    Run take_block(uint64_t limit) { return take(std::min(limit, left_in_block())); }
    uint64_t left_in_block() const { return run_.length - used_; }
    void skip(uint64_t size);

    void gather(std::byte* packed, size_t size) {
        if (layout_) return gather_blocks(packed, size);
        copy_short(packed, advance(size), size);
    }

    void scatter(const std::byte* packed, size_t size) {
        if (layout_) return scatter_blocks(packed, size);
        copy_short(advance(size), packed, size);
    }

    const Layout* layout() const { return layout_; }

private:
    void enter(const Span& span);
    void gather_blocks(std::byte* packed, size_t size);
    void scatter_blocks(const std::byte* packed, size_t size);

    void* advance(size_t size) {
        used_ += size;
        return reinterpret_cast<void*>(run_.address + used_ - size);
    }

    Run run_;            // what is left of the current one
    uint64_t used_ = 0;  // of its first block
    const Layout* layout_ = nullptr;
    size_t index_ = 0;
    uint64_t instance_ = 0;  // the address of the current repetition
};

// Cuts the target's side of an operation into accesses that each fit one message.
class Cutter {
public:
    // No cut falls inside `granule` bytes, so that each element is updated in one step.
    Cutter(const Span& target, uint32_t granule)
        : cursor_(target), left_(target.size), granule_(granule) {}

    bool done() const { return left_ == 0; }

    // Sets the size, address and runs of `header`. Its runs and its size take at most `room`
    // bytes, which is at least 256. The runs last until the next call.
    const WireRun* cut(size_t room, AccessHeader& header);

private:
    void fill(size_t limit, size_t room, size_t most_runs, AccessHeader& header);

    Cursor cursor_;
    uint64_t left_;
    uint32_t granule_;
    std::array<WireRun, kMostRuns> runs_;
};

}  // namespace openib::window
