#include "btl_openib/connect/rdmacm_carrier.h"

#include <fmt/format.h>
#include <netinet/in.h>

#include <algorithm>
#include <cerrno>

#include "btl_openib/base/error.h"
#include "btl_openib/fabric/address.h"

namespace openib {
namespace {

constexpr int kListenBacklog = 4096;
constexpr int kListenAttempts = 64;
constexpr auto kLastWaitForConnect = std::chrono::milliseconds(200);

union SocketAddress {
    sockaddr_in6 ipv6;
    sockaddr_in ipv4;
    sockaddr any;
};

SocketAddress socket_address(const Gid& gid, uint16_t port) {
    const auto ip = std::bit_cast<in6_addr>(gid);
    SocketAddress address{};
    if (IN6_IS_ADDR_V4MAPPED(&ip)) {
        address.ipv4 = {AF_INET, htons(port), {}, {}};
        std::memcpy(&address.ipv4.sin_addr, &gid[kIpv4MappedBits / 8], sizeof(in_addr));
    } else {
        address.ipv6 = {AF_INET6, htons(port), 0, ip, 0};
    }
    return address;
}

// A link-local address would need a scope, which means nothing on another host.
bool can_listen_on(const PortAddress& address) {
    return (address.kind == AddressKind::kRoceV2 || address.kind == AddressKind::kIwarp) &&
           !is_link_local(address.gid);
}

bool runs_on(const rdma_cm_id& id, const Port& port) {
    return id.verbs && port.device->name == ibv_get_device_name(id.verbs->device) &&
           id.port_num == port.number;
}

// The connection manager's own messages have fields for these. A kernel that is too old for them
// sends zeros, so neither end uses any option.
void announce_ece(const CmId& id, Ece ours) {
    ibv_ece ece{ours.vendor, ours.options, 0};
    if (ours.vendor != 0) succeeded(rdma_set_local_ece(id.get(), &ece), "rdma_set_local_ece");
}

Ece peers_ece(rdma_cm_id& id) {
    ibv_ece ece{};
    return rdma_get_remote_ece(&id, &ece) == 0 ? Ece{ece.vendor_id, ece.options} : Ece{};
}

RdmacmCarrier::Event::Kind kind_of(rdma_cm_event_type type) {
    using EventKind = RdmacmCarrier::Event::Kind;
    switch (type) {
        case RDMA_CM_EVENT_ADDR_RESOLVED:
            return EventKind::kAddressResolved;
        case RDMA_CM_EVENT_ROUTE_RESOLVED:
            return EventKind::kRouteResolved;
        case RDMA_CM_EVENT_CONNECT_RESPONSE:  // iWARP skips this step
            return EventKind::kResponse;
        case RDMA_CM_EVENT_ESTABLISHED:
            return EventKind::kEstablished;
        default:
            return EventKind::kError;
    }
}

}  // namespace

CmId::CmId(CmIdHandle handle, ProcessName peer, uint64_t link_id, bool initiator)
    : peer(peer), link_id(link_id), initiator(initiator), handle_(std::move(handle)) {
    handle_->context = this;
}

RdmacmCarrier::RdmacmCarrier(const Config& config, ControlPlane& control, Log& log,
                             std::function<void(const Event&)> on_event)
    : config_(config),
      control_(control),
      log_(log),
      on_event_(std::move(on_event)),
      channel_(created(rdma_create_event_channel(), "rdma_create_event_channel")) {
    set_nonblocking(channel_->fd);
    control.watch(channel_->fd, [this] { receive(); });
}

CmIdHandle RdmacmCarrier::create_id() {
    rdma_cm_id* id = nullptr;
    succeeded(rdma_create_id(channel_.get(), &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
    return CmIdHandle(id);
}

// iWARP also needs TCP's port of the same number, which the kernel's choice does not consider.
CmIdHandle RdmacmCarrier::open_listener(const Port& port, const Gid& address) {
    const uint16_t wanted = config_.carriers.rdmacm_port;
    for (int attempt = 0; attempt < (wanted == 0 ? kListenAttempts : 1); ++attempt) {
        CmIdHandle id = create_id();
        SocketAddress local = socket_address(address, wanted);
        if (rdma_bind_addr(id.get(), &local.any) != 0 || !runs_on(*id, port)) break;
        if (rdma_listen(id.get(), kListenBacklog) == 0) return id;
        if (errno != EADDRINUSE) break;
    }
    return nullptr;
}

void RdmacmCarrier::listen(Port& port) {
    for (PortAddress& address : port.card.addresses) {
        if (!can_listen_on(address)) continue;
        auto listener = std::ranges::find_if(listeners_, [&](const Listener& known) {
            return known.port == port.index && known.address == address.gid;
        });
        if (listener == listeners_.end()) {
            CmIdHandle id = open_listener(port, address.gid);
            if (!id) continue;
            listener =
                listeners_.insert(listeners_.end(), {std::move(id), port.index, address.gid});
        }
        address.listening_port = ntohs(rdma_get_src_port(listener->id.get()));
    }
}

void RdmacmCarrier::close() {
    listeners_.clear();
    const Time deadline = Clock::now() + kLastWaitForConnect;
    for (const auto& call : std::exchange(calls_, {})) {
        std::unique_lock hold(call->mutex);
        if (call->ended.wait_until(hold, deadline, [&] { return !call->id; })) continue;
        // The process is better off without them than waiting for TCP to give up.
        std::exchange(call->id, nullptr)->leak();
        std::exchange(call->queue_pair, nullptr)->leak();
    }
}

std::shared_ptr<CmId> RdmacmCarrier::resolve_address(ProcessName peer, const LinkTerms& terms,
                                                     const Port& port) {
    auto id = std::make_shared<CmId>(create_id(), peer, terms.id, true);
    // With none of ours, the kernel applies its own default.
    uint8_t traffic_class = config_.queue_pair.traffic_class.value_or(port.traffic_class);
    if (traffic_class != 0 || (config_.queue_pair.traffic_class && !port.device->iwarp)) {
        succeeded(rdma_set_option(id->get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class,
                                  sizeof traffic_class),
                  "rdma_set_option");
    }
    SocketAddress local = socket_address(terms.path.local_gid, 0);
    SocketAddress remote = socket_address(terms.path.remote_gid, terms.path.remote_listening_port);
    succeeded(rdma_resolve_addr(id->get(), &local.any, &remote.any,
                                static_cast<int>(config_.carriers.rdmacm_resolve_timeout.count())),
              "rdma_resolve_addr");
    return id;
}

void RdmacmCarrier::resolve_route(const CmId& id, const Port& port) {
    if (!runs_on(*id.get(), port))
        throw Error("the kernel routes this address through another port; see `ip route get`");
    succeeded(rdma_resolve_route(id.get(),
                                 static_cast<int>(config_.carriers.rdmacm_resolve_timeout.count())),
              "rdma_resolve_route");
}

void RdmacmCarrier::connect(const std::shared_ptr<CmId>& id,
                            const std::shared_ptr<QueuePair>& queue_pair,
                            const Handshake& request) {
    announce_ece(*id, request.ece);
    rdma_conn_param offer = parameters(*queue_pair, request);
    if (!queue_pair->adapter.device.iwarp)
        return succeeded(rdma_connect(id->get(), &offer), "rdma_connect");

    // Soft iWARP waits inside the call for TCP, which takes minutes to give up.
    calls_.remove_if([](const auto& call) { return call.use_count() == 1; });
    const auto call = calls_.emplace_back(std::make_shared<Call>());
    call->id = id;
    call->queue_pair = queue_pair;
    start_thread("openib-connect", log_, [this, call, raw = id->get(), request, offer]() mutable {
        offer.private_data = &request;
        const int code = rdma_connect(raw, &offer) == 0 ? 0 : errno;
        const std::lock_guard hold(call->mutex);
        if (!call->id) return;
        if (code != 0) {
            const Event refusal{Event::Kind::kError,
                                call->id->peer,
                                call->id->link_id,
                                true,
                                {},
                                {},
                                "rdma_connect: " + std::generic_category().message(code)};
            control_.post([this, refusal] { on_event_(refusal); });
        }
        control_.offload({CallQueue::Kind::kDestroy},
                         [used = std::pair(std::move(call->id), std::move(call->queue_pair))] {});
        call->ended.notify_all();
    }).detach();
}

// Each event is copied and acknowledged first, because an id cannot be destroyed before that.
void RdmacmCarrier::receive() {
    for (rdma_cm_event* raw = nullptr; rdma_get_cm_event(channel_.get(), &raw) == 0;) {
        const ByteView data(static_cast<const std::byte*>(raw->param.conn.private_data),
                            raw->param.conn.private_data ? raw->param.conn.private_data_len : 0);
        auto message = decode_handshake(data, kShortHandshakeSize);
        if (message) message->ece = peers_ece(*raw->id);
        const rdma_cm_event copy = *raw;
        std::optional<Event> event;
        if (const auto* id = static_cast<const CmId*>(raw->id->context))
            event =
                Event{Event::Kind::kError, id->peer, id->link_id, id->initiator, message, {}, {}};
        rdma_ack_cm_event(raw);

        if (copy.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            on_request(CmIdHandle(copy.id), copy.listen_id, message);
        } else if (!event) {
            if (copy.event != RDMA_CM_EVENT_DEVICE_REMOVAL) continue;
            listeners_.remove_if([&](const Listener& each) { return each.id.get() == copy.id; });
        } else if (copy.event != RDMA_CM_EVENT_TIMEWAIT_EXIT &&
                   copy.event != RDMA_CM_EVENT_ADDR_CHANGE) {
            event->kind = kind_of(copy.event);
            event->error = fmt::format("{} (status {})", rdma_event_str(copy.event), copy.status);
            on_event_(*event);
        }
    }
}

void RdmacmCarrier::on_request(CmIdHandle id, const rdma_cm_id* listener,
                               std::optional<Handshake> request) {
    const auto known = std::ranges::find_if(
        listeners_, [&](const Listener& each) { return each.id.get() == listener; });
    if (!request || known == listeners_.end() || request->to_port != known->port) {
        rdma_reject(id.get(), nullptr, 0);
        return;
    }
    request->to_gid = known->address;
    request->from_gid = gid_of(id->route.addr.dst_addr);
    on_event_({Event::Kind::kRequest,
               request->from,
               request->link_id,
               false,
               request,
               std::make_shared<CmId>(std::move(id), request->from, request->link_id, false),
               {}});
}

void RdmacmCarrier::make_ready(const CmId& id, QueuePair& queue_pair, uint8_t mtu, uint8_t reads,
                               Ece peers) const {
    queue_pair.connect_with(peers, [&] { move_to_rts(id, queue_pair, mtu, reads); });
    if (id.initiator) succeeded(rdma_establish(id.get()), "rdma_establish");
}

void RdmacmCarrier::move_to_rts(const CmId& id, QueuePair& queue_pair, uint8_t mtu,
                                uint8_t reads) const {
    const QueuePairConfig& config = config_.queue_pair;
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        ibv_qp_attr attributes{};
        int fields = 0;
        attributes.qp_state = state;
        succeeded(rdma_init_qp_attr(id.get(), &attributes, &fields), "rdma_init_qp_attr");
        if (!(fields & IBV_QP_STATE)) continue;  // iWARP reaches RTS by itself
        // Of these, only the ones that librdmacm has named in `fields` take effect.
        attributes.path_mtu = std::min(attributes.path_mtu, static_cast<ibv_mtu>(mtu));
        if (fields & IBV_QP_PATH_MTU) queue_pair.mtu = attributes.path_mtu;
        attributes.max_rd_atomic = attributes.max_dest_rd_atomic = reads;
        attributes.min_rnr_timer = config.min_rnr_timer;
        attributes.timeout = config.ack_timeout;
        if (config.service_level != 0) attributes.ah_attr.sl = config.service_level;
        if (!queue_pair.adapter.device.limits.atomics)
            attributes.qp_access_flags &= ~IBV_ACCESS_REMOTE_ATOMIC;
        succeeded(ibv_modify_qp(queue_pair.qp, &attributes, fields), "ibv_modify_qp");
    }
}

void RdmacmCarrier::accept(const CmId& id, QueuePair& queue_pair, const Handshake& reply) const {
    announce_ece(id, reply.ece);
    rdma_conn_param accepted = parameters(queue_pair, reply);
    queue_pair.use([&](ibv_qp*) { succeeded(rdma_accept(id.get(), &accepted), "rdma_accept"); });
}

rdma_conn_param RdmacmCarrier::parameters(const QueuePair& queue_pair,
                                          const Handshake& message) const {
    rdma_conn_param parameters{};
    parameters.private_data = &message;
    parameters.private_data_len = kShortHandshakeSize;
    parameters.responder_resources = parameters.initiator_depth = message.reads_in_flight;
    parameters.retry_count = config_.queue_pair.retry_count;
    parameters.rnr_retry_count = config_.queue_pair.rnr_retry;
    parameters.srq = queue_pair.adapter.shared_receives() != nullptr;
    parameters.qp_num = queue_pair.qpn;
    return parameters;
}

}  // namespace openib
