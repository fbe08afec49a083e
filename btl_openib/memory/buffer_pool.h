// Buffers of one size, carved from slabs that are added as traffic asks for them.
#pragma once

#include <deque>
#include <utility>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/completion.h"
#include "btl_openib/memory/slab.h"

namespace openib {

class BufferPool;

struct Buffer {
    Buffer* next = nullptr;
    std::byte* data = nullptr;
    BufferPool* pool = nullptr;  // null: on the heap, and not registered
    const KeyPerDevice* local_keys = nullptr;

    // The rest belongs to whoever holds the buffer.
    void* owner = nullptr;
    Completion* departure = nullptr;
    uint32_t size = 0;
    uint32_t sequence = 0;
    uint8_t tag = 0;
};

Buffer* allocate_heap_buffer(size_t capacity);

class BufferPool {
public:
    // `cap` bounds take(); it counts buffers.
    BufferPool(RegistrationCache& cache, uint32_t buffer_size, size_t cap, Rights rights)
        : cache_(cache), buffer_size_(buffer_size), cap_(cap), rights_(rights) {}

    // Null at the cap, or when no more memory can be registered.
    Buffer* take() { return taken_ < cap_ ? take_beyond_cap() : nullptr; }

    Buffer* take_beyond_cap() {
        if (!free_ && !grow()) return nullptr;
        ++taken_;
        return std::exchange(free_, free_->next);
    }

    void give_back(Buffer* buffer) {
        --taken_;
        buffer->next = std::exchange(free_, buffer);
    }

    // Makes `count` buffers free, or throws.
    void reserve(size_t count);

    // Most of what the pool can have is taken.
    bool scarce() const { return taken_ * 4 >= (refused_ ? buffers_.size() : cap_) * 3; }

    uint32_t buffer_size() const { return buffer_size_; }

private:
    bool grow();
    void add_slab(size_t count);

    RegistrationCache& cache_;
    uint32_t buffer_size_;
    size_t cap_;
    Rights rights_;
    Buffer* free_ = nullptr;
    size_t taken_ = 0;
    std::optional<Time> refused_;  // when growing last failed
    std::deque<Slab> slabs_;
    std::deque<Buffer> buffers_;
};

inline void release(Buffer* buffer) {
    if (buffer->pool) {
        buffer->pool->give_back(buffer);
    } else {
        ::operator delete(buffer);
    }
}

}  // namespace openib
