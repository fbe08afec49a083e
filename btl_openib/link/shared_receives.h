// An adapter's shared receive queue. Every credit that a link grants stands for a receive posted
// here, so a sender never finds the queue empty. Used under the data lock, except where noted.
#pragma once

#include "btl_openib/link/domain.h"
#include "btl_openib/verbs/receive_queue.h"

namespace openib {

// The request id of a link's receive is its buffer's address.
inline ReceiveRequest receive_into(const Buffer& buffer, uint8_t device) {
    return {reinterpret_cast<uintptr_t>(&buffer),
            {buffer.data, buffer.pool->buffer_size(), (*buffer.local_keys)[device]}};
}

inline Buffer* buffer_of_receive(uint64_t request_id) {
    return reinterpret_cast<Buffer*>(request_id);
}

class SharedReceives {
public:
    // Blocks. Null if the adapter refuses one; its links then bring their own receives.
    static std::unique_ptr<SharedReceives> open(Domain& domain, Driver& driver);
    SharedReceives(Domain& domain, Driver& driver, SrqHandle handle, uint32_t depth);

    ReceiveQueue& queue() { return queue_; }
    uint32_t depth() const { return depth_; }

    // Call these three without the lock. A queue pair has kLeastReceives for as long as it exists.
    void add_queue_pair();
    void remove_queue_pair();
    // Posts as many receives as are called for. Throws if not even one link's can be had.
    void stock();

    // Up to `count` more for a busy link. If there are too few, more are sent for.
    uint32_t lend(uint32_t count);
    void take_back(uint32_t count) { lent_ -= count; }
    // True once after a link has asked in vain while all that can be lent is lent.
    bool take_scarcity() { return std::exchange(scarce_, false); }
    uint32_t lendable() const { return lendable_; }
    // The user's receive_queues or the memlock limit gives fewer than the links were promised.
    bool overcommitted() const { return promised() > posted_; }

    // Takes back a buffer that a message arrived in.
    void repost(Buffer* buffer) {
        buffer->next = std::exchange(idle_, buffer);
        if (++idle_count_ >= batch_) post_idle();
    }

private:
    // Up to a batch less one lie idle between posts.
    uint32_t promised() const { return queue_pairs_ * kLeastReceives + lent_ + batch_ - 1; }
    size_t fill();
    void post_idle();

    Buffer* idle_ = nullptr;
    uint32_t idle_count_ = 0;
    const uint32_t batch_;
    Domain& domain_;
    const uint8_t device_;
    ReceiveQueue queue_;
    const QueueCharge charge_;
    const uint32_t depth_;
    const uint32_t lendable_;
    uint32_t wanted_;
    uint32_t posted_ = 0;
    uint32_t queue_pairs_ = 0;
    uint32_t lent_ = 0;
    bool stocking_ = false;
    bool scarce_ = false;
};

}  // namespace openib
