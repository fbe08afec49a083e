#include "btl_openib/connect/datagram_carrier.h"

#include <algorithm>

namespace openib {
namespace {

constexpr uint32_t kQueueKey = 0x6f696221;
constexpr uint32_t kSlotSize = 192;
static_assert(sizeof(ibv_grh) + sizeof(Handshake) <= kSlotSize);

uint32_t fitted(uint32_t wanted, const DeviceLimits& limits) {
    return std::max(std::min({wanted, limits.max_qp_depth, limits.max_cq_depth / 2}), 1U);
}

}  // namespace

DatagramCarrier::DatagramCarrier(Port& port, RegistrationCache& cache,
                                 const QueuePairConfig& config, uint32_t receives)
    : port_(port),
      config_(config),
      sends_(fitted(kSendSlots, port.device->limits)),
      receives_(fitted(receives, port.device->limits)),
      slab_(cache, size_t{sends_ + receives_} * kSlotSize, kLocalWrite) {
    ibv_context* context = port.device->context.get();
    channel_.reset(created(ibv_create_comp_channel(context), "ibv_create_comp_channel"));
    set_nonblocking(channel_->fd);
    cq_.reset(created(
        ibv_create_cq(context, static_cast<int>(sends_ + receives_), nullptr, channel_.get(), 0),
        "ibv_create_cq"));
    ibv_qp_init_attr creation{};
    creation.send_cq = creation.recv_cq = cq_.get();
    creation.qp_type = IBV_QPT_UD;
    creation.sq_sig_all = 1;
    creation.cap = {sends_, receives_, 1, 1, 0};
    qp_.reset(created(ibv_create_qp(port.device->domain.get(), &creation), "ibv_create_qp"));
    restart();
}

// Going through RESET keeps the queue pair's number, which is on our card.
void DatagramCarrier::restart() {
    ibv_qp_attr attributes{};
    const auto move_to = [&](ibv_qp_state state, int fields) {
        attributes.qp_state = state;
        succeeded(ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE | fields), "ibv_modify_qp");
    };
    if (broken_) {
        move_to(IBV_QPS_RESET, 0);
        for (ibv_wc stale; ibv_poll_cq(cq_.get(), 1, &stale) > 0;) continue;
        in_flight_ = {};
    }
    attributes.port_num = port_.number;
    attributes.pkey_index = port_.pkey_indices.empty() ? 0 : port_.pkey_indices.front();
    attributes.qkey = kQueueKey;
    move_to(IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY);
    succeeded(ibv_req_notify_cq(cq_.get(), 0), "ibv_req_notify_cq");
    for (uint32_t slot = sends_; slot < sends_ + receives_; ++slot) post_receive(slot);
    move_to(IBV_QPS_RTR, 0);
    move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN);
    broken_ = false;
}

void DatagramCarrier::flush() {
    try {
        if (broken_ && port_.active) restart();
        if (broken_) outbox_.clear();
        for (uint32_t slot = 0; slot < sends_ && !outbox_.empty(); ++slot) {
            if (in_flight_[slot]) continue;
            const Outgoing outgoing = outbox_.front();
            outbox_.pop_front();
            post_send(slot, outgoing);
        }
    } catch (const std::exception&) {
        // To the handshake this is a lost datagram, which it sends again.
        if (broken_) outbox_.clear();
    }
}

void DatagramCarrier::post_send(uint32_t slot, const Outgoing& outgoing) {
    ibv_ah_attr destination = address_vector(port_, outgoing.path, config_);
    AddressHandle address(ibv_create_ah(port_.device->domain.get(), &destination));
    if (!address) return;
    std::memcpy(slab_.data() + size_t{slot} * kSlotSize, &outgoing.message, sizeof(Handshake));
    ibv_sge segment = segment_of(slot, sizeof(Handshake));
    ibv_send_wr request{};
    request.wr_id = slot;
    request.opcode = IBV_WR_SEND;
    request.sg_list = &segment;
    request.num_sge = 1;
    request.wr.ud = {address.get(), outgoing.path.remote_datagram_qpn, kQueueKey};
    ibv_send_wr* refused = nullptr;
    const int code = ibv_post_send(qp_.get(), &request, &refused);
    if (code == 0) in_flight_[slot] = std::move(address);
    broken_ = broken_ || (code != 0 && code != ENOMEM);
}

void DatagramCarrier::receive(HandshakeSink& sink) {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    while (ibv_get_cq_event(channel_.get(), &cq, &context) == 0) ibv_ack_cq_events(cq, 1);
    ibv_req_notify_cq(cq_.get(), 0);
    for (ibv_wc completion; ibv_poll_cq(cq_.get(), 1, &completion) > 0;) {
        const auto slot = static_cast<uint32_t>(completion.wr_id);
        if (completion.status != IBV_WC_SUCCESS) {
            broken_ = true;
        } else if (slot < sends_) {
            in_flight_[slot].reset();
        } else {
            const ByteView datagram(
                slab_.data() + size_t{slot} * kSlotSize,
                std::clamp<size_t>(completion.byte_len, sizeof(ibv_grh), kSlotSize));
            const auto message = decode_handshake(datagram.subspan(sizeof(ibv_grh)));
            post_receive(slot);
            if (message && message->to_port == port_.index)
                sink.on_message(*message, CarrierKind::kDatagram);
        }
    }
}

void DatagramCarrier::post_receive(uint32_t slot) {
    ibv_sge segment = segment_of(slot, kSlotSize);
    ibv_recv_wr request{slot, nullptr, &segment, 1};
    ibv_recv_wr* refused = nullptr;
    if (ibv_post_recv(qp_.get(), &request, &refused) != 0) broken_ = true;
}

ibv_sge DatagramCarrier::segment_of(uint32_t slot, uint32_t size) const {
    return {reinterpret_cast<uintptr_t>(slab_.data()) + size_t{slot} * kSlotSize, size,
            slab_.local_keys()[port_.device->index]};
}

}  // namespace openib
