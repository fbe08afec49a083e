// One rank's part of a window, as this process sees it: its own, or a neighbour's in shared memory.
// The processor reads and writes a window only here, and only after checking the range.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "btl_openib/gpu/accelerator.h"
#include "btl_openib/window/rank_state.h"
#include "btl_openib/window/wire.h"

namespace openib::window {

// Thread safe.
class Exposure {
public:
    struct Range {
        uint64_t address;
        uint64_t size;
    };

    Exposure(void* base, uint64_t size, RankState& state)
        : state(state), base_(reinterpret_cast<uintptr_t>(base)), size_(size) {}
    // A dynamic window.
    explicit Exposure(RankState& state) : state(state), dynamic_(true) {}

    // False, with nothing done, if a byte is out of range. `fetched` gets the old bytes if the
    // access fetches. The access must be well formed, but may be of any size if it has no runs.
    bool apply(const Access& access, std::byte* fetched);

    // A put or get of contiguous bytes, which need not be atomic. Not for a dynamic window.
    bool copy(bool put, uint64_t address, void* local, uint64_t size,
              gpu::Accelerator* local_gpu = nullptr) const;

    // False if it overlaps an attached region.
    bool attach(Range region);
    // False if no region starts there.
    bool detach(uint64_t address);
    // The attached region that holds all of `range`.
    std::optional<Range> region_of(Range range);

    // From now on some of the memory may be on this GPU, and only its copies touch any.
    void use_gpu(gpu::Accelerator& gpu);

    bool uses_gpu() const { return gpu_; }
    bool dynamic() const { return dynamic_; }

    RankState& state;

private:
    bool holds(uint64_t address, uint64_t size) const {
        return dynamic_ ? is_attached(address, size) : address <= size_ && size <= size_ - address;
    }
    bool holds(const WireRun& run) const;
    bool is_attached(uint64_t address, uint64_t size) const;
    void apply_to_runs(const Access& access, std::byte* fetched) const;
    bool apply_on_gpu(const Access& access, std::byte* fetched) const;

    std::byte* at(uint64_t address) const { return reinterpret_cast<std::byte*>(base_ + address); }

    uint64_t base_ = 0;
    uint64_t size_ = 0;
    bool dynamic_ = false;
    gpu::Accelerator* gpu_ = nullptr;
    std::map<uint64_t, uint64_t> attached_;  // sizes by address, under state.update
    std::multiset<uint64_t> empty_regions_;
};

}  // namespace openib::window
