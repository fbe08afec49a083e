// Verbs for queue pairs and shared receive queues.
#include "contrib/softhca/queue_pair.h"
#include "contrib/softhca/waits.h"

namespace softhca {
namespace {

// As with most providers, the cause is the return value alone: errno is left as it was.
int post_send(ibv_qp* handle, ibv_send_wr* request, ibv_send_wr** bad) {
    QueuePair& qp = QueuePair::of(handle);
    const int errno_before = errno;
    const std::lock_guard guard(qp.owner().mutex);
    const ibv_send_wr* first = request;
    const int error = zero_or_errno([&] {
        for (; request != nullptr; request = request->next) {
            require(qp.takes_posts());
            qp.sends().post(make_request(qp, *request));
        }
    });
    if (error != 0) *bad = request;
    if (request != first) {
        const unsigned port = std::max<unsigned>(qp.shared().attr.port_num, 1);
        count(qp.owner().counters(port), Counter::kDoorbells);
        qp.sends().run();
    }
    errno = errno_before;
    return error;
}

}  // namespace

void add_qp_verbs(verbs_context& verbs) {
    verbs.context.ops.post_send = post_send;
    verbs.context.ops.post_recv = [](ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** bad) {
        return QueuePair::of(qp).post_receives(request, bad);
    };
    verbs.context.ops.post_srq_recv = [](ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** bad) {
        return SharedReceiveQueue::of(srq).receives.post(request, bad);
    };
}

}  // namespace softhca

using namespace softhca;

extern "C" {

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
    return object_or_null([&]() -> ibv_qp* {
        Context& owner = Context::of(pd->context);
        await_command(owner);
        const std::lock_guard guard(owner.mutex);
        auto* qp = new QueuePair(pd, *qp_init_attr);
        qp_init_attr->cap = qp->capacity();
        return qp;
    });
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
    return zero_or_errno([&] {
        Context& owner = Context::of(qp->context);
        if ((attr_mask & IBV_QP_AV) != 0) await_neighbour(owner, attr->ah_attr);
        await_command(owner);
        const std::lock_guard guard(owner.mutex);
        QueuePair::of(qp).modify(*attr, attr_mask);
    });
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask, ibv_qp_init_attr* init_attr) {
    QueuePair& ours = QueuePair::of(qp);
    const std::lock_guard guard(ours.owner().mutex);
    *attr = ours.shared().attr;
    attr->qp_state = attr->cur_qp_state = ours.shared().state;
    attr->cap = ours.capacity();
    if ((attr_mask & IBV_QP_STATE) != 0) qp->state = attr->qp_state;
    *init_attr = {qp->qp_context,
                  qp->send_cq,
                  qp->recv_cq,
                  qp->srq,
                  attr->cap,
                  qp->qp_type,
                  ours.signals_all() ? 1 : 0};
    return 0;
}

int ibv_query_qp_data_in_order(ibv_qp* qp, ibv_wr_opcode /*op*/, uint32_t flags) {
    // Later versions of the header name these: a request for a mask, and its two bits.
    constexpr uint32_t kReturnCapabilities = 1;
    constexpr int kWholeMessageAndAligned128 = 3;
#if defined(__x86_64__) || defined(__i386__)
    constexpr bool kStoresKeepTheirOrder = true;
#else
    constexpr bool kStoresKeepTheirOrder = false;
#endif
    Context& context = Context::of(qp->context);
    const std::lock_guard guard(context.mutex);
    if (!kStoresKeepTheirOrder || !context.profile().in_order ||
        context.profile().adaptive_routing || context.hostile() != nullptr ||
        flags > kReturnCapabilities || qp->qp_type != IBV_QPT_RC ||
        QueuePair::of(qp).shared().state != IBV_QPS_RTS) {
        return 0;
    }
    const std::lock_guard fence(context.node().inbound);
    context.node().has_promised_order = true;
    return flags == kReturnCapabilities ? kWholeMessageAndAligned128 : 1;
}

int ibv_query_ece(ibv_qp* qp, ibv_ece* ece) {
    return zero_or_errno([&] {
        const std::lock_guard guard(QueuePair::of(qp).owner().mutex);
        *ece = QueuePair::of(qp).ece();
    });
}

int ibv_set_ece(ibv_qp* qp, ibv_ece* ece) {
    return zero_or_errno([&] {
        const std::lock_guard guard(QueuePair::of(qp).owner().mutex);
        QueuePair::of(qp).set_ece(*ece);
    });
}

int ibv_destroy_qp(ibv_qp* qp) {
    return zero_or_errno([&] {
        QueuePair& ours = QueuePair::of(qp);
        await_command(ours.owner());
        std::unique_lock guard(ours.owner().mutex);
        ours.withdraw();
        guard.unlock();
        await_fault(ours.owner(), FaultKind::kSlowDestroyQp);
        ours.unacknowledged.wait("ibv_destroy_qp");
        guard.lock();
        delete &ours;
    });
}

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
    return object_or_null([&]() -> ibv_srq* {
        Context& owner = Context::of(pd->context);
        const ibv_device_attr& limits = owner.limits();
        const ibv_srq_attr& attr = srq_init_attr->attr;
        const std::lock_guard guard(owner.mutex);
        owner.check_usable(FaultKind::kFailCreateSrq);
        require(limits.max_srq != 0, EOPNOTSUPP);
        require(owner.profile().srq == Feature::kWorks && attr.max_wr != 0 &&
                std::cmp_less_equal(attr.max_wr, limits.max_srq_wr) &&
                std::cmp_less_equal(attr.max_sge, limits.max_srq_sge));
        require(owner.usage.srqs < limits.max_srq, ENOMEM);
        auto* srq = new SharedReceiveQueue(owner, pd->handle, attr);
        srq->context = pd->context;
        srq->srq_context = srq_init_attr->srq_context;
        srq->pd = pd;
        srq->receives.shared().handle = srq;
        ++ProtectionDomain::of(pd).users;
        ++owner.usage.srqs;
        count(Counter::kLiveSrqs);
        return srq;
    });
}

int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* srq_attr, int srq_attr_mask) {
    return zero_or_errno([&] {
        ReceiveQueue& queue = SharedReceiveQueue::of(srq).receives.shared();
        // The device does not advertise IBV_DEVICE_SRQ_RESIZE.
        require(srq_attr_mask == IBV_SRQ_LIMIT && srq_attr->srq_limit <= queue.capacity);
        const std::lock_guard fence(Context::of(srq->context).node().inbound);
        queue.limit = srq_attr->srq_limit;
    });
}

int ibv_query_srq(ibv_srq* srq, ibv_srq_attr* srq_attr) {
    const ReceiveQueue& queue = SharedReceiveQueue::of(srq).receives.shared();
    const std::lock_guard fence(Context::of(srq->context).node().inbound);
    *srq_attr = {queue.capacity, queue.max_entries, queue.limit};
    return 0;
}

int ibv_destroy_srq(ibv_srq* srq) {
    return zero_or_errno([&] {
        Context& owner = Context::of(srq->context);
        SharedReceiveQueue& ours = SharedReceiveQueue::of(srq);
        std::unique_lock guard(owner.mutex);
        require(ours.users == 0, EBUSY);
        discard_events(owner, srq);
        guard.unlock();
        ours.unacknowledged.wait("ibv_destroy_srq");
        guard.lock();
        --ProtectionDomain::of(srq->pd).users;
        --owner.usage.srqs;
        count(Counter::kLiveSrqs, -1);
        delete &ours;
    });
}

}  // extern "C"
