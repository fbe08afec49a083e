#include "btl_openib/link/queue_pair.h"

#include "btl_openib/base/bytes.h"

namespace openib {

QueuePair::QueuePair(Domain& domain, Adapter& adapter, uint8_t port_number, uint16_t pkey_index,
                     LinkSlot slot)
    : adapter(adapter),
      psn(random_word() & 0xffffff),
      slot_in_use(slot),
      domain_(domain),
      slot_(std::move(slot)) {
    if (SharedReceives* shared = adapter.shared_receives()) shared->add_queue_pair();
    try {
        create(port_number, pkey_index);
    } catch (const std::exception&) {
        give_back();
        throw;
    }
}

QueuePair::~QueuePair() { give_back(); }

void QueuePair::create(uint8_t port_number, uint16_t pkey_index) {
    const DeviceLimits& limits = adapter.device.limits;
    SharedReceives* shared = adapter.shared_receives();
    const uint32_t deepest = std::min(limits.max_qp_depth, limits.max_cq_depth / 2);
    send_depth = std::min(std::max(domain_.budget.send_depth, kReservedSlots + 1), deepest);
    const uint32_t receives = shared ? 0 : std::min(domain_.budget.receives_per_link, deepest);
    if (send_depth <= kReservedSlots || (!shared && receives < kLeastReceives))
        throw Error("the adapter's queues are too short: 6 requests and 12 completions are needed");
    reads_in_flight =
        std::max<uint8_t>(std::min({domain_.config.queue_pair.reads_in_flight,
                                    limits.max_reads_as_initiator, limits.max_reads_as_target}),
                          1);
    // An error flushes the unsignalled requests too.
    cq_ = &adapter.claim(send_depth + receives);
    cq_entries_ = send_depth + receives;

    ibv_qp_init_attr creation{};
    creation.send_cq = creation.recv_cq = cq_->handle();
    creation.srq = shared ? shared->queue().shared_handle() : nullptr;
    creation.qp_type = IBV_QPT_RC;
    creation.cap = {send_depth, receives, 1, shared ? 0U : 1U, limits.max_inline};
    QpHandle handle(create_queue(domain_.cache, Resource::kQueuePair, "ibv_create_qp",
                                 [&] { return adapter.driver.create_qp(creation); }));
    queues_ = std::make_unique<WorkQueues>(adapter.driver, std::move(handle), *cq_,
                                           shared ? &shared->queue() : nullptr);
    qp = queues_->qp();
    qpn = qp->qp_num;
    offered_ece = query_ece(qp);
    max_inline = std::min(limits.max_inline, creation.cap.max_inline_data);
    charge_.emplace(domain_.counters,
                    send_queue_bytes(send_depth, max_inline) + receive_queue_bytes(receives));

    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_INIT;
    attributes.port_num = port_number;
    attributes.pkey_index = pkey_index;
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    if (limits.atomics) attributes.qp_access_flags |= IBV_ACCESS_REMOTE_ATOMIC;
    const int fields = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS |
                       (adapter.device.iwarp ? 0 : IBV_QP_PKEY_INDEX);
    succeeded(ibv_modify_qp(qp, &attributes, fields), "ibv_modify_qp to INIT");
    shared ? shared->stock() : provide_receives(receives);
}

void QueuePair::provide_receives(uint32_t count) {
    BufferPool& pool = domain_.receive_pool;
    domain_.provisioner.stock(pool, [&] {
        while (own_receives.size() < count && pool.free() != 0)
            own_receives.push_back(pool.take_beyond_cap());
        return count - own_receives.size();
    });
    for (const Buffer* buffer : own_receives)
        succeeded(queues_->receives().post(receive_into(*buffer, adapter.device.index)),
                  "ibv_post_recv");
}

void QueuePair::give_back() {
    destroy();
    if (cq_) adapter.unclaim(*cq_, cq_entries_);
    if (SharedReceives* shared = adapter.shared_receives()) shared->remove_queue_pair();
    const std::lock_guard hold(domain_.lock);
    for (Buffer* buffer : own_receives) release(buffer);
}

void QueuePair::connect(const Remote& remote) {
    connect_with(remote.ece, [&] { move_to_rts(remote); });
}

void QueuePair::connect_with(Ece peers, const std::function<void()>& moves) {
    const bool has_options = adopt_ece(qp, offered_ece, peers);
    moves();
    if (has_options) agreed_ece = query_ece(qp);
}

void QueuePair::move_to_rts(const Remote& remote) {
    const QueuePairConfig& config = domain_.config.queue_pair;
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_RTR;
    attributes.ah_attr = remote.address;
    attributes.path_mtu = static_cast<ibv_mtu>(remote.mtu);
    attributes.dest_qp_num = remote.qpn;
    attributes.rq_psn = remote.psn;
    attributes.max_dest_rd_atomic = remote.reads_in_flight;
    attributes.min_rnr_timer = config.min_rnr_timer;
    succeeded(ibv_modify_qp(qp, &attributes,
                            IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
              "ibv_modify_qp to RTR");

    attributes.qp_state = IBV_QPS_RTS;
    attributes.sq_psn = psn;
    attributes.timeout = config.ack_timeout;
    attributes.retry_cnt = config.retry_count;
    attributes.rnr_retry = config.rnr_retry;
    attributes.max_rd_atomic = remote.reads_in_flight;
    succeeded(ibv_modify_qp(qp, &attributes,
                            IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
              "ibv_modify_qp to RTS");
}

void QueuePair::use(const std::function<void(ibv_qp*)>& calls) {
    DataLock::forbid("a verb on a queue pair");
    const std::lock_guard hold(mutex_);
    if (queues_) calls(qp);
}

void QueuePair::set_carrier_state(std::shared_ptr<CarrierState> state) {
    const std::lock_guard hold(mutex_);
    carrier_state_ = std::move(state);
}

bool QueuePair::flush() {
    bool in_error = false;
    use([&](ibv_qp* own) {
        ibv_qp_attr attributes{};
        attributes.qp_state = IBV_QPS_ERR;
        in_error = ibv_modify_qp(own, &attributes, IBV_QP_STATE) == 0;
        if (carrier_state_) carrier_state_->disconnect();
    });
    return in_error;
}

void QueuePair::destroy() {
    DataLock::forbid("ibv_destroy_qp");
    const std::lock_guard hold(mutex_);
    queues_.reset();
    carrier_state_.reset();
    charge_.reset();
    slot_.reset();
}

void QueuePair::leak() {
    if (queues_) queues_->leak();
}

}  // namespace openib
