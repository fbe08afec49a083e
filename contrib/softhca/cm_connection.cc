// An identifier's connection: InfiniBand's three-way handshake on RoCE, and MPA's two-way on iWARP.
#include <cstring>

#include "contrib/softhca/cm_id.h"

namespace softhca {
namespace {

constexpr Duration kWatchInterval = 100ms;

// RoCE carries private data in fields of a fixed size, and reports all of it.
void set_data(CmPacket& packet, const void* data, uint8_t length, bool iwarp) {
    const uint8_t field = packet.kind == CmKind::kRequest ? 56
                          : packet.kind == CmKind::kReply ? 196
                                                          : 148;
    if (data == nullptr) length = 0;
    require(iwarp || length <= field);
    if (length != 0) std::memcpy(packet.data.data(), data, length);
    packet.data_length = iwarp ? length : field;
}

uint8_t depth(uint8_t wanted, int most, uint8_t offered) {
    if (wanted == RDMA_MAX_RESP_RES) return std::min<int>(most, offered);
    require(wanted <= most);
    return wanted;
}

// Stands in for the peer's kernel, which ends the connections of a process that dies, and for the
// end of an iWARP queue pair's TCP stream.
void watch(Context& context, const std::weak_ptr<bool>& token, const CmPacket& alarm,
           uint32_t iwarp_qp) {
    context.at(Clock::now() + kWatchInterval, [&context, token, alarm, iwarp_qp] {
        if (token.expired()) return;
        Fabric& fabric = context.fabric();
        bool alive = static_cast<bool>(fabric.visit_node(alarm.from.channel));
        if (alive && iwarp_qp != 0) {
            const Visit own = fabric.visit_qp(iwarp_qp);
            alive = own && own.qp->state == IBV_QPS_RTS;
        }
        if (alive) return watch(context, token, alarm, iwarp_qp);
        post_packet(fabric, alarm);
    });
}

}  // namespace

CmPacket CmId::packet_for_peer(CmKind kind) const {
    return {.kind = kind, .from = self_, .to = peer_};
}

void CmId::enter(State state) {
    state_ = state;
    deadline_.reset();
    watch_.reset();
    if (state == State::kClosed || state == State::kPeerLeft) return;
    watch_peer();
    if (state != State::kConnecting && state != State::kAccepted &&
        state != State::kDisconnecting) {
        return;
    }
    deadline_ = std::make_shared<bool>();
    const CmPacket alarm{.kind = CmKind::kTimeout, .to = self_};
    const std::lock_guard guard(local_.context->mutex);
    local_.context->at(Clock::now() + settings().timeout,
                       [&fabric = *owner_.fabric, token = std::weak_ptr(deadline_), alarm] {
                           if (!token.expired()) post_packet(fabric, alarm);
                       });
}

void CmId::watch_peer() {
    if (peer_.channel == 0) return;
    watch_ = std::make_shared<bool>();
    const std::lock_guard guard(local_.context->mutex);
    watch(*local_.context, watch_, {.kind = CmKind::kPeerGone, .from = peer_, .to = self_},
          is_iwarp() && state_ == State::kConnected ? ours_.qp_number : 0);
}

CmPacket CmId::offer(CmKind kind, const rdma_conn_param* parameters) {
    require(parameters != nullptr || qp != nullptr);
    const rdma_conn_param usual{nullptr, 0, RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH, 0, 7, 7, 0, 0};
    const rdma_conn_param& wanted = parameters == nullptr ? usual : *parameters;
    const ibv_device_attr& limits = local_.context->limits();
    const bool replying = kind == CmKind::kReply;
    CmPacket packet = packet_for_peer(kind);
    set_data(packet, wanted.private_data, wanted.private_data_len, is_iwarp());
    packet.responder_resources = depth(wanted.responder_resources, limits.max_qp_rd_atom,
                                       replying ? theirs_.initiator_depth : UINT8_MAX);
    packet.initiator_depth = depth(wanted.initiator_depth, limits.max_qp_init_rd_atom,
                                   replying ? theirs_.responder_resources : UINT8_MAX);
    packet.retry_count = replying ? theirs_.retry_count : std::min<uint8_t>(wanted.retry_count, 7);
    packet.rnr_retry_count = std::min<uint8_t>(wanted.rnr_retry_count, 7);
    packet.qp_number = qp == nullptr ? wanted.qp_num : qp->qp_num;
    packet.srq = qp == nullptr ? wanted.srq : static_cast<uint8_t>(qp->srq != nullptr);
    packet.psn = replying ? ours_.psn : unique_number() & 0xffffffU;
    packet.mtu = static_cast<ibv_mtu>(path_.mtu);
    packet.tos = tos;
    // As in librdmacm, a reply names the requester's vendor, whatever the replier's is.
    if (!is_iwarp())
        packet.ece = {(replying ? theirs_.ece : local_ece).vendor_id, local_ece.options, 0};
    return packet;
}

void CmId::connect(const rdma_conn_param* parameters) {
    require(state_ == State::kRouteResolved);
    ours_ = offer(CmKind::kRequest, parameters);
    const SocketAddress target = peer_.address;
    for (const CmBinding& binding : bindings_of_port(*owner_.fabric, target.port)) {
        const ibv_gid& bound = binding.endpoint.address.ip;
        if (!binding.listening || !(is_zero(bound) || same_gid(bound, target.ip))) continue;
        const uint8_t port = answering_port(local_, target.ip, binding.endpoint.device);
        // A listener on exactly this address is worth waiting for while its link is down.
        if (port == 0 && (is_zero(bound) || peer_.channel != 0)) continue;
        peer_ = binding.endpoint;
        peer_.address = target;
    }
    enter(State::kConnecting);
    ours_.to = peer_;
    if (peer_.channel != 0) return transmit(local_, ours_);
    if (anyone_answers(local_, target.ip)) {
        post_packet(*owner_.fabric,
                    {.kind = CmKind::kReject, .to = self_, .status = kInvalidServiceId});
    }
}

void CmId::accept(const rdma_conn_param* parameters) {
    require(state_ == State::kRequested);
    ours_ = offer(CmKind::kReply, parameters);
    if (is_iwarp()) {
        start_iwarp_qp(true);
        enter(State::kConnected);
        report(RDMA_CM_EVENT_ESTABLISHED);
    } else {
        start_qp();
        enter(State::kAccepted);
    }
    transmit(local_, ours_, settings().accept_delay);
}

void CmId::establish() {
    require(state_ == State::kResponded);
    enter(State::kConnected);
    transmit(local_, packet_for_peer(CmKind::kReady));
}

void CmId::reject(const void* data, uint8_t length) {
    require(state_ == State::kRequested || state_ == State::kResponded);
    CmPacket packet = packet_for_peer(CmKind::kReject);
    packet.status = kRejectedByConsumer;
    set_data(packet, data, length, is_iwarp());
    enter(State::kClosed);
    transmit(local_, packet);
}

void CmId::disconnect() {
    require(state_ >= State::kConnecting);
    stop_qp();
    if (state_ != State::kAccepted && state_ != State::kConnected && state_ != State::kPeerLeft)
        return;
    transmit(local_, packet_for_peer(CmKind::kDisconnect));
    if (state_ == State::kPeerLeft) return enter(State::kClosed);
    enter(State::kDisconnecting);
    // On RoCE the event normally waits for the peer to disconnect as well.
    if (is_iwarp() || settings().disconnect_event == DisconnectEvent::kEarly) {
        post_packet(*owner_.fabric, {.kind = CmKind::kDisconnect, .to = self_});
    }
}

void CmId::close() {
    if (state_ == State::kRequested || state_ == State::kResponded) reject(nullptr, 0);
    if (state_ == State::kAccepted || state_ == State::kConnected || state_ == State::kPeerLeft) {
        if (is_iwarp()) stop_qp();
        transmit(local_, packet_for_peer(CmKind::kDisconnect));
    }
    enter(State::kClosed);
    owner_.forget(self_.serial);
}

std::unique_ptr<CmEvent> CmId::make_event(rdma_cm_event_type type, const CmPacket& packet) {
    auto made = std::make_unique<CmEvent>();
    made->pending = &unacknowledged;
    made->id = this;
    made->event = type;
    made->status = packet.status;
    made->data = packet.data;
    // The depths are told from the reader's side. iWARP's handshake has no room for the rest.
    rdma_conn_param& told = made->param.conn;
    told.private_data = packet.data_length == 0 ? nullptr : made->data.data();
    told.private_data_len = packet.data_length;
    told.responder_resources = packet.initiator_depth;
    told.initiator_depth = packet.responder_resources;
    if (local_.context != nullptr && !is_iwarp()) {
        told.retry_count = packet.retry_count;
        told.rnr_retry_count = packet.rnr_retry_count;
        told.srq = packet.srq;
        told.qp_num = packet.qp_number;
    }
    return made;
}

std::unique_ptr<CmEvent> CmId::receive(const CmPacket& packet) {
    switch (packet.kind) {
        case CmKind::kEvent:
            if (packet.event == RDMA_CM_EVENT_ADDR_RESOLVED) state_ = State::kAddressResolved;
            if (packet.event == RDMA_CM_EVENT_ADDR_ERROR) state_ = State::kBound;
            return make_event(static_cast<rdma_cm_event_type>(packet.event), packet);
        case CmKind::kRequest:
            return receive_request(packet);
        case CmKind::kReply:
            return receive_reply(packet);
        case CmKind::kReady:
            if (state_ != State::kAccepted) return nullptr;
            enter(State::kConnected);
            return make_event(RDMA_CM_EVENT_ESTABLISHED, packet);
        default:
            return receive_ending(packet);
    }
}

std::unique_ptr<CmEvent> CmId::receive_request(const CmPacket& packet) {
    const std::vector<LocalPort> ports = local_ports(owner_.fabric);
    const auto port = std::ranges::find_if(ports, [&](const LocalPort& candidate) {
        return candidate.context->node().id == packet.to.device &&
               same_gid(candidate.ip, packet.to.address.ip) &&
               answering_port(candidate, packet.from.address.ip, packet.from.device) != 0;
    });
    if (port == ports.end()) return nullptr;
    CmId& child = *new CmId(owner_, context);
    child.self_.address = packet.to.address;
    child.attach(*port);
    child.peer_ = packet.from;
    child.theirs_ = packet;
    child.tos = packet.tos;
    // What rdma_init_qp_attr goes by until rdma_accept has said otherwise.
    child.ours_.psn = unique_number() & 0xffffffU;
    child.ours_.responder_resources = packet.initiator_depth;
    child.ours_.initiator_depth = packet.responder_resources;
    child.ours_.retry_count = packet.retry_count;
    child.show_addresses();
    child.describe_path(packet.mtu);
    child.enter(State::kRequested);
    std::unique_ptr<CmEvent> made = child.make_event(RDMA_CM_EVENT_CONNECT_REQUEST, packet);
    made->listen_id = this;
    made->pending = &unacknowledged;  // as in librdmacm, it holds up the listener's destruction
    return made;
}

std::unique_ptr<CmEvent> CmId::receive_reply(const CmPacket& packet) {
    CmPacket refusal{.kind = CmKind::kReject, .to = packet.from, .status = kRejectedByConsumer};
    if (state_ != State::kConnecting) {
        transmit(local_, refusal);
        return nullptr;
    }
    peer_ = packet.from;
    theirs_ = packet;
    if (!is_iwarp()) {
        ours_.responder_resources = packet.initiator_depth;
        ours_.initiator_depth = packet.responder_resources;
    }
    enter(State::kResponded);
    if (!is_iwarp() && qp == nullptr) return make_event(RDMA_CM_EVENT_CONNECT_RESPONSE, packet);
    const int error = zero_or_errno([&] {
        if (is_iwarp()) {
            start_iwarp_qp(false);
            enter(State::kConnected);
        } else {
            start_qp();
            establish();
        }
    });
    if (error == 0) return make_event(RDMA_CM_EVENT_ESTABLISHED, packet);
    stop_qp();
    reject(nullptr, 0);
    return make_event(RDMA_CM_EVENT_CONNECT_ERROR, {.status = -error});
}

std::unique_ptr<CmEvent> CmId::receive_ending(const CmPacket& packet) {
    const State before = state_;
    const bool timed_out = packet.kind == CmKind::kTimeout;
    if (before < State::kConnecting || before >= State::kPeerLeft || (timed_out && !deadline_)) {
        return nullptr;
    }
    const bool was_connected = before >= State::kConnected ||
                               (before != State::kConnecting && packet.kind == CmKind::kDisconnect);
    const bool owes_answer = was_connected && before != State::kDisconnecting && !is_iwarp();
    enter(owes_answer ? State::kPeerLeft : State::kClosed);
    if (!was_connected) {
        if (timed_out) return make_event(RDMA_CM_EVENT_UNREACHABLE, {.status = -ETIMEDOUT});
        stop_qp();
        CmPacket refusal = packet;
        if (packet.kind != CmKind::kReject) refusal.status = kRejectedByConsumer;
        if (is_iwarp()) {
            refusal.status = refusal.status == kInvalidServiceId ? -ECONNREFUSED : -ECONNRESET;
        }
        return make_event(RDMA_CM_EVENT_REJECTED, refusal);
    }
    if (is_iwarp()) stop_qp();
    const int status = timed_out ? -ETIMEDOUT : 0;
    switch (settings().disconnect_event) {
        case DisconnectEvent::kLate:
            report(RDMA_CM_EVENT_DISCONNECTED, status, settings().late_disconnect_delay);
            return nullptr;
        case DisconnectEvent::kNever:
            return nullptr;
        default:
            return make_event(RDMA_CM_EVENT_DISCONNECTED, {.status = status});
    }
}

}  // namespace softhca
