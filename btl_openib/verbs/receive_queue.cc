#include "btl_openib/verbs/receive_queue.h"

namespace openib {

ReceiveQueue::ReceiveQueue(Driver& driver, SrqHandle shared)
    : driver_(driver), shared_(std::move(shared)) {
    if (driver.backend != Backend::kDirect) return;
    orphans_.receives = &ring_.emplace(driver.reveal(shared_.get()));
    const std::lock_guard hold(driver.lock);
    driver.queue_pairs.set(mlx5::kOrphanQpn, orphans_);
}

ReceiveQueue::ReceiveQueue(Driver& driver, ibv_qp* own) : driver_(driver), own_(own) {
    if (driver.backend == Backend::kDirect) ring_.emplace(driver.reveal(own));
}

ReceiveQueue::~ReceiveQueue() {
    if (!orphans_.receives) return;
    const std::lock_guard hold(driver_.lock);
    driver_.queue_pairs.erase(mlx5::kOrphanQpn);
}

}  // namespace openib
