// The completion queues and the shared receive queue that all queue pairs of one adapter use.
#pragma once

#include "btl_openib/link/shared_receives.h"
#include "btl_openib/verbs/completion_queue.h"

namespace openib {

class Link;

class Adapter {
public:
    // Blocks. `vector` spreads the interrupts of a host's ranks over the adapter's vectors.
    Adapter(Domain& domain, Device& device, Backend backend, bool shared_receives, uint32_t vector);
    Adapter(const Adapter&) = delete;
    Adapter& operator=(const Adapter&) = delete;

    // These may block, so they are called without the data lock.

    // A completion queue with room for `entries` more. Queues are added, each twice the size of the
    // last, because resizing is slow and not every adapter can.
    CompletionQueue& claim(uint32_t entries);
    void unclaim(const CompletionQueue& cq, uint32_t entries);
    // Asks for an event on the next solicited or failed completion. The caller then polls.
    void arm();
    int event_fd() const { return channel_->fd; }
    void acknowledge_events();

    SharedReceives* shared_receives() const { return shared_receives_.get(); }

    // The rest is used under the data lock.

    // Returns the number of completions read, or a negative number if the adapter has failed.
    int poll(ibv_wc* completions, int room) {
        const size_t queues = cq_count_.load(std::memory_order_acquire);
        for (size_t turn = 0; turn < queues; ++turn) {
            if (++last_polled_ >= queues) last_polled_ = 0;
            const int count = cqs_[last_polled_].queue->poll(completions, room);
            if (count != 0) return count;
        }
        return 0;
    }

    // The queue that poll() read last, if the back end is the direct one.
    mlx5::CompletionRing* last_ring() const { return cqs_[last_polled_].queue->ring(); }

    // Gives the link a number for its request ids.
    uint32_t add(Link& link, uint32_t qpn);
    void remove(const Link& link, uint32_t qpn, uint32_t number);
    Link* link_with_number(uint32_t number) const {
        return number < by_number_.size() ? by_number_[number] : nullptr;
    }
    Link* link_with_qpn(uint32_t qpn) const { return by_qpn_.find(qpn); }
    // Those that still have a queue pair.
    std::vector<Link*> links() const;

    Device& device;
    Driver driver;
    std::atomic<bool> dead{false};
    bool ignores_inline = false;  // it grants inline data, and then reads the bytes by their key

private:
    struct ClaimedQueue {
        std::unique_ptr<CompletionQueue> queue;
        std::optional<QueueCharge> charge;
        uint32_t unclaimed = 0;
    };

    std::atomic<size_t> cq_count_{0};
    size_t last_polled_ = 0;
    Domain& domain_;
    const uint32_t vector_;
    CompletionChannelHandle channel_;
    std::mutex claims_;  // never taken under the data lock
    std::array<ClaimedQueue, 32> cqs_;
    uint32_t next_cq_size_ = 0;
    std::unique_ptr<SharedReceives> shared_receives_;
    QpnTable<Link> by_qpn_;
    std::vector<Link*> by_number_;
    std::vector<uint32_t> free_numbers_;
};

using Adapters = std::array<std::unique_ptr<Adapter>, kMaxDevices>;  // by Device::index

}  // namespace openib
