#include "btl_openib/link/adapter.h"

#include <bit>

namespace openib {

Adapter::Adapter(Domain& domain, Device& device, Backend backend, bool shared_receives,
                 uint32_t vector)
    : device(device),
      driver(device, backend, domain.lock),
      domain_(domain),
      vector_(vector % std::max(device.context->num_comp_vectors, 1)),
      channel_(created(ibv_create_comp_channel(device.context.get()), "ibv_create_comp_channel")) {
    set_nonblocking(channel_->fd);
    // On iWARP a send that finds no receive ends the connection, so none is ever shared there.
    if (shared_receives && !device.iwarp) shared_receives_ = SharedReceives::open(domain, driver);
    const MemoryBudget& budget = domain.budget;
    const uint32_t per_link = budget.send_depth + (shared_receives_ ? 0 : budget.receives_per_link);
    next_cq_size_ =
        budget.likely_links * per_link + (shared_receives_ ? shared_receives_->depth() : 0) +
        (device.limits.datagrams ? budget.datagram_sends + budget.datagram_receives : 0);
}

CompletionQueue& Adapter::claim(uint32_t entries) {
    const std::lock_guard hold(claims_);
    const size_t count = cq_count_;
    for (ClaimedQueue& cq : std::span(cqs_.data(), count)) {
        if (cq.unclaimed < entries) continue;
        cq.unclaimed -= entries;
        return *cq.queue;
    }
    if (count == cqs_.size()) throw LimitError(explain_refusal(Resource::kCompletionQueue, ENOSPC));
    const uint32_t needed = entries + (shared_receives_ ? shared_receives_->depth() : 0);
    ClaimedQueue& cq = cqs_[count];
    const auto create = [&](uint32_t least) {
        // Providers add an entry, and round up to a power of two.
        const uint32_t size = std::min(std::bit_ceil(least + 1) - 1, device.limits.max_cq_depth);
        CqHandle handle(
            create_queue(domain_.cache, Resource::kCompletionQueue, "ibv_create_cq",
                         [&] { return driver.create_cq(size, channel_.get(), vector_); }));
        cq.queue = std::make_unique<CompletionQueue>(driver, std::move(handle));
        return size;
    };
    uint32_t size = 0;
    try {
        size = create(std::max({needed, next_cq_size_, domain_.config.queue_pair.cq_size}));
    } catch (const LimitError&) {
        size = create(needed);
    }
    succeeded(cq.queue->arm(), "ibv_req_notify_cq");
    cq.charge.emplace(domain_.counters, completion_queue_bytes(size));
    cq.unclaimed = size - needed;
    next_cq_size_ = size * 2;
    cq_count_.store(count + 1, std::memory_order_release);
    return *cq.queue;
}

void Adapter::unclaim(const CompletionQueue& queue, uint32_t entries) {
    const std::lock_guard hold(claims_);
    for (ClaimedQueue& cq : std::span(cqs_.data(), cq_count_.load())) {
        if (cq.queue.get() == &queue) cq.unclaimed += entries;
    }
}

void Adapter::arm() {
    for (const ClaimedQueue& cq : std::span(cqs_.data(), cq_count_.load())) cq.queue->arm();
}

void Adapter::acknowledge_events() {
    while (CompletionQueue::take_event(*channel_)) continue;
}

uint32_t Adapter::add(Link& link, uint32_t qpn) {
    by_qpn_.set(qpn, link);
    if (free_numbers_.empty()) {
        by_number_.push_back(&link);
        return by_number_.size() - 1;
    }
    const uint32_t number = free_numbers_.back();
    free_numbers_.pop_back();
    by_number_[number] = &link;
    return number;
}

// A newer link may have the queue pair's number already.
void Adapter::remove(const Link& link, uint32_t qpn, uint32_t number) {
    if (link_with_qpn(qpn) == &link) by_qpn_.erase(qpn);
    by_number_[number] = nullptr;
    free_numbers_.push_back(number);
}

std::vector<Link*> Adapter::links() const {
    std::vector<Link*> all = by_number_;
    std::erase(all, nullptr);
    return all;
}

}  // namespace openib
