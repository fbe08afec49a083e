#include "btl_openib/window/exposure.h"

#include <mutex>

#include "btl_openib/base/bytes.h"
#include "btl_openib/gpu/block_copies.h"

namespace openib::window {
namespace {

// Calls visit(address, offset in the packed bytes, length).
template <class Visit>
void visit_blocks(std::span<const WireRun> runs, Visit visit) {
    size_t offset = 0;
    for (const WireRun& run : runs) {
        uint64_t address = run.address;
        const size_t length = run.length;
        for (uint32_t left = run.count; left != 0; --left, address += run.stride, offset += length)
            visit(address, offset, length);
    }
}

}  // namespace

bool Exposure::apply(const Access& access, std::byte* fetched) {
    const AccessHeader& header = access.header;
    const std::lock_guard hold(state.update);
    if (gpu_) [[unlikely]]
        return apply_on_gpu(access, fetched);
    if (header.runs != 0) {
        const auto in_range = [this](const WireRun& run) { return holds(run); };
        if (!std::all_of(access.runs, access.runs + header.runs, in_range)) return false;
        apply_to_runs(access, fetched);
        return true;
    }
    if (!holds(header.address, header.size)) return false;
    std::byte* memory = at(header.address);
    if (header.fetches()) copy_short(fetched, memory, header.size);
    kernel_of(header.op(), header.element)(memory, access.operand, header.size);
    return true;
}

void Exposure::apply_to_runs(const Access& access, std::byte* fetched) const {
    const AccessHeader& header = access.header;
    const std::span runs(access.runs, header.runs);
    const auto gather = [&](std::byte* packed) {
        visit_blocks(runs, [&](uint64_t address, size_t offset, size_t length) {
            copy_short(packed + offset, at(address), length);
        });
    };
    const auto combine = [&](Kernel kernel, const std::byte* packed) {
        visit_blocks(runs, [&](uint64_t address, size_t offset, size_t length) {
            kernel(at(address), packed + offset, length);
        });
    };
    if (header.fetches()) gather(fetched);
    if (header.op() == Op::kNoOp) return;

    const Kernel kernel = kernel_of(header.op(), header.element);
    const uint32_t element = size_of(header.element);
    if (std::ranges::all_of(runs, [&](const WireRun& run) { return run.length % element == 0; }))
        return combine(kernel, access.operand);
    // An element with a hole, as MPI_SHORT_INT has, lies in two blocks.
    Bytes packed(header.size);
    gather(packed.data());
    kernel(packed.data(), access.operand, packed.size());
    combine(kernel_of(Op::kReplace, Element::kOpaque), packed.data());
}

// The bytes come to the host, are combined there, and go back.
bool Exposure::apply_on_gpu(const Access& access, std::byte* fetched) const {
    const AccessHeader& header = access.header;
    const WireRun whole{header.address, 0, header.size, 1};
    const auto runs = header.runs != 0 ? std::span(access.runs, header.runs) : std::span(&whole, 1);
    if (!std::ranges::all_of(runs, [this](const WireRun& run) { return holds(run); })) return false;

    Bytes packed(header.size);
    if (header.fetches() || header.op() != Op::kReplace) {
        gpu::BlockCopies reads(*gpu_, gpu::Accelerator::Direction::kToHost);
        visit_blocks(runs, [&](uint64_t address, size_t offset, size_t length) {
            reads.add(packed.data() + offset, at(address), length);
        });
        reads.finish();
    }
    if (header.fetches()) copy_bytes(packed, fetched);
    if (header.op() == Op::kNoOp) return true;
    kernel_of(header.op(), header.element)(packed.data(), access.operand, packed.size());
    gpu::BlockCopies writes(*gpu_, gpu::Accelerator::Direction::kToGpu);
    visit_blocks(runs, [&](uint64_t address, size_t offset, size_t length) {
        writes.add(at(address), packed.data() + offset, length);
    });
    writes.finish();
    return true;
}

void Exposure::use_gpu(gpu::Accelerator& gpu) {
    const std::lock_guard hold(state.update);
    gpu_ = &gpu;
}

bool Exposure::copy(bool put, uint64_t address, void* local, uint64_t size,
                    gpu::Accelerator* local_gpu) const {
    if (!holds(address, size)) return false;
    void* to = put ? at(address) : local;
    const void* from = put ? local : at(address);
    if (gpu::Accelerator* gpu = local_gpu ? local_gpu : gpu_) [[unlikely]] {
        gpu->copy(to, from, size);
    } else {
        std::memmove(to, from, size);
    }
    return true;
}

bool Exposure::holds(const WireRun& run) const {
    const __int128_t last = run.address + __int128_t{run.stride} * (run.count - 1);
    const __int128_t lowest = std::min<__int128_t>(run.address, last);
    const __int128_t highest = std::max<__int128_t>(run.address, last) + run.length;
    if (lowest < 0 || highest > UINT64_MAX) return false;
    if (holds(lowest, highest - lowest)) return true;
    // The blocks may lie in different regions.
    bool all = dynamic_;
    visit_blocks({&run, 1}, [&](uint64_t address, size_t /*offset*/, size_t length) {
        all = all && is_attached(address, length);
    });
    return all;
}

// Regions that touch count as one.
bool Exposure::is_attached(uint64_t address, uint64_t size) const {
    auto region = attached_.upper_bound(address);
    if (region == attached_.begin() || size > UINT64_MAX - address) return false;
    uint64_t end = (--region)->first;
    for (; region != attached_.end() && region->first == end; ++region) {
        end += region->second;
        if (end >= address + size) return true;
    }
    return false;
}

bool Exposure::attach(Range region) {
    const std::lock_guard hold(state.update);
    if (region.size == 0) {
        empty_regions_.insert(region.address);
        return true;
    }
    if (region.size > UINT64_MAX - region.address) return false;
    const auto after = attached_.lower_bound(region.address + region.size);
    if (after != attached_.begin()) {
        const auto& [address, size] = *std::prev(after);
        if (address + size > region.address) return false;
    }
    attached_.emplace_hint(after, region.address, region.size);
    return true;
}

bool Exposure::detach(uint64_t address) {
    const std::lock_guard hold(state.update);
    const auto empty = empty_regions_.find(address);
    if (empty == empty_regions_.end()) return attached_.erase(address) != 0;
    empty_regions_.erase(empty);
    return true;
}

std::optional<Exposure::Range> Exposure::region_of(Range range) {
    const std::lock_guard hold(state.update);
    const auto after = attached_.upper_bound(range.address);
    if (after == attached_.begin()) return std::nullopt;
    const auto& [address, size] = *std::prev(after);
    const uint64_t offset = range.address - address;
    if (offset >= size || range.size > size - offset) return std::nullopt;
    return Range{address, size};
}

}  // namespace openib::window
