#include "btl_openib/gpu/block_copies.h"

#include <algorithm>
#include <cstring>

#include "btl_openib/base/bytes.h"

namespace openib::gpu {
namespace {

using Rows = Accelerator::Rows;

// On average. Wider gaps cost more to read than to skip.
constexpr size_t kWidestGap = 256;
// An array of structures has a series of rows for each field.
constexpr size_t kMostInterleaved = 8;

// `row` is a single one, at no lower address than any before it.
bool extend(Rows& rows, const Rows& row) {
    if (row.length != rows.length) return false;
    const size_t gpu_offset = row.gpu - rows.gpu;
    const size_t host_offset = row.host - rows.host;
    if (rows.count == 1 && gpu_offset >= rows.length) {
        rows.gpu_pitch = gpu_offset;
        rows.host_pitch = host_offset;
    }
    if (gpu_offset != rows.count * rows.gpu_pitch || host_offset != rows.count * rows.host_pitch)
        return false;
    ++rows.count;
    return true;
}

Rows single_row(uintptr_t gpu, std::byte* host, size_t length) {
    return {gpu, length, host, length, length, 1};
}

}  // namespace

void BlockCopies::add(void* to, const void* from, size_t size) {
    if (size == 0) return;
    void* source = const_cast<void*>(from);
    blocks_.push_back({reinterpret_cast<uintptr_t>(to_gpu() ? to : source),
                       static_cast<std::byte*>(to_gpu() ? source : to), size});
}

void BlockCopies::finish() {
    std::ranges::sort(blocks_, {}, &Block::gpu);
    if (blocks_.size() < 2 || !(read_with_gaps() || copy_as_rows())) {
        for (const Block& block : blocks_) {
            auto* gpu = reinterpret_cast<void*>(block.gpu);
            to_gpu() ? accelerator_.copy(gpu, block.host, block.size)
                     : accelerator_.copy(block.host, gpu, block.size);
        }
    }
    blocks_.clear();
}

bool BlockCopies::read_with_gaps() {
    if (to_gpu()) return false;
    const uintptr_t begin = blocks_.front().gpu;
    size_t span = 0;
    size_t allowed = 0;
    for (const Block& block : blocks_) {
        span = std::max(span, block.gpu - begin + block.size);
        allowed += block.size + kWidestGap;
    }
    if (span > allowed) return false;
    Bytes image(span);
    const Rows whole = single_row(begin, image.data(), span);
    if (!accelerator_.copy_rows({&whole, 1}, direction_)) return false;
    for (const Block& block : blocks_)
        std::memcpy(block.host, &image[block.gpu - begin], block.size);
    return true;
}

// The driver takes no negative pitch, so the host's end is a copy in the order of the GPU's.
bool BlockCopies::copy_as_rows() {
    size_t size = 0;
    for (const Block& block : blocks_) size += block.size;
    Bytes ordered(size);
    std::vector<Rows> all;
    std::byte* next = ordered.data();
    for (const Block& block : blocks_) {
        if (to_gpu()) std::memcpy(next, block.host, block.size);
        const Rows row = single_row(block.gpu, next, block.size);
        const auto latest = all.rbegin() + std::min<ptrdiff_t>(std::ssize(all), kMostInterleaved);
        if (std::none_of(all.rbegin(), latest, [&](Rows& rows) { return extend(rows, row); }))
            all.push_back(row);
        next += block.size;
    }
    if (!accelerator_.copy_rows(all, direction_)) return false;
    if (to_gpu()) return true;
    next = ordered.data();
    for (const Block& block : blocks_) {
        std::memcpy(block.host, next, block.size);
        next += block.size;
    }
    return true;
}

}  // namespace openib::gpu
