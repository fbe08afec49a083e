#include "btl_openib/verbs/completion_queue.h"

namespace openib {

CompletionQueue::CompletionQueue(Driver& driver, CqHandle handle)
    : backend_(driver.backend),
      // Soft iWARP raises no event for a solicited receive.
      solicited_only_(!driver.device.is_soft_iwarp()),
      handle_(std::move(handle)) {
    handle_->cq_context = this;
    if (backend_ == Backend::kDirect)
        ring_.emplace(driver.reveal(handle_.get()), driver.queue_pairs);
}

// One completion at a time: in some releases, Soft-RoCE's ibv_next_poll loses one at the end.
int CompletionQueue::poll_extended(ibv_wc* completions, int room) {
    auto* queue = reinterpret_cast<ibv_cq_ex*>(handle_.get());
    ibv_poll_cq_attr none{};
    for (int count = 0; count < room; ++count) {
        if (const int code = ibv_start_poll(queue, &none))
            return code == ENOENT || count != 0 ? count : -1;
        ibv_wc& completion = completions[count];
        completion.wr_id = queue->wr_id;
        completion.status = queue->status;
        completion.qp_num = ibv_wc_read_qp_num(queue);
        if (queue->status == IBV_WC_SUCCESS) [[likely]] {
            completion.byte_len = ibv_wc_read_byte_len(queue);
            completion.src_qp = ibv_wc_read_src_qp(queue);
        } else {
            completion.vendor_err = ibv_wc_read_vendor_err(queue);
        }
        ibv_end_poll(queue);
    }
    return room;
}

int CompletionQueue::arm() {
    DataLock::forbid("ibv_req_notify_cq");
    if (ring_) {
        ring_->arm_for_solicited();
        return 0;
    }
    if (solicited_only_ && ibv_req_notify_cq(handle_.get(), 1) == 0) return 0;
    // No attribute says that a device, such as MANA, can only be armed for every completion.
    const int code = ibv_req_notify_cq(handle_.get(), 0);
    if (code == 0) solicited_only_ = false;
    return code;
}

bool CompletionQueue::take_event(ibv_comp_channel& channel) {
    DataLock::forbid("ibv_get_cq_event");
    ibv_cq* cq = nullptr;
    void* owner = nullptr;
    if (ibv_get_cq_event(&channel, &cq, &owner) != 0) return false;
    if (auto* ring = static_cast<CompletionQueue*>(owner)->ring()) ring->note_event();
    ibv_ack_cq_events(cq, 1);
    return true;
}

}  // namespace openib
