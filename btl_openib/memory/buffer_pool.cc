#include "btl_openib/memory/buffer_pool.h"

#include <algorithm>

namespace openib {
namespace {

constexpr size_t kSmallestSlab = size_t{8} << 10;
constexpr auto kPauseAfterRefusal = std::chrono::milliseconds(100);

}  // namespace

Buffer* allocate_heap_buffer(size_t capacity) {
    static_assert(sizeof(Buffer) % 16 == 0);
    auto* buffer = new (::operator new(sizeof(Buffer) + capacity)) Buffer;
    buffer->data = reinterpret_cast<std::byte*>(buffer + 1);
    return buffer;
}

size_t BufferPool::take_request() {
    if (!std::exchange(ran_dry_, false)) return 0;
    if (refused_ && Clock::now() - *refused_ < kPauseAfterRefusal) return 0;
    // Growing by half keeps both the number of regions and the unused memory small.
    const size_t bytes = std::clamp(buffers_.size() / 2 * buffer_size_, kSmallestSlab, kHugePage);
    const size_t below_cap = cap_ - std::min(cap_, buffers_.size());
    if (bytes > kHugePage / 4 && buffer_size_ <= kHugePage / 8 &&
        below_cap >= kHugePage / buffer_size_)
        return kHugePage;
    return std::max<size_t>(std::min(bytes / buffer_size_, below_cap), 1) * buffer_size_;
}

void BufferPool::add(std::unique_ptr<Slab> slab) {
    for (size_t offset = 0; offset + buffer_size_ <= slab->size(); offset += buffer_size_) {
        Buffer& buffer = buffers_.emplace_back();
        buffer.data = slab->data() + offset;
        buffer.pool = this;
        buffer.local_keys = &slab->local_keys();
        buffer.next = std::exchange(free_, &buffer);
    }
    slabs_.push_back(std::move(slab));
    refused_.reset();
}

}  // namespace openib
