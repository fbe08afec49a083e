#pragma once

#include "btl_openib/verbs/driver.h"

namespace openib {

class CompletionQueue {
public:
    // Takes the result of Driver::create_cq.
    CompletionQueue(Driver& driver, CqHandle handle);
    CompletionQueue(const CompletionQueue&) = delete;
    CompletionQueue& operator=(const CompletionQueue&) = delete;

    ibv_cq* handle() const { return handle_.get(); }
    mlx5::CompletionRing* ring() { return ring_ ? &*ring_ : nullptr; }

    // Under the driver's lock. As ibv_poll_cq, but it fills in only wr_id, status and qp_num, with
    // vendor_err for a failure, and byte_len and src_qp for a receive. A shared receive can come
    // back with a qp_num of 0 after its queue pair has gone.
    [[gnu::always_inline]] int poll(ibv_wc* completions, int room) {
        if (backend_ == Backend::kDirect) return ring_->poll(completions, room);
        if (backend_ == Backend::kClassic) return ibv_poll_cq(handle_.get(), room, completions);
        return poll_extended(completions, room);
    }

    // Without it, on one thread at a time. The first asks for an event on the next solicited or
    // failed completion, or on any if the device cannot tell. The second reads one, or gives false.
    int arm();
    static bool take_event(ibv_comp_channel& channel);

private:
    int poll_extended(ibv_wc* completions, int room);

    const Backend backend_;
    bool solicited_only_;
    const CqHandle handle_;
    std::optional<mlx5::CompletionRing> ring_;
};

}  // namespace openib
