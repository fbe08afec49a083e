// Commands for queue pairs. Their verbs wait for the firmware, so they run with no lock held.
#include <rdma/mlx5-abi.h>

#include "contrib/softhca/connectx/command.h"

namespace softhca::connectx {
namespace {

constexpr uint32_t kKnownQpFlags =
    MLX5_QP_FLAG_SCATTER_CQE | MLX5_QP_FLAG_ALLOW_SCATTER_CQE | MLX5_QP_FLAG_UAR_PAGE_INDEX;

// Calls `copy` on the fields that the kernel's structure and the verbs' have in common.
template <class Kernel, class Verbs, class Copy>
void pair_fields(Kernel& kernel, Verbs& verbs, Copy copy) {
    auto& address = verbs.ah_attr;
    for (size_t i = 0; i < sizeof kernel.dest.dgid; ++i)
        copy(kernel.dest.dgid[i], address.grh.dgid.raw[i]);
    copy(kernel.dest.flow_label, address.grh.flow_label);
    copy(kernel.dest.sgid_index, address.grh.sgid_index);
    copy(kernel.dest.hop_limit, address.grh.hop_limit);
    copy(kernel.dest.traffic_class, address.grh.traffic_class);
    copy(kernel.dest.dlid, address.dlid);
    copy(kernel.dest.sl, address.sl);
    copy(kernel.dest.src_path_bits, address.src_path_bits);
    copy(kernel.dest.static_rate, address.static_rate);
    copy(kernel.dest.is_global, address.is_global);
    copy(kernel.dest.port_num, address.port_num);
    copy(kernel.qkey, verbs.qkey);
    copy(kernel.rq_psn, verbs.rq_psn);
    copy(kernel.sq_psn, verbs.sq_psn);
    copy(kernel.dest_qp_num, verbs.dest_qp_num);
    copy(kernel.qp_access_flags, verbs.qp_access_flags);
    copy(kernel.pkey_index, verbs.pkey_index);
    copy(kernel.qp_state, verbs.qp_state);
    copy(kernel.cur_qp_state, verbs.cur_qp_state);
    copy(kernel.path_mtu, verbs.path_mtu);
    copy(kernel.max_rd_atomic, verbs.max_rd_atomic);
    copy(kernel.max_dest_rd_atomic, verbs.max_dest_rd_atomic);
    copy(kernel.min_rnr_timer, verbs.min_rnr_timer);
    copy(kernel.port_num, verbs.port_num);
    copy(kernel.timeout, verbs.timeout);
    copy(kernel.retry_cnt, verbs.retry_cnt);
    copy(kernel.rnr_retry, verbs.rnr_retry);
}

// All zeros on a device that has no options.
ibv_ece ece_of(ibv_qp& qp) {
    ibv_ece ece{};
    ibv_query_ece(&qp, &ece);
    return ece;
}

// The provider's buffer holds the receive queue, and then the send queue.
template <class Request>
void create_qp_from(Session& session, Command& command, const Request& request) {
    const auto driver = command.driver<mlx5_ib_create_qp>();
    require((driver.flags & ~kKnownQpFlags) == 0 &&
                (request.qp_type == IBV_QPT_RC || request.qp_type == IBV_QPT_UD),
            EOPNOTSUPP);
    const Cq& send_cq = look_up(session.cqs, request.send_cq_handle);
    const Cq& receive_cq = look_up(session.cqs, request.recv_cq_handle);
    Srq* srq = request.is_srq != 0 ? &look_up(session.srqs, request.srq_handle) : nullptr;
    const uint32_t stride = 1U << driver.rq_wqe_shift;
    const uint64_t receive_bytes = uint64_t{driver.rq_wqe_count} * stride;
    auto pinned = std::make_unique<PinnedBuffer>(
        session.context(), receive_bytes + uint64_t{driver.sq_wqe_count} * MLX5_SEND_WQE_BB);
    constexpr uint32_t kPointer = sizeof(mlx5_wqe_data_seg);
    ibv_qp_init_attr init{
        nullptr,
        send_cq.verbs,
        receive_cq.verbs,
        srq == nullptr ? nullptr : srq->verbs,
        {driver.sq_wqe_count, driver.rq_wqe_count, kLargestWqe / kPointer, stride / kPointer, 0},
        static_cast<ibv_qp_type>(request.qp_type),
        0};
    QueuePair& verbs =
        QueuePair::of(made(ibv_create_qp(look_up(session.pds, request.pd_handle), &init)));
    Qp qp{&verbs,      std::move(pinned),
          {},          {},
          srq,         {&session.async_file.value(), request.user_handle},
          driver.uidx, request.sq_sig_all != 0};

    // As in the kernel, a requester scatters only if it signals everything or has asked to.
    const bool scatters =
        request.qp_type == IBV_QPT_RC && (driver.flags & MLX5_QP_FLAG_SCATTER_CQE) != 0;
    const bool requester_scatters =
        scatters && (qp.signals_all || (driver.flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE) != 0);
    if (scatters) verbs.shared().small_message_bytes = receive_cq.ring.scatter_bytes();
    if (driver.sq_wqe_count != 0) {
        qp.sends.emplace(
            SendRing::Layout{driver.buf_addr + receive_bytes,
                             driver.db_addr + MLX5_SND_DBR * sizeof(__be32), driver.sq_wqe_count,
                             requester_scatters ? send_cq.ring.scatter_bytes() : 0},
            verbs);
    }
    if (srq == nullptr && driver.rq_wqe_count != 0) {
        qp.receives.emplace(
            ReceiveRing::Layout{driver.buf_addr, driver.db_addr + MLX5_RCV_DBR * sizeof(__be32),
                                driver.rq_wqe_count, stride, false},
            *verbs.shared().receives, std::bind_front(&QueuePair::post_receives, &verbs));
    }

    ib_uverbs_create_qp_resp reply{};
    reply.qp_handle = reply.qpn = enter(session.qps, verbs.qp_num, std::move(qp));
    reply.max_send_wr = request.max_send_wr;
    reply.max_recv_wr = request.max_recv_wr;
    reply.max_send_sge = request.max_send_sge;
    reply.max_recv_sge = request.max_recv_sge;
    reply.max_inline_data = request.max_inline_data;
    command.reply(reply);
    mlx5_ib_create_qp_resp driver_reply{};
    driver_reply.ece_options = ece_of(verbs).options;
    command.driver_reply(driver_reply);
}

}  // namespace

void create_qp(Session& session, Command& command) {
    if (!command.is_extended())
        return create_qp_from(session, command, command.core<ib_uverbs_create_qp>());
    const auto request = command.core<ib_uverbs_ex_create_qp>();
    require(request.comp_mask == 0 && request.create_flags == 0, EOPNOTSUPP);
    create_qp_from(session, command, request);
}

void modify_qp(Session& session, Command& command) {
    const auto request = command.core<ib_uverbs_modify_qp>();
    Qp& qp = look_up(session.qps, request.qp_handle);
    ibv_qp_attr attr{};
    pair_fields(request, attr,
                []<class Field>(auto from, Field& to) { to = static_cast<Field>(from); });
    if (request.attr_mask == IBV_QP_STATE && attr.qp_state == IBV_QPS_RESET) {
        const std::lock_guard guard(Adapter::get().mutex);
        session.stop(qp);
    }
    ibv_ece wanted = ece_of(*qp.verbs);
    wanted.options = command.driver<mlx5_ib_modify_qp>().ece_options;
    if (wanted.options != 0) done(ibv_set_ece(qp.verbs, &wanted));
    done(ibv_modify_qp(qp.verbs, &attr, static_cast<int>(request.attr_mask)));
    command.reply(ib_uverbs_ex_modify_qp_resp{0, sizeof(ib_uverbs_ex_modify_qp_resp)});
    command.driver_reply(
        mlx5_ib_modify_qp_resp{sizeof(mlx5_ib_modify_qp_resp), 0, ece_of(*qp.verbs).options, 0});
}

void query_qp(Session& session, Command& command) {
    const auto request = command.core<ib_uverbs_query_qp>();
    const Qp& qp = look_up(session.qps, request.qp_handle);
    ibv_qp_attr attr{};
    ibv_qp_init_attr init{};
    done(ibv_query_qp(qp.verbs, &attr, static_cast<int>(request.attr_mask), &init));
    ib_uverbs_query_qp_resp reply{};
    pair_fields(reply, attr, [](auto& to, auto from) { to = from; });
    reply.max_recv_wr = attr.cap.max_recv_wr;
    reply.max_recv_sge = attr.cap.max_recv_sge;
    reply.sq_sig_all = qp.signals_all ? 1 : 0;
    command.reply(reply);
}

void destroy_qp(Session& session, Command& command) {
    const uint32_t number = command.core<ib_uverbs_destroy_qp>().qp_handle;
    Qp& qp = look_up(session.qps, number);
    std::unique_lock guard(Adapter::get().mutex);
    session.stop(qp);
    command.reply(qp.events.finish());
    const auto removed = session.qps.extract(number);
    guard.unlock();
    done(ibv_destroy_qp(qp.verbs));
}

}  // namespace softhca::connectx
