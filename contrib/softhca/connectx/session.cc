#include "contrib/softhca/connectx/session.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

namespace softhca::connectx {
namespace {

// The provider rounds its queues up and enforces their limits, and the model pins their buffers.
void leave_queues_to_provider(DeviceProfile& device) {
    constexpr int kMostEntries = 1 << 16;
    device.attr.max_qp_wr = device.attr.max_srq_wr = kMostEntries;
    device.attr.max_sge = device.attr.max_srq_sge = kLargestWqe / sizeof(mlx5_wqe_data_seg);
    device.attr.max_cqe = INT32_MAX;
    device.queue_memory = {};
}

}  // namespace

PinnedBuffer::PinnedBuffer(Context& context, uint64_t bytes) : context_(context) {
    const uint64_t page = getpagesize();
    const std::lock_guard guard(context.mutex);
    pin_ = Pin(context.pins(), Pinned::kQueue, (bytes + page - 1) / page * page);
}

PinnedBuffer::~PinnedBuffer() {
    const std::lock_guard guard(context_.mutex);
    pin_ = Pin();
}

Session::Session(const Device& device, int descriptor)
    : device_(), limits_(), descriptor_(descriptor), pid_(getpid()) {
    const std::lock_guard guard(process().mutex);
    device_ = device;
    limits_ = device.profile.attr;
    leave_queues_to_provider(device_.profile);
    context_ = &process().open(device_, process().current_fabric());
    verbs()->cmd_fd = descriptor;
    // Destroying an object may take back the event that the adapter's thread has just seen.
    fcntl(verbs()->async_fd, F_SETFL, O_NONBLOCK);
}

// As the kernel does, this destroys what the program has left.
Session::~Session() {
    for (auto& [number, qp] : qps) ibv_destroy_qp(qp.verbs);
    for (auto& [handle, srq] : srqs) ibv_destroy_srq(srq.verbs);
    for (auto& [handle, cq] : cqs) ibv_destroy_cq(cq.verbs);
    for (auto& [handle, ah] : ahs) ibv_destroy_ah(ah);
    for (auto& [handle, mr] : mrs) ibv_dereg_mr(mr);
    for (auto& [handle, pd] : pds) ibv_dealloc_pd(pd);
    qps.clear();
    srqs.clear();
    cqs.clear();
    ibv_close_device(verbs());
}

bool Session::belongs_to_caller() const { return pid_ == getpid(); }

uint32_t Session::add_doorbell_page() {
    if (ftruncate(descriptor_, off_t{doorbell_pages_ + 1} * getpagesize()) != 0)
        throw Failure(errno);
    return doorbell_pages_++;
}

bool Session::fetch_receives() {
    bool any = false;
    for (auto& [handle, srq] : srqs) any |= srq.ring.fetch();
    for (auto& [number, qp] : qps) {
        if (qp.receives && qp.verbs->shared().state != IBV_QPS_RESET) any |= qp.receives->fetch();
    }
    return any;
}

bool Session::fetch_sends() {
    context_->catch_up();
    bool any = false;
    for (auto& [number, qp] : qps) any |= qp.sends && qp.sends->fetch();
    return any;
}

// Events are taken first and passed on last, so that none overtakes the completions before it.
bool Session::report() {
    std::vector<ibv_async_event> events;
    while (!context_->node().events->empty()) {
        ibv_async_event event{};
        if (ibv_get_async_event(verbs(), &event) != 0) break;
        events.push_back(event);
    }
    bool any = !events.empty();
    for (auto& [handle, cq] : cqs) {
        any |= write_entries(cq);
        if (cq.ring.take_event()) cq.completion_events.raise();
    }
    for (ibv_async_event& event : events) {
        pass_on(event);
        ibv_ack_async_event(&event);
    }
    if (async_file) async_file->flush();
    for (auto& [descriptor, channel] : channels) channel->flush();
    return any;
}

bool Session::write_entries(Cq& cq) {
    const SharedCq& source = CompletionQueue::of(cq.verbs).shared();
    // No more than is there now, or a busy peer could keep the other queues waiting.
    const uint32_t waiting = source.tail - source.head;
    ibv_wc wc{};
    for (uint32_t i = 0; i < waiting && ibv_poll_cq(cq.verbs, 1, &wc) == 1; ++i) {
        const auto qp = qps.find(wc.qp_num);
        if (qp == qps.end() || cq.overrun || cq.ring.push(entry_for(qp->second, wc))) continue;
        warn(fmt::format("a completion queue of {} entries overran in process {}",
                         cq.ring.entries(), pid_));
        cq.overrun = true;
        cq.events.raise(IBV_EVENT_CQ_ERR);
    }
    return waiting != 0;
}

Entry Session::entry_for(Qp& qp, const ibv_wc& wc) {
    const bool ethernet = device_.profile.transport == Transport::kRoce;
    Entry entry;
    if (SendRing::is_send(wc)) {
        entry = qp.sends->complete(wc);
    } else if (qp.srq == nullptr) {
        entry = qp.receives->complete(wc, ethernet);
    } else {
        entry = qp.srq->ring.complete(wc, ethernet);
        if (qp.srq->limit != 0) qp.srq->ring.fetch();
        if (qp.srq->ring.available() < qp.srq->limit) {
            qp.srq->limit = 0;
            qp.srq->events.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
        }
    }
    entry.cqe.srqn_uidx = htobe32(qp.user_index);
    return entry;
}

void Session::pass_on(const ibv_async_event& event) {
    switch (event.event_type) {
        case IBV_EVENT_CQ_ERR:
            for (auto& [handle, cq] : cqs) {
                if (cq.verbs == event.element.cq && !std::exchange(cq.overrun, true))
                    cq.events.raise(event.event_type);
            }
            break;
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR:
        case IBV_EVENT_QP_LAST_WQE_REACHED:
            if (const auto qp = qps.find(event.element.qp->qp_num); qp != qps.end()) {
                qp->second.events.raise(event.event_type);
            }
            break;
        default:
            if (async_file) async_file->post(event.element.port_num, event.event_type);
    }
}

// Resetting takes completions back unseen, but the provider needs them to free its SRQ's entries.
void Session::stop(Qp& qp) {
    {
        const std::lock_guard guard(context_->mutex);
        const std::lock_guard fence(context_->node().inbound);
        qp.verbs->shared().state = IBV_QPS_RESET;
        qp.verbs->sends().reset();
    }
    report();
    if (qp.sends) qp.sends->reset();
    if (qp.receives) qp.receives->reset();
}

}  // namespace softhca::connectx
