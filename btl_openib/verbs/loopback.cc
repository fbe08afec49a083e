#include "btl_openib/verbs/loopback.h"

namespace openib {
namespace {

QpHandle create_loopback(const Driver& driver, const CompletionQueue& completions,
                         const ReceiveQueue* shared, ibv_qp_type type, uint32_t depth,
                         uint32_t max_inline) {
    ibv_qp_init_attr creation{};
    creation.send_cq = creation.recv_cq = completions.handle();
    creation.srq = shared ? shared->shared_handle() : nullptr;
    creation.qp_type = type;
    creation.cap = {depth, shared ? 0 : depth, 1, shared ? 0U : 1U, max_inline};
    return QpHandle(created(driver.create_qp(creation), "ibv_create_qp"));
}

}  // namespace

Loopback::Loopback(Driver& driver, CompletionQueue& completions, ReceiveQueue* shared,
                   ibv_qp_type type, const LoopbackRoute& route, uint32_t depth)
    : max_inline(type == IBV_QPT_RC ? driver.device.limits.max_inline
                                    : driver.device.limits.max_datagram_inline),
      queues(driver, create_loopback(driver, completions, shared, type, depth, max_inline),
             completions, shared),
      sends(queues, max_inline),
      receives(shared ? *shared : queues.receives()),
      route_(route),
      atomics_(driver.device.limits.atomics) {
    connect();
    if (type != IBV_QPT_UD) return;
    ibv_ah_attr address = route.address;
    address_.reset(created(ibv_create_ah(driver.device.domain.get(), &address), "ibv_create_ah"));
    vector_ = driver.vector_of(address_.get());
}

void Loopback::connect() {
    ibv_qp* qp = queues.qp();
    ibv_qp_attr attributes{};
    attributes.port_num = route_.address.port_num;
    attributes.pkey_index = route_.pkey_index;
    attributes.qkey = kQueueKey;
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                                 (atomics_ ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    attributes.ah_attr = route_.address;
    attributes.path_mtu = IBV_MTU_256;
    attributes.dest_qp_num = qp->qp_num;
    attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 1;
    attributes.min_rnr_timer = 1;
    attributes.timeout = 14;
    attributes.retry_cnt = attributes.rnr_retry = 6;
    const auto move_to = [&](ibv_qp_state state, int common, int for_rc, int for_ud) {
        attributes.qp_state = state;
        const int fields = IBV_QP_STATE | common | (qp->qp_type == IBV_QPT_RC ? for_rc : for_ud);
        succeeded(ibv_modify_qp(qp, &attributes, fields), "ibv_modify_qp");
    };
    move_to(IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX, IBV_QP_ACCESS_FLAGS, IBV_QP_QKEY);
    move_to(IBV_QPS_RTR, 0,
            IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
            0);
    move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN,
            IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC, 0);
}

}  // namespace openib
