#include "contrib/bench/scale/crowd.h"

#include <fmt/format.h>

namespace openib::scale {

Crowd::Crowd(const Port& port, uint32_t peers) : peers_(peers) {
    ibv_pd* domain = port.device->domain.get();
    region_.reset(created(
        ibv_reg_mr(domain, receives_.data(), kDepth * sizeof(Receive), IBV_ACCESS_LOCAL_WRITE),
        "ibv_reg_mr"));
    cq_.reset(
        created(ibv_create_cq(domain->context, 2 * kDepth, nullptr, nullptr, 0), "ibv_create_cq"));
    ibv_ah_attr vector{};
    vector.dlid = port.card.lid;
    vector.port_num = port.number;
    address_.reset(created(ibv_create_ah(domain, &vector), "ibv_create_ah"));

    ibv_qp_init_attr creation{};
    creation.send_cq = creation.recv_cq = cq_.get();
    creation.qp_type = IBV_QPT_UD;
    creation.cap = {kDepth, kDepth, 1, 1, sizeof(Datagram)};
    creation.sq_sig_all = 1;
    qp_.reset(created(ibv_create_qp(domain, &creation), "ibv_create_qp"));
    ibv_qp_attr attributes{};
    attributes.port_num = port.number;
    attributes.qkey = kQueueKey;
    for (const auto& [state, fields] :
         {std::pair<ibv_qp_state, int>(IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
          {IBV_QPS_RTR, 0},
          {IBV_QPS_RTS, IBV_QP_SQ_PSN}}) {
        attributes.qp_state = state;
        succeeded(ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE | fields), "ibv_modify_qp");
    }
    for (Receive& receive : receives_) post_receive(receive);
}

std::optional<Bytes> Crowd::fetch_card(ProcessName process) {
    Card card = engine_card_;
    card.host = fmt::format("node{:04}", process.rank / kRanksPerHost);
    card.secret = uint64_t{process.rank} << 1 | 1;
    card.ports[0].datagram_qpn = qp_->qp_num;
    return encode_card(card);
}

void Crowd::answer() {
    for (ibv_wc completion; ibv_poll_cq(cq_.get(), 1, &completion) == 1;) {
        if (completion.status != IBV_WC_SUCCESS) throw Error(ibv_wc_status_str(completion.status));
        if (completion.opcode != IBV_WC_RECV) continue;
        Receive& receive = receives_[completion.wr_id];
        if (receive.datagram.header.kind == Kind::kMessage) reply_to(receive.datagram);
        post_receive(receive);
    }
}

void Crowd::post_receive(Receive& receive) {
    ibv_sge segment{reinterpret_cast<uintptr_t>(&receive), sizeof receive, region_->lkey};
    ibv_recv_wr request{static_cast<uint64_t>(&receive - receives_.data()), nullptr, &segment, 1};
    ibv_recv_wr* refused = nullptr;
    succeeded(ibv_post_recv(qp_.get(), &request, &refused), "ibv_post_recv");
}

void Crowd::reply_to(const Datagram& heard) {
    Datagram reply = heard;
    std::swap(reply.outer.secret, reply.outer.reply_secret);
    reply.outer.from.rank = heard.outer.secret >> 1;
    reply.header.ack = heard.header.sequence + 1;
    ibv_sge segment{reinterpret_cast<uintptr_t>(&reply), sizeof reply, 0};
    ibv_send_wr request{};
    request.opcode = IBV_WR_SEND;
    request.send_flags = IBV_SEND_INLINE;
    request.sg_list = &segment;
    request.num_sge = 1;
    request.wr.ud = {address_.get(), engine_card_.ports[0].datagram_qpn, kQueueKey};
    ibv_send_wr* refused = nullptr;
    succeeded(ibv_post_send(qp_.get(), &request, &refused), "ibv_post_send");
}

}  // namespace openib::scale
