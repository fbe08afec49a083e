// Buffers of one size, carved from slabs that are added as traffic asks for them.
#pragma once

#include <deque>
#include <utility>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/completion.h"
#include "btl_openib/memory/slab.h"

namespace openib {

class BufferPool;
class Peer;

struct Buffer {
    Buffer* next = nullptr;
    std::byte* data = nullptr;
    BufferPool* pool = nullptr;  // null: on the heap, and not registered
    const KeyPerDevice* local_keys = nullptr;

    // The rest belongs to whoever holds the buffer.
    Peer* sender = nullptr;                  // of a message in the mailbox
    Completion* local_completion = nullptr;  // of a message that was held back
    uint32_t size = 0;
    uint32_t request = 0;  // the link's request that reads it
    uint32_t order = 0;    // among the messages of a backlog
    uint8_t tag = 0;
    uint32_t qpn : 24 = 0;  // where a waiting datagram goes
};

Buffer* allocate_heap_buffer(size_t capacity);

// Used under the data lock. It never registers memory: Provisioner adds the slabs that it asks for.
class BufferPool {
public:
    // `cap` bounds take(); it counts buffers.
    BufferPool(uint32_t buffer_size, size_t cap, Rights rights)
        : buffer_size_(buffer_size), cap_(cap), rights_(rights) {}

    // Null at the cap, or when none is free.
    Buffer* take() { return taken_ < cap_ ? take_beyond_cap() : nullptr; }

    Buffer* take_beyond_cap() {
        if (!free_) [[unlikely]] {
            ran_dry_ = true;
            return nullptr;
        }
        ++taken_;
        return std::exchange(free_, free_->next);
    }

    void give_back(Buffer* buffer) {
        --taken_;
        buffer->next = std::exchange(free_, buffer);
    }

    // Most of what the pool can have is taken.
    bool scarce() const { return taken_ * 4 >= (refused_ ? buffers_.size() : cap_) * 3; }
    size_t free() const { return buffers_.size() - taken_; }
    uint32_t buffer_size() const { return buffer_size_; }
    Rights rights() const { return rights_; }

    // The size of the slab that it needs now because it ran dry, or 0.
    size_t take_request();
    void add(std::unique_ptr<Slab> slab);
    void note_refusal() { refused_ = Clock::now(); }

private:
    uint32_t buffer_size_;
    size_t cap_;
    Rights rights_;
    bool ran_dry_ = false;
    Buffer* free_ = nullptr;
    size_t taken_ = 0;
    std::optional<Time> refused_;  // when growing last failed
    std::vector<std::unique_ptr<Slab>> slabs_;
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
