#include "btl_openib/connect/device_queues.h"

#include "btl_openib/base/descriptor.h"

namespace openib {
namespace {

constexpr uint32_t kLargestRepost = 8;
// One burst is no reason to pin more for good.
constexpr auto kShortagesCountWithin = std::chrono::milliseconds(20);

}  // namespace

void describe_receive(const Buffer& buffer, const Device& device, ibv_recv_wr& request,
                      ibv_sge& segment) {
    segment = {reinterpret_cast<uintptr_t>(buffer.data), buffer.pool->buffer_size(),
               (*buffer.local_keys)[device.index]};
    request = {reinterpret_cast<uintptr_t>(&buffer), nullptr, &segment, 1};
}

DeviceQueues::DeviceQueues(Device& device, BufferPool& receive_pool, const MemoryBudget& budget,
                           bool want_shared, uint32_t first_cq_size)
    : device(device),
      receive_pool_(receive_pool),
      budget_(budget),
      want_shared_(want_shared && device.limits.max_srq_depth >= kLeastReceives),
      next_cq_size_(first_cq_size),
      channel_(created(ibv_create_comp_channel(device.context.get()), "ibv_create_comp_channel")) {
    set_nonblocking(channel_->fd);
}

void DeviceQueues::open() {
    if (!want_shared_ || srq_) return;
    // Each completion queue must also hold a full shared queue's worth.
    const uint32_t depth = std::min({budget_.shared_receives_at_most, device.limits.max_srq_depth,
                                     device.limits.max_cq_depth / 2});
    const uint32_t first = std::min(budget_.shared_receives_at_first, depth);
    receive_pool_.reserve(first);
    ibv_srq_init_attr attributes{};
    attributes.attr.max_wr = depth;
    attributes.attr.max_sge = 1;
    srq_.reset(ibv_create_srq(device.domain.get(), &attributes));
    if (!srq_) {  // links then bring their own receives
        want_shared_ = false;
        return;
    }
    srq_depth_ = depth;
    add_receives(first);
    watch_level();
}

ibv_cq* DeviceQueues::claim(uint32_t entries) {
    for (CompletionQueue& queue : cqs_) {
        if (queue.unclaimed < entries) continue;
        queue.unclaimed -= entries;
        return queue.handle.get();
    }
    const uint32_t size =
        std::min(std::max(next_cq_size_, srq_depth_ + entries), device.limits.max_cq_depth);
    CqHandle cq(created(
        ibv_create_cq(device.context.get(), static_cast<int>(size), nullptr, channel_.get(), 0),
        "ibv_create_cq"));
    succeeded(ibv_req_notify_cq(cq.get(), 1), "ibv_req_notify_cq");
    next_cq_size_ = size * 2;
    cqs_.push_back({std::move(cq), size - srq_depth_ - entries});
    return cqs_.back().handle.get();
}

void DeviceQueues::unclaim(const ibv_cq* cq, uint32_t entries) {
    for (CompletionQueue& queue : cqs_) {
        if (queue.handle.get() == cq) queue.unclaimed += entries;
    }
}

void DeviceQueues::arm() {
    for (const CompletionQueue& queue : cqs_) ibv_req_notify_cq(queue.handle.get(), 1);
}

void DeviceQueues::acknowledge_events() {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    while (ibv_get_cq_event(channel_.get(), &cq, &context) == 0) ibv_ack_cq_events(cq, 1);
}

void DeviceQueues::on_low_receives(Time now) {
    if (now - std::exchange(last_low_, now) < kShortagesCountWithin) {
        const uint32_t more = std::min(receives_, srq_depth_ - receives_);
        try {
            receive_pool_.reserve(more);
            add_receives(more);
        } catch (const std::system_error&) {
            last_low_ = {};  // senders wait for the buffers that there are
        }
    }
    post_idle();
    watch_level();
}

void DeviceQueues::add_receives(uint32_t count) {
    receives_ += count;
    repost_batch_ = std::clamp(receives_ / 8, 1U, kLargestRepost);
    for (uint32_t added = 0; added < count; ++added) repost(receive_pool_.take_beyond_cap());
    post_idle();
}

void DeviceQueues::post_idle() {
    std::array<ibv_recv_wr, kLargestRepost> requests;
    std::array<ibv_sge, kLargestRepost> segments;
    while (idle_) {
        uint32_t count = 0;
        for (const Buffer* buffer = idle_; buffer && count < kLargestRepost;
             buffer = buffer->next) {
            describe_receive(*buffer, device, requests[count], segments[count]);
            if (count != 0) requests[count - 1].next = &requests[count];
            ++count;
        }
        ibv_recv_wr* refused = requests.data();
        const bool all = ibv_post_srq_recv(srq_.get(), requests.data(), &refused) == 0;
        const auto posted = all ? count : static_cast<uint32_t>(refused - requests.data());
        for (uint32_t taken = 0; taken < posted; ++taken) idle_ = idle_->next;
        idle_count_ -= posted;
        if (!all) return;
    }
}

// An adapter without the limit event keeps its first fill, and senders retry when that runs out.
void DeviceQueues::watch_level() {
    ibv_srq_attr attributes{};
    attributes.srq_limit = std::max(receives_ / 8, 1U);
    ibv_modify_srq(srq_.get(), &attributes, IBV_SRQ_LIMIT);
}

}  // namespace openib
