// A link's requests and completions. Its creation and end are in link_lifecycle.cc.
#include "btl_openib/connect/link.h"

#include <fmt/format.h>

namespace openib {

bool Link::post(ibv_send_wr& request, bool signal) {
    const uint32_t number = posted + 1;
    const bool confirms = request.opcode != IBV_WR_SEND && request.opcode != IBV_WR_RDMA_WRITE;
    signal = signal || confirms || number - signalled_ >= signal_interval_;
    request.wr_id = request_id() | (confirms ? kConfirmsBit : 0) | uint64_t{number} << 32;
    if (signal) request.send_flags |= IBV_SEND_SIGNALED;
    ibv_send_wr* refused = nullptr;
    const int code = ibv_post_send(qp, &request, &refused);
    if (code != 0) [[unlikely]] {
        fast_until = posted;
        on_refused_post(code);
        return false;
    }
    if (fast_until == posted) fast_until = number;
    posted = number;
    if (signal) signalled_ = number;
    if (confirms) confirmable = number;
    return true;
}

bool Link::post_confirming_read() {
    ibv_sge sink{reinterpret_cast<uintptr_t>(probe_sink->data), sizeof(uint64_t),
                 (*probe_sink->local_keys)[device_index]};
    ibv_send_wr request = make_request(IBV_WR_RDMA_READ, sink);
    request.wr.rdma.remote_addr = probe_address;
    request.wr.rdma.rkey = probe_key;
    return post(request, true);
}

void Link::hold_until_sent(Buffer* buffer) {
    buffer->sequence = posted;
    held_.push(buffer);
}

void Link::on_send_completion(uint64_t request_id) {
    completed = number_of(request_id);
    if (request_id & kConfirmsBit) confirmed = completed;
    while (!held_.empty() && reached(completed, held_.front()->sequence)) release(held_.pop());
}

void Link::on_refused_post(int code) {
    // Providers return the code, its negative, or -1 with errno.
    code = code == -1 ? errno : std::abs(code);
    if (code == ENOMEM || code == EAGAIN) {
        commons_.agenda.add(owner);
        return;
    }
    // Several providers refuse work on a queue pair that has just failed.
    ibv_qp_attr attributes{};
    ibv_qp_init_attr creation{};
    const bool working = ibv_query_qp(qp, &attributes, IBV_QP_STATE, &creation) == 0 &&
                         attributes.qp_state == IBV_QPS_RTS;
    fail("ibv_post_send: " + std::generic_category().message(code), working && code == EINVAL);
}

uint32_t Link::unsignalled_allowance() const {
    if (!has_room()) return 0;
    return std::min(free_slots() - kReservedSlots, signal_interval_ - 1 - (posted - signalled_));
}

void Link::watch(Time now, Duration timeout, bool waiting) {
    // A send's completion proves nothing on iWARP, where it only means that TCP has the bytes.
    if ((waiting || posted != confirmable) && confirmed == confirmable && free_slots() > 1)
        post_confirming_read();
    const bool moved = std::exchange(completed_when_watched_, completed) != completed;
    if (confirmed == posted) {
        waiting_since_.reset();
    } else if (moved || !waiting_since_) {
        waiting_since_ = now;
    } else if (now - *waiting_since_ > timeout) {
        fail(fmt::format("no answer for {:g} s (btl_openib_link_timeout)",
                         std::chrono::duration<double>(timeout).count()));
    }
}

void Link::repost(Buffer* buffer) {
    ++granted;
    if (own_receives_.empty()) {
        queues.repost(buffer);
    } else if (alive()) {
        post_receive(buffer);
    }
}

void Link::post_receive(Buffer* buffer) {
    ibv_recv_wr request;
    ibv_sge segment;
    describe_receive(*buffer, queues.device, request, segment);
    ibv_recv_wr* refused = nullptr;
    if (const int code = ibv_post_recv(qp, &request, &refused)) {
        fail("ibv_post_recv: " + std::generic_category().message(std::abs(code)));
    } else {
        ++own_receives_posted_;
    }
}

}  // namespace openib
