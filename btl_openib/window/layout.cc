#include "btl_openib/window/layout.h"

#include <utility>

#include "btl_openib/gpu/block_copies.h"

namespace openib::window {
namespace {

template <class Copy>
void for_each_block(Cursor& cursor, size_t size, Copy copy) {
    for (size_t at = 0; at < size;) {
        Run run = cursor.take(size - at);
        for (; run.count != 0; --run.count, run.address += run.stride, at += run.length)
            copy(reinterpret_cast<std::byte*>(run.address), at, run.length);
    }
}

// Only from MPI_BOTTOM may one datatype span several variables, and so both kinds of memory.
bool has_bytes_on(gpu::Accelerator& gpu, const Span& buffer) {
    const auto holds = [&](uint64_t address) {
        return gpu.holds(reinterpret_cast<void*>(address));
    };
    if (buffer.address != 0 || !buffer.layout)
        return holds(buffer.address + static_cast<uint64_t>(buffer.bounds().lowest));
    uint64_t host_page = UINT64_MAX;
    for (const Run& run : buffer.layout->runs) {
        for (uint64_t index = 0; index < run.count; ++index) {
            const uint64_t block = run.address + index * run.stride;
            const uint64_t page = block / page_size();
            if (std::exchange(host_page, page) != page && holds(block)) return true;
        }
    }
    return false;
}

}  // namespace

void Layout::append(int64_t offset, uint64_t length) {
    if (length == 0) return;
    lowest = std::min(lowest, offset);
    highest = std::max(highest, static_cast<int64_t>(offset + length));
    size += length;
    const auto address = static_cast<uint64_t>(offset);
    Run* last = runs.empty() ? nullptr : &runs.back();
    if (last && last->count == 1 && last->address + last->length == address) {
        last->length += length;
        return;
    }
    ++blocks;
    if (last && last->length == length) {
        if (last->count == 1) last->stride = static_cast<int64_t>(address - last->address);
        if (last->address + last->count * last->stride == address) {
            ++last->count;
            return;
        }
    }
    runs.push_back({address, 0, length, 1});
}

Span::Bounds Span::bounds() const {
    if (!layout) return {0, size};
    const __int128_t last = __int128_t{(size - 1) / layout->size} * layout->extent;
    return {layout->lowest + std::min<__int128_t>(last, 0),
            layout->highest + std::max<__int128_t>(last, 0)};
}

std::shared_ptr<const Layout> mark_if_on_gpu(Span& buffer, gpu::Accelerator& gpu) {
    if (buffer.size == 0 || !has_bytes_on(gpu, buffer)) return nullptr;
    const auto layout = std::make_shared<Layout>(buffer.layout ? *buffer.layout : Layout());
    if (!buffer.layout) {
        layout->append(0, buffer.size);
        layout->extent = layout->highest;
    }
    layout->gpu = &gpu;
    buffer.layout = layout.get();
    return layout;
}

void Cursor::enter(const Span& span) {
    layout_ = span.layout;
    instance_ = span.address;
    run_ = layout_->runs.front();
    run_.address += instance_;
    // The repetitions of a single block are one run, which outlasts the span.
    if (layout_->blocks == 1) {
        run_.stride = layout_->extent;
        run_.count = span.size / run_.length + 1;
    }
}

Run Cursor::take(uint64_t limit) {
    Run taken = run_;
    uint64_t finished = 0;
    if (used_ != 0 || limit < run_.length) {
        taken = {run_.address + used_, 0, std::min(limit, left_in_block()), 1};
        used_ += taken.length;
        if (used_ != run_.length) return taken;
        used_ = 0;
        finished = 1;
    } else {
        if (run_.count * run_.length > limit) taken.count = limit / run_.length;
        finished = taken.count;
    }
    run_.address += finished * run_.stride;
    run_.count -= finished;
    if (run_.count == 0 && layout_) {
        if (++index_ == layout_->runs.size()) {
            index_ = 0;
            instance_ += layout_->extent;
        }
        run_ = layout_->runs[index_];
        run_.address += instance_;
    }
    return taken;
}

void Cursor::skip(uint64_t size) {
    while (size != 0) {
        const Run run = take(size);
        size -= run.length * run.count;
    }
}

void Cursor::gather_blocks(std::byte* packed, size_t size) {
    if (layout_->gpu) {
        gpu::BlockCopies copies(*layout_->gpu, gpu::Accelerator::Direction::kToHost);
        for_each_block(*this, size, [&](const std::byte* block, size_t at, size_t length) {
            copies.add(packed + at, block, length);
        });
        return copies.finish();
    }
    for_each_block(*this, size, [packed](const std::byte* block, size_t at, size_t length) {
        copy_short(packed + at, block, length);
    });
}

void Cursor::scatter_blocks(const std::byte* packed, size_t size) {
    if (layout_->gpu) {
        gpu::BlockCopies copies(*layout_->gpu, gpu::Accelerator::Direction::kToGpu);
        for_each_block(*this, size, [&](std::byte* block, size_t at, size_t length) {
            copies.add(block, packed + at, length);
        });
        return copies.finish();
    }
    for_each_block(*this, size, [packed](std::byte* block, size_t at, size_t length) {
        copy_short(block, packed + at, length);
    });
}

const WireRun* Cutter::cut(size_t room, AccessHeader& header) {
    if (!cursor_.layout()) {
        const Run run = cursor_.take(left_ <= room ? left_ : room - room % granule_);
        header.runs = 0;
        header.size = run.length;
        header.address = run.address;
    } else {
        // Stopping earlier can end inside a block, for which one run is kept in hand.
        const Cursor start = cursor_;
        fill(left_, room - sizeof(WireRun), kMostRuns - 1, header);
        if (header.size != left_ && header.size % granule_ != 0 && header.size > granule_) {
            cursor_ = start;
            fill(header.size - header.size % granule_, SIZE_MAX, kMostRuns, header);
        }
    }
    left_ -= header.size;
    return runs_.data();
}

void Cutter::fill(size_t limit, size_t room, size_t most_runs, AccessHeader& header) {
    size_t size = 0;
    size_t count = 0;
    while (size < limit && count < most_runs && room >= sizeof(WireRun) + granule_) {
        room -= sizeof(WireRun);
        const Run run = cursor_.take(limit - size <= room ? limit - size : room - room % granule_);
        runs_[count++] = {run.address, run.stride, static_cast<uint32_t>(run.length),
                          static_cast<uint32_t>(run.count)};
        size += run.length * run.count;
        room -= run.length * run.count;
    }
    header.runs = count;
    header.size = size;
    header.address = 0;
}

}  // namespace openib::window
