#include "contrib/softhca/queue_pair.h"

#include "contrib/softhca/queues.h"

namespace softhca {
namespace {

constexpr uint32_t kMask24 = 0xffffff;

struct Transition {
    ibv_qp_type type;
    ibv_qp_state from;
    ibv_qp_state to;
    int required;
    int optional;
};

constexpr int kRcInit = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int kUdInit = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
constexpr int kRcRunning = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
constexpr auto kTransitions = std::to_array<Transition>({
    {IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_INIT, kRcInit, 0},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_INIT, 0, kRcInit},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
         IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPT_RC, IBV_QPS_RTR, IBV_QPS_RTS,
     IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
     kRcRunning},
    {IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_RTS, 0, kRcRunning},
    {IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT, kUdInit, 0},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_INIT, 0, kUdInit},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
});

bool is_allowed(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to, int mask) {
    mask &= ~IBV_QP_STATE;
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR) return mask == 0;
    return std::ranges::any_of(kTransitions, [&](const Transition& rule) {
        return rule.type == type && rule.from == from && rule.to == to &&
               (mask & ~rule.optional) == rule.required;
    });
}

void check_creation(Context& context, const ibv_qp_init_attr& init) {
    context.check_usable(FaultKind::kFailCreateQp);
    const DeviceProfile& device = context.profile();
    if (init.qp_type != IBV_QPT_RC) {
        require(init.qp_type == IBV_QPT_UD && device.ud != Feature::kAbsent, EOPNOTSUPP);
        require(device.ud == Feature::kWorks);
    }
    require(init.send_cq != nullptr && init.send_cq->context == context.handle());
    require(init.recv_cq != nullptr && init.recv_cq->context == context.handle());
    require(init.srq == nullptr || init.srq->context == context.handle());
    const auto within = [&](uint32_t requests, uint32_t entries) {
        return std::cmp_less_equal(requests, device.attr.max_qp_wr) &&
               std::cmp_less_equal(entries, device.attr.max_sge);
    };
    require(within(init.cap.max_send_wr, init.cap.max_send_sge));
    require(init.srq != nullptr || within(init.cap.max_recv_wr, init.cap.max_recv_sge));
    require(init.cap.max_inline_data <= device.max_inline);
    require(std::cmp_less(context.qps.size(), device.attr.max_qp), ENOMEM);
}

}  // namespace

QueuePair::QueuePair(ibv_pd* domain, const ibv_qp_init_attr& init)
    : ibv_qp{},
      owner_(Context::of(domain->context)),
      capacity_(init.cap),
      signals_all_(init.sq_sig_all != 0),
      shared_(owner_.heap().make<SharedQp>()),
      sends_(owner_, *this) {
    check_creation(owner_, init);
    context = domain->context;
    qp_context = init.qp_context;
    pd = domain;
    send_cq = init.send_cq;
    recv_cq = init.recv_cq;
    srq = init.srq;
    qp_type = init.qp_type;
    if (srq == nullptr) {
        receives_.emplace(owner_.heap(), pd->handle, capacity_.max_recv_wr, capacity_.max_recv_sge);
        shared_->receives = &receives_->shared();
    } else {
        capacity_.max_recv_wr = capacity_.max_recv_sge = 0;
        shared_->receives = &SharedReceiveQueue::of(srq).receives.shared();
    }
    shared_->handle = this;
    shared_->domain = pd->handle;
    shared_->type = qp_type;
    shared_->receive_cq = &CompletionQueue::of(recv_cq).shared();
    pin_ =
        Pin(owner_.pins(), Pinned::kQueue, owner_.profile().queue_memory.of_qp(qp_type, capacity_));
    owner_.fabric().publish(owner_.node(), *shared_, owner_.profile().adapter_qps);
    count(owner_.device_counters(), Counter::kCreatedQps);
    qp_num = shared_->number;
    owner_.qps[qp_num] = this;
    adjust_users(1);
}

QueuePair::~QueuePair() { adjust_users(-1); }

void QueuePair::adjust_users(int change) {
    ProtectionDomain::of(pd).users += change;
    CompletionQueue::of(send_cq).users += change;
    CompletionQueue::of(recv_cq).users += change;
    if (srq != nullptr) SharedReceiveQueue::of(srq).users += change;
    raise_peak(Counter::kPeakQps, count(Counter::kLiveQps, change));
}

void QueuePair::withdraw() {
    reset();
    owner_.fabric().withdraw(owner_.node(), *shared_);
    owner_.forget(*this);
    discard_events(owner_, static_cast<ibv_qp*>(this));
}

void QueuePair::check_values(const ibv_qp_attr& attr, int mask) {
    const auto check = [&](int field, bool valid) { require((mask & field) == 0 || valid); };
    const ibv_device_attr& limits = owner_.limits();
    const unsigned number = (mask & IBV_QP_PORT) != 0 ? attr.port_num : shared_->attr.port_num;
    require(owner_.has_port(number));
    const Port& port = owner_.node().port(number);
    check(IBV_QP_PKEY_INDEX, attr.pkey_index < port.attr.pkey_tbl_len);
    check(IBV_QP_AV, attr.ah_attr.port_num == number && port.accepts_address(attr.ah_attr));
    check(IBV_QP_PATH_MTU, attr.path_mtu >= IBV_MTU_256 && attr.path_mtu <= port.attr.max_mtu);
    check(IBV_QP_DEST_QPN, attr.dest_qp_num <= kMask24);
    check(IBV_QP_MAX_DEST_RD_ATOMIC, attr.max_dest_rd_atomic <= limits.max_qp_rd_atom);
    check(IBV_QP_MAX_QP_RD_ATOMIC, attr.max_rd_atomic <= limits.max_qp_init_rd_atom);
    check(IBV_QP_MIN_RNR_TIMER, attr.min_rnr_timer <= 31);
    check(IBV_QP_TIMEOUT, attr.timeout <= 31);
    check(IBV_QP_RETRY_CNT, attr.retry_cnt <= 7);
    check(IBV_QP_RNR_RETRY, attr.rnr_retry <= 7);
}

ibv_ece QueuePair::ece() const {
    require(owner_.profile().ece_options != 0, EOPNOTSUPP);
    return {std::max(owner_.limits().vendor_id, 1U), reported_ece_, 0};
}

void QueuePair::set_ece(const ibv_ece& wanted) {
    require(wanted.vendor_id == ece().vendor_id && wanted.comp_mask == 0);
    wanted_ece_ = wanted.options;
    reported_ece_ = 0;
}

void QueuePair::modify(const ibv_qp_attr& attr, int mask) {
    const ibv_qp_state from = shared_->state;
    const ibv_qp_state to = (mask & IBV_QP_STATE) != 0 ? attr.qp_state : from;
    if (to == IBV_QPS_ERR || to == IBV_QPS_RESET) {
        require(is_allowed(qp_type, from, to, mask));
        if (to == IBV_QPS_RESET) reset();
        if (to == IBV_QPS_ERR) fail(std::nullopt);
        sends_.run();
    } else if (owner_.is_iwarp()) {
        // Only the connection manager addresses an iWARP queue pair, and starts it.
        owner_.check_usable(FaultKind::kFailModifyQp);
        require(from != IBV_QPS_ERR && to >= from && (to < IBV_QPS_RTS || to == from));
        apply(attr, mask & (IBV_QP_STATE | IBV_QP_ACCESS_FLAGS));
    } else {
        owner_.check_usable(FaultKind::kFailModifyQp);
        require(is_allowed(qp_type, from, to, mask));
        check_values(attr, mask);
        apply(attr, mask);
    }
    state = to;
}

void QueuePair::apply(const ibv_qp_attr& attr, int mask) {
    const std::lock_guard fence(owner_.node().inbound);
    require(shared_->state != IBV_QPS_ERR);  // a peer may just have failed it
    const auto copy = [&](int field, auto member) {
        if ((mask & field) != 0) shared_->attr.*member = attr.*member;
    };
    copy(IBV_QP_PORT, &ibv_qp_attr::port_num);
    copy(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index);
    copy(IBV_QP_QKEY, &ibv_qp_attr::qkey);
    copy(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
    copy(IBV_QP_AV, &ibv_qp_attr::ah_attr);
    copy(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
    copy(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
    copy(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
    copy(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
    copy(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
    copy(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
    copy(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
    copy(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
    copy(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
    copy(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
    if (const auto wanted = std::exchange(wanted_ece_, std::nullopt)) {
        shared_->ece_options = reported_ece_ = *wanted & owner_.profile().ece_options;
    }
    if ((mask & IBV_QP_DEST_QPN) != 0)
        note(owner_.device_counters(), Counter::kEceOptions, shared_->ece_options);
    if ((mask & IBV_QP_RQ_PSN) != 0) shared_->expected_psn = attr.rq_psn & kMask24;
    if ((mask & IBV_QP_SQ_PSN) != 0) sends_.start_at(attr.sq_psn & kMask24);
    if ((mask & IBV_QP_STATE) != 0) shared_->state = attr.qp_state;
}

void QueuePair::fail(std::optional<ibv_event_type> event,
                     const std::function<void()>& report_cause) {
    {
        const std::lock_guard fence(owner_.node().inbound);
        fail_qp(owner_.node(), *shared_, event, report_cause);
    }
    hang_up();
}

// An iWARP connection is a TCP stream, so the peer learns of its end if the link works.
void QueuePair::hang_up() {
    const ibv_qp_attr& attr = shared_->attr;
    if (!owner_.is_iwarp() || attr.dest_qp_num == 0) return;
    const Visit peer = owner_.fabric().visit_qp(attr.dest_qp_num);
    if (peer && peer.qp->attr.dest_qp_num == qp_num &&
        reaches(owner_.node().port(attr.port_num), attr.ah_attr,
                peer.node->port(peer.qp->attr.port_num))) {
        fail_qp(*peer.node, *peer.qp, std::nullopt);
    }
}

void QueuePair::reset() {
    hang_up();
    {
        const std::lock_guard fence(owner_.node().inbound);
        shared_->state = IBV_QPS_RESET;
        shared_->attr = {};
        shared_->ece_options = 0;
        shared_->must_listen_first = false;
    }
    CompletionQueue::of(send_cq).purge(qp_num);
    if (recv_cq != send_cq) CompletionQueue::of(recv_cq).purge(qp_num);
    sends_.reset();
    if (receives_) {
        ReceiveQueue& queue = receives_->shared();
        queue.retired = queue.head = queue.tail;
    }
}

int QueuePair::post_receives(ibv_recv_wr* request, ibv_recv_wr** bad) {
    if (!receives_ || shared_->state == IBV_QPS_RESET || !takes_posts()) {
        *bad = request;
        return EINVAL;
    }
    const int error = receives_->post(request, bad);
    if (shared_->state == IBV_QPS_ERR) {
        const std::lock_guard fence(owner_.node().inbound);
        flush_receives(owner_.node(), *shared_);
    }
    return error;
}

}  // namespace softhca
