#include "btl_openib/verbs/work_queues.h"

namespace openib {

WorkQueues::WorkQueues(Driver& driver, QpHandle handle, CompletionQueue& completions,
                       ReceiveQueue* shared)
    : driver_(driver), handle_(std::move(handle)), qpn_(handle_->qp_num) {
    if (!shared) own_receives_.emplace(driver, qp());
    if (driver.backend == Backend::kExtended && !ibv_qp_to_qp_ex(qp()))
        throw std::system_error(EOPNOTSUPP, std::generic_category(), "ibv_qp_to_qp_ex");
    if (driver.backend != Backend::kDirect) return;

    const mlx5dv_qp queues = driver.reveal(qp());
    send_ids_ = std::make_unique_for_overwrite<uint64_t[]>(queues.sq.wqe_cnt);
    send_ring_ = {queues, qpn_, driver.doorbell, send_ids_.get()};
    requests_ = {send_ids_.get(), queues.sq.wqe_cnt - 1, (shared ? *shared : receives()).ring(),
                 completions.ring()};

    const std::lock_guard hold(driver.lock);
    if (!driver.doorbell.attached()) driver.doorbell.attach(queues.bf.reg, queues.bf.size);
    if (!driver.doorbell.is_at(queues.bf.reg))
        throw std::system_error(EOPNOTSUPP, std::generic_category(),
                                "one doorbell for a thread domain");
    // The number is free as soon as the adapter has destroyed its last owner.
    if (const mlx5::Requests* last_owner = driver.queue_pairs.find(qpn_)) forget(*last_owner);
    driver.queue_pairs.set(qpn_, requests_);
}

WorkQueues::~WorkQueues() {
    handle_.reset();
    if (driver_.backend != Backend::kDirect) return;
    const std::lock_guard hold(driver_.lock);
    if (driver_.queue_pairs.find(qpn_) != &requests_) return;
    forget(requests_);
    driver_.queue_pairs.erase(qpn_);
}

void WorkQueues::reset() {
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_RESET;
    succeeded(ibv_modify_qp(qp(), &attributes, IBV_QP_STATE), "ibv_modify_qp");
    if (driver_.backend != Backend::kDirect) return;
    const std::lock_guard hold(driver_.lock);
    forget(requests_);
    if (own_receives_) own_receives_->ring()->on_reset();
}

void WorkQueues::forget(const mlx5::Requests& requests) const {
    requests.completions->forget(qpn_, requests.receives->shared());
}

}  // namespace openib
