// What the connection manager does to queue pairs.
#include "contrib/softhca/cm_id.h"
#include "contrib/softhca/queue_pair.h"
#include "contrib/softhca/waits.h"

namespace softhca {
namespace {

// An iWARP adapter finds a queue pair by its number, in whichever context it was made.
bool with_qp(Context& device, uint32_t number, const std::function<void(QueuePair&)>& use) {
    const std::lock_guard guard(process().mutex);
    for (Context* context : process().contexts) {
        if (&context->fabric() != &device.fabric() ||
            context->limits().node_guid != device.limits().node_guid) {
            continue;
        }
        const std::lock_guard context_guard(context->mutex);
        if (const auto found = context->qps.find(number); found != context->qps.end()) {
            use(*found->second);
            return true;
        }
    }
    return false;
}

}  // namespace

int CmId::qp_attributes(ibv_qp_attr& attr) const {
    require(local_.context != nullptr);
    const ibv_qp_state state = attr.qp_state;
    require(state >= IBV_QPS_INIT && state <= IBV_QPS_RTS);
    attr = {};
    attr.qp_state = state;
    attr.port_num = port_num;
    if (is_iwarp()) {
        attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        return state == IBV_QPS_RTS ? IBV_QP_PORT
                                    : IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT;
    }
    if (state == IBV_QPS_INIT) {
        // Before the handshake no rights are given, so this step has to be taken again after it.
        if (state_ >= State::kConnecting) attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
        if (ours_.responder_resources != 0) {
            attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        }
        return IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    }
    require(state_ >= State::kResponded && state_ <= State::kConnected);
    if (state == IBV_QPS_RTR) {
        attr.ah_attr = local_.route_to(peer_.address.ip, tos);
        attr.path_mtu = static_cast<ibv_mtu>(path_.mtu);
        attr.dest_qp_num = theirs_.qp_number;
        attr.rq_psn = theirs_.psn;
        attr.max_dest_rd_atomic = ours_.responder_resources;
        return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    }
    attr.sq_psn = ours_.psn;
    attr.timeout = ack_timeout;
    attr.retry_cnt = ours_.retry_count;
    attr.rnr_retry = theirs_.rnr_retry_count;
    attr.max_rd_atomic = ours_.initiator_depth;
    return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
           IBV_QP_MAX_QP_RD_ATOMIC;
}

void CmId::move_qp(ibv_qp_state state) {
    ibv_qp_attr attr{};
    attr.qp_state = state;
    const int mask = qp_attributes(attr);
    const int error = ibv_modify_qp(qp, &attr, mask);
    require(error == 0, error);
}

void CmId::start_qp() {
    if (qp == nullptr) return;
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) move_qp(state);
}

void CmId::start_iwarp_qp(bool accepting) {
    ibv_qp_attr attr{};
    attr.qp_state = IBV_QPS_RTS;
    attr.port_num = port_num;
    attr.qp_access_flags =
        IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    attr.ah_attr = local_.route_to(peer_.address.ip, tos);
    attr.path_mtu = IBV_MTU_256;  // TCP cuts the stream to fit any link
    attr.dest_qp_num = theirs_.qp_number;
    attr.max_dest_rd_atomic = ours_.responder_resources;
    attr.max_rd_atomic = std::min(ours_.initiator_depth, theirs_.responder_resources);
    attr.timeout = 16;  // with the retries, the stream outlasts two seconds of silence
    attr.retry_cnt = 7;
    await_command(*local_.context);
    require(with_qp(*local_.context, ours_.qp_number, [&](QueuePair& ours) {
        require(ours.shared().state < IBV_QPS_RTS);
        ours.shared().must_listen_first = accepting;
        ours.apply(attr, ~0);
    }));
}

// On RoCE, a queue pair that the program made itself is left to the program.
void CmId::stop_qp() {
    if (qp != nullptr) {
        ibv_qp_attr attr{};
        attr.qp_state = IBV_QPS_ERR;
        ibv_modify_qp(qp, &attr, IBV_QP_STATE);
    } else if (is_iwarp()) {
        bool was_running = false;
        with_qp(*local_.context, ours_.qp_number, [&](QueuePair& ours) {
            if (ours.shared().attr.dest_qp_num == 0) return;
            was_running = ours.shared().state != IBV_QPS_ERR;
            ours.fail(std::nullopt);
            ours.sends().run();
        });
        if (was_running) await_command(*local_.context);
    }
}

}  // namespace softhca
