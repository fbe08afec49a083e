// A queue pair, with what its back end keeps beside it. Used without the driver's lock.
#pragma once

#include "btl_openib/verbs/completion_queue.h"
#include "btl_openib/verbs/mlx5/send_ring.h"
#include "btl_openib/verbs/receive_queue.h"

namespace openib {

class WorkQueues {
public:
    // Takes the result of Driver::create_qp, which was given these queues.
    WorkQueues(Driver& driver, QpHandle handle, CompletionQueue& completions, ReceiveQueue* shared);
    WorkQueues(const WorkQueues&) = delete;
    WorkQueues& operator=(const WorkQueues&) = delete;
    ~WorkQueues();

    ibv_qp* qp() const { return handle_.get(); }
    Backend backend() const { return driver_.backend; }
    const Device& device() const { return driver_.device; }
    // If it has no shared ones.
    ReceiveQueue& receives() { return *own_receives_; }
    const mlx5::SendRing& new_send_ring() const { return send_ring_; }
    mlx5::CompletionRing* completion_ring() const { return requests_.completions; }

    // Takes it to RESET, and drops its completions. Its SendQueue must be told. Throws.
    void reset();
    // For one that a stuck call still uses at shutdown.
    void leak() { static_cast<void>(handle_.release()); }

private:
    void forget(const mlx5::Requests& requests) const;

    Driver& driver_;
    QpHandle handle_;
    const uint32_t qpn_;
    std::optional<ReceiveQueue> own_receives_;
    std::unique_ptr<uint64_t[]> send_ids_;
    mlx5::SendRing send_ring_;
    mlx5::Requests requests_;
};

}  // namespace openib
