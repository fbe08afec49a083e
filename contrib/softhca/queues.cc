#include "contrib/softhca/queues.h"

#include <fmt/core.h>

namespace softhca {
namespace {

// `consume` runs just before the entry appears, so a producer that is killed loses no receive.
template <class Consume>
void push(Node& node, SharedCq& cq, const ibv_wc& wc, RetiredCount& retired, uint32_t slots,
          bool solicited, Consume consume) {
    const std::lock_guard guard(cq.lock);
    const uint32_t tail = cq.tail.load(std::memory_order_relaxed);
    if (cq.overrun || tail - cq.head.load(std::memory_order_acquire) >= cq.capacity) {
        consume();
        if (cq.overrun.exchange(true)) return;
        warn(fmt::format("a completion queue of {} entries overran in process {}", cq.capacity,
                         node.pid));
        node.events->post({.element = {.cq = cq.handle}, .event_type = IBV_EVENT_CQ_ERR});
        return;
    }
    Completion& entry = cq.entries.get()[tail & cq.mask];
    entry.wc = wc;
    entry.retired = &retired;
    entry.slots = slots;
    consume();
    cq.tail.store(tail + 1, std::memory_order_release);
    if (cq.armed == Armed::kAll ||
        (cq.armed == Armed::kSolicited && (solicited || wc.status != IBV_WC_SUCCESS))) {
        if (cq.channel) cq.channel->post(cq.handle);
        cq.armed = Armed::kNo;
    }
}

// Only these fields mean anything in a failed completion, so the others are spoilt.
ibv_wc as_reported(const ibv_wc& wc) {
    if (wc.status == IBV_WC_SUCCESS) return wc;
    ibv_wc failed{};
    failed.wr_id = wc.wr_id;
    failed.status = wc.status;
    failed.qp_num = wc.qp_num;
    failed.opcode = IBV_WC_DRIVER1;
    return failed;
}

void raise_qp_event(Node& node, const SharedQp& qp, ibv_event_type type) {
    node.events->post({.element = {.qp = qp.handle}, .event_type = type});
}

}  // namespace

void complete_send(Node& node, SharedCq& cq, SharedQp& qp, const ibv_wc& wc, uint32_t slots) {
    push(node, cq, as_reported(wc), qp.sends_retired, slots, false, [] {});
}

void complete_receive(Node& node, SharedQp& qp, ibv_wc wc, bool solicited) {
    ReceiveQueue& queue = *qp.receives;
    wc.wr_id = queue.at(queue.head).id;
    wc.qp_num = qp.number;
    push(node, *qp.receive_cq, as_reported(wc), queue.retired, 1, solicited, [&] { ++queue.head; });
    if (queue.limit != 0 && queue.tail - queue.head < queue.limit) {
        queue.limit = 0;
        node.events->post(
            {.element = {.srq = queue.handle}, .event_type = IBV_EVENT_SRQ_LIMIT_REACHED});
    }
}

void flush_receives(Node& node, SharedQp& qp) {
    const ReceiveQueue& queue = *qp.receives;
    ibv_wc wc{};
    wc.status = IBV_WC_WR_FLUSH_ERR;
    while (queue.handle == nullptr && queue.head != queue.tail) {
        complete_receive(node, qp, wc, false);
    }
}

void fail_qp(Node& node, SharedQp& qp, std::optional<ibv_event_type> event,
             const std::function<void()>& report_cause) {
    const bool first = qp.state.exchange(IBV_QPS_ERR) != IBV_QPS_ERR;
    if (report_cause) report_cause();
    if (first && event) raise_qp_event(node, qp, *event);
    flush_receives(node, qp);
    if (first && qp.receives->handle != nullptr) {
        raise_qp_event(node, qp, IBV_EVENT_QP_LAST_WQE_REACHED);
    }
}

std::optional<uint64_t> translate(const Node& node, uint32_t domain, const ibv_sge& range,
                                  uint32_t access) {
    const Region& region = node.regions.get()[range.lkey % kMaxRegions];
    const uint64_t offset = range.addr - region.iova;
    if (region.key == 0 || region.key != range.lkey || region.domain != domain ||
        (region.access & access) != access || offset > region.length ||
        range.length > region.length - offset) {
        return std::nullopt;
    }
    return region.address + offset;
}

}  // namespace softhca
