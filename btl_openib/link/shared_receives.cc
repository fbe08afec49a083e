#include "btl_openib/link/shared_receives.h"

namespace openib {

std::unique_ptr<SharedReceives> SharedReceives::open(Domain& domain, Driver& driver) {
    const Device& device = driver.device;
    DataLock::forbid("ibv_create_srq");
    // Each completion queue must also hold a full shared queue's worth.
    const uint32_t depth = std::min({domain.budget.shared_receives_at_most,
                                     device.limits.max_srq_depth, device.limits.max_cq_depth / 2});
    if (depth < kLeastReceives) return nullptr;
    SrqHandle handle(driver.create_srq(depth));
    if (!handle) return nullptr;
    auto receives = std::make_unique<SharedReceives>(domain, driver, std::move(handle), depth);
    receives->stock();
    return receives;
}

SharedReceives::SharedReceives(Domain& domain, Driver& driver, SrqHandle handle, uint32_t depth)
    : batch_(std::clamp(depth / 32, 1U, ReceiveQueue::kLargestBatch)),
      domain_(domain),
      device_(driver.device.index),
      queue_(driver, std::move(handle)),
      charge_(domain.counters, receive_queue_bytes(2 * depth)),  // mlx5 doubles it
      depth_(depth),
      lendable_(depth - std::min(depth, domain.budget.likely_links * kLeastReceives + batch_ - 1)),
      wanted_(domain.budget.shared_receives_at_first) {}

void SharedReceives::add_queue_pair() {
    const std::lock_guard hold(domain_.lock);
    ++queue_pairs_;
    // Several links' worth at a time, which keeps the number of regions small.
    if (overcommitted()) wanted_ = std::max(wanted_, posted_ + posted_ / 4);
}

void SharedReceives::remove_queue_pair() {
    const std::lock_guard hold(domain_.lock);
    --queue_pairs_;
}

void SharedReceives::stock() {
    try {
        domain_.provisioner.stock(domain_.receive_pool, [this] { return fill(); });
    } catch (const std::runtime_error&) {
        const std::lock_guard hold(domain_.lock);
        wanted_ = posted_;
        if (posted_ < kLeastReceives) throw;
    }
}

// Gives the number that are still missing.
size_t SharedReceives::fill() {
    const uint32_t target = std::min(std::max(wanted_, promised()), depth_);
    for (Buffer* buffer; posted_ < target && (buffer = domain_.receive_pool.take_beyond_cap());
         ++posted_)
        repost(buffer);
    post_idle();
    return target - std::min(target, posted_);
}

uint32_t SharedReceives::lend(uint32_t count) {
    const uint32_t allowed = std::min(count, lendable_ - lent_);
    const uint32_t given = std::min(allowed, posted_ - std::min(posted_, promised()));
    scarce_ = scarce_ || allowed == 0;
    lent_ += given;
    if (given < allowed && posted_ < depth_ && !std::exchange(stocking_, true)) {
        wanted_ = promised() + allowed - given;
        domain_.control.offload({CallQueue::Kind::kMemory}, [this] {
            stock();
            const std::lock_guard hold(domain_.lock);
            stocking_ = false;
        });
    }
    return given;
}

void SharedReceives::post_idle() {
    while (idle_) {
        Buffer* rest = idle_;
        const auto [posted, code] =
            queue_.post(std::min(idle_count_, ReceiveQueue::kLargestBatch),
                        [&] { return receive_into(*std::exchange(rest, rest->next), device_); });
        idle_count_ -= posted;
        if (code != 0) [[unlikely]] {
            for (uint32_t taken = 0; taken < posted; ++taken) idle_ = idle_->next;
            return;
        }
        idle_ = rest;
    }
}

}  // namespace openib
