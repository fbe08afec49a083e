// The completion queues and the shared receive queue that all links of one adapter use.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "btl_openib/base/clock.h"
#include "btl_openib/connect/reaper.h"
#include "btl_openib/memory/budget.h"
#include "btl_openib/memory/buffer_pool.h"
#include "btl_openib/verbs/device.h"

namespace openib {

class Link;

// The request id of a receive is its buffer's address.
inline Buffer* buffer_of_receive(uint64_t request_id) {
    return reinterpret_cast<Buffer*>(request_id);
}

void describe_receive(const Buffer& buffer, const Device& device, ibv_recv_wr& request,
                      ibv_sge& segment);

class DeviceQueues {
public:
    DeviceQueues(Device& device, BufferPool& receive_pool, const MemoryBudget& budget,
                 bool want_shared, uint32_t first_cq_size);
    DeviceQueues(const DeviceQueues&) = delete;
    DeviceQueues& operator=(const DeviceQueues&) = delete;

    // Creates and fills the shared receive queue, if there is to be one and it does not exist yet.
    void open();

    // A completion queue with room for `entries` more. Queues are added, each twice the size of the
    // last, because resizing is slow and not every adapter can.
    ibv_cq* claim(uint32_t entries);
    void unclaim(const ibv_cq* cq, uint32_t entries);

    // Returns the number of completions read, or a negative number if the adapter has failed.
    int poll(ibv_wc* completions, int room) {
        for (const CompletionQueue& queue : cqs_) {
            const int count = ibv_poll_cq(queue.handle.get(), room, completions);
            if (count == 0) continue;
            if (cqs_.size() > 1) std::rotate(cqs_.begin(), cqs_.begin() + 1, cqs_.end());
            return count;
        }
        return 0;
    }

    // Asks for an event on the next solicited or failed completion. The caller then polls.
    void arm();
    int event_fd() const { return channel_->fd; }
    void acknowledge_events();

    ibv_srq* shared_queue() const { return srq_.get(); }

    // Takes back a buffer of the shared queue.
    void repost(Buffer* buffer) {
        buffer->next = std::exchange(idle_, buffer);
        if (++idle_count_ >= repost_batch_) post_idle();
    }

    // The shared queue has nearly run dry, and the caller has reposted what it could.
    void on_low_receives(Time now);

    // For a queue pair that has nothing left to complete.
    void destroy_later(QpHandle queue_pair) { reaper_.take(std::move(queue_pair)); }

    Link* link_of(uint32_t qpn) const {
        const auto found = links.find(qpn);
        return found == links.end() ? nullptr : found->second;
    }

    Device& device;
    std::unordered_map<uint32_t, Link*> links;  // by queue pair number
    bool dead = false;

private:
    struct CompletionQueue {
        CqHandle handle;
        uint32_t unclaimed;
    };

    void add_receives(uint32_t count);
    void post_idle();
    void watch_level();

    BufferPool& receive_pool_;
    const MemoryBudget& budget_;
    bool want_shared_;
    uint32_t next_cq_size_;
    CompletionChannelHandle channel_;
    std::vector<CompletionQueue> cqs_;
    SrqHandle srq_;
    uint32_t srq_depth_ = 0;
    uint32_t receives_ = 0;
    uint32_t repost_batch_ = 1;
    Buffer* idle_ = nullptr;
    uint32_t idle_count_ = 0;
    Time last_low_{};
    Reaper reaper_;  // last, so that its queue pairs go before the queues that they use
};

}  // namespace openib
