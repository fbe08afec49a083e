#include "btl_openib/connect/rdmacm_carrier.h"

#include <fmt/format.h>
#include <netinet/in.h>

#include <algorithm>
#include <future>

#include "btl_openib/base/error.h"

namespace openib {
namespace {

constexpr int kListenBacklog = 4096;
constexpr size_t kIpv4Offset = 12;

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
        std::memcpy(&address.ipv4.sin_addr, &gid[kIpv4Offset], sizeof(in_addr));
    } else {
        address.ipv6 = {AF_INET6, htons(port), 0, ip, 0};
    }
    return address;
}

Gid gid_of(const sockaddr_storage& address) {
    Gid gid{};
    if (address.ss_family == AF_INET6)
        return std::bit_cast<Gid>(reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
    gid[kIpv4Offset - 2] = gid[kIpv4Offset - 1] = 0xff;
    std::memcpy(&gid[kIpv4Offset], &reinterpret_cast<const sockaddr_in&>(address).sin_addr,
                sizeof(in_addr));
    return gid;
}

// A link-local address would need a scope, which means nothing on another host.
bool can_listen_on(const PortAddress& address) {
    const auto ip = std::bit_cast<in6_addr>(address.gid);
    return (address.kind == AddressKind::kRoceV2 || address.kind == AddressKind::kIwarp) &&
           !IN6_IS_ADDR_LINKLOCAL(&ip);
}

bool runs_on(const rdma_cm_id& id, const Port& port) {
    return id.verbs && port.device->name == ibv_get_device_name(id.verbs->device) &&
           id.port_num == port.number;
}

}  // namespace

// A copy, because an id cannot be destroyed while one of its events is unacknowledged.
struct RdmacmCarrier::Event {
    rdma_cm_event_type type;
    int status;
    rdma_cm_id* id;
    rdma_cm_id* listener;
    std::optional<Handshake> message;
};

class RdmacmCarrier::Attempt : public CarrierState {
public:
    Attempt(CmIdHandle owned, Link& link, const Handshake& message)
        : id(std::move(owned)), link(link), message(message) {
        id->context = this;
    }

    bool busy() const override {
        return connecting.valid() &&
               connecting.wait_for(Duration::zero()) != std::future_status::ready;
    }

    void disconnect() override { rdma_disconnect(id.get()); }

    std::optional<std::string> refusal() const override {
        if (!connecting.valid() || busy() || connecting.get() == 0) return std::nullopt;
        return "rdma_connect: " + std::generic_category().message(connecting.get());
    }

    CmIdHandle id;
    Link& link;
    Handshake message;
    std::shared_future<int> connecting;  // gives an errno value
};

RdmacmCarrier::RdmacmCarrier(const Config& config)
    : config_(config), channel_(created(rdma_create_event_channel(), "rdma_create_event_channel")) {
    set_nonblocking(channel_->fd);
}

CmIdHandle RdmacmCarrier::create_id() {
    rdma_cm_id* id = nullptr;
    succeeded(rdma_create_id(channel_.get(), &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
    return CmIdHandle(id);
}

void RdmacmCarrier::listen(Port& port) {
    for (PortAddress& address : port.card.addresses) {
        if (!can_listen_on(address)) continue;
        auto listener = std::ranges::find_if(listeners_, [&](const Listener& known) {
            return known.port == port.index && known.address == address.gid;
        });
        if (listener == listeners_.end()) {
            CmIdHandle id = create_id();
            SocketAddress local = socket_address(address.gid, config_.carriers.rdmacm_port);
            if (rdma_bind_addr(id.get(), &local.any) != 0 || !runs_on(*id, port) ||
                rdma_listen(id.get(), kListenBacklog) != 0)
                continue;
            listener =
                listeners_.insert(listeners_.end(), {std::move(id), port.index, address.gid});
        }
        address.listening_port = ntohs(rdma_get_src_port(listener->id.get()));
    }
}

void RdmacmCarrier::request(Link& link, const Handshake& request) {
    try {
        auto attempt = std::make_unique<Attempt>(create_id(), link, request);
        rdma_cm_id* id = attempt->id.get();
        link.carrier_state = std::move(attempt);
        if (uint8_t traffic_class = config_.queue_pair.traffic_class) {
            succeeded(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class,
                                      sizeof traffic_class),
                      "rdma_set_option");
        }
        SocketAddress local = socket_address(link.path.local_gid, 0);
        SocketAddress remote =
            socket_address(link.path.remote_gid, link.path.remote_listening_port);
        succeeded(
            rdma_resolve_addr(id, &local.any, &remote.any,
                              static_cast<int>(config_.carriers.rdmacm_resolve_timeout.count())),
            "rdma_resolve_addr");
    } catch (const std::exception& error) {
        link.fail(error.what());
    }
}

void RdmacmCarrier::receive(HandshakeSink& sink) {
    for (rdma_cm_event* raw = nullptr; rdma_get_cm_event(channel_.get(), &raw) == 0;) {
        const ByteView data(static_cast<const std::byte*>(raw->param.conn.private_data),
                            raw->param.conn.private_data ? raw->param.conn.private_data_len : 0);
        const Event event{raw->event, raw->status, raw->id, raw->listen_id,
                          decode_handshake(data, kShortHandshakeSize)};
        rdma_ack_cm_event(raw);
        if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
            on_request(event, sink);
        } else if (auto* attempt = static_cast<Attempt*>(event.id->context)) {
            try {
                if (attempt->link.alive()) advance(*attempt, event);
            } catch (const std::exception& error) {
                attempt->link.fail(error.what());
            }
        } else if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
            listeners_.remove_if(
                [&](const Listener& listener) { return listener.id.get() == event.id; });
        }
    }
}

void RdmacmCarrier::on_request(const Event& event, HandshakeSink& sink) {
    CmIdHandle id(event.id);
    const auto listener = std::ranges::find_if(
        listeners_, [&](const Listener& known) { return known.id.get() == event.listener; });
    std::optional<Handshake> request = event.message;
    Link* link = nullptr;
    if (request && listener != listeners_.end() && request->to_port == listener->port) {
        request->to_gid = listener->address;
        request->from_gid = gid_of(id->route.addr.dst_storage);
        link = sink.admit(*request, CarrierKind::kRdmacm);
    }
    if (!link) {
        rdma_reject(id.get(), nullptr, 0);
        return;
    }
    const Handshake reply = sink.reply_to(*request, *link);
    link->carrier_state = std::make_unique<Attempt>(std::move(id), *link, reply);
    try {
        ready_queue_pair(event.id, *link);
        rdma_conn_param accepted = parameters(*link, reply);
        succeeded(rdma_accept(event.id, &accepted), "rdma_accept");
        link->enter_greeting();
    } catch (const std::exception& error) {
        rdma_reject(event.id, nullptr, 0);
        link->fail(error.what());
    }
}

void RdmacmCarrier::advance(Attempt& attempt, const Event& event) {
    Link& link = attempt.link;
    switch (event.type) {
        case RDMA_CM_EVENT_ADDR_RESOLVED:
            if (!runs_on(*event.id, link.port))
                throw Error(
                    "the kernel routes this address through another port; see `ip route get`");
            succeeded(
                rdma_resolve_route(
                    event.id, static_cast<int>(config_.carriers.rdmacm_resolve_timeout.count())),
                "rdma_resolve_route");
            break;
        case RDMA_CM_EVENT_ROUTE_RESOLVED:
            connect(attempt);
            break;
        case RDMA_CM_EVENT_CONNECT_RESPONSE:  // iWARP skips this step
            if (!event.message || event.message->link_id != link.id)
                throw Error("a stranger answered");
            link.reads_in_flight = std::min(link.reads_in_flight, event.message->reads_in_flight);
            link.path.mtu = std::min(link.path.mtu, event.message->mtu);
            ready_queue_pair(event.id, link);
            succeeded(rdma_establish(event.id), "rdma_establish");
            link.enter_greeting();
            break;
        case RDMA_CM_EVENT_ESTABLISHED:
            if (link.state == Link::State::kRequesting) link.enter_greeting();
            break;
        case RDMA_CM_EVENT_TIMEWAIT_EXIT:
        case RDMA_CM_EVENT_ADDR_CHANGE:
            break;
        default:
            throw Error(fmt::format("{} (status {})", rdma_event_str(event.type), event.status));
    }
}

void RdmacmCarrier::connect(Attempt& attempt) {
    auto call = [id = attempt.id.get(),
                 offer = parameters(attempt.link, attempt.message)]() mutable {
        return rdma_connect(id, &offer) == 0 ? 0 : errno;
    };
    if (attempt.link.port.device->iwarp) {
        // Soft iWARP waits inside the call for TCP, which takes minutes to give up.
        attempt.connecting = std::async(std::launch::async, call);
    } else {
        succeeded(call(), "rdma_connect");
    }
}

void RdmacmCarrier::ready_queue_pair(rdma_cm_id* id, const Link& link) const {
    const QueuePairConfig& config = config_.queue_pair;
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        ibv_qp_attr attributes{};
        int fields = 0;
        attributes.qp_state = state;
        succeeded(rdma_init_qp_attr(id, &attributes, &fields), "rdma_init_qp_attr");
        if (!(fields & IBV_QP_STATE)) continue;  // iWARP reaches RTS by itself
        // Of these, only the ones that librdmacm has named in `fields` take effect.
        attributes.path_mtu = std::min(attributes.path_mtu, static_cast<ibv_mtu>(link.path.mtu));
        attributes.max_rd_atomic = attributes.max_dest_rd_atomic = link.reads_in_flight;
        attributes.min_rnr_timer = config.min_rnr_timer;
        attributes.timeout = config.ack_timeout;
        if (config.service_level != 0) attributes.ah_attr.sl = config.service_level;
        if (!link.port.device->limits.atomics)
            attributes.qp_access_flags &= ~IBV_ACCESS_REMOTE_ATOMIC;
        succeeded(ibv_modify_qp(link.qp, &attributes, fields), "ibv_modify_qp");
    }
}

rdma_conn_param RdmacmCarrier::parameters(const Link& link, const Handshake& message) const {
    rdma_conn_param parameters{};
    parameters.private_data = &message;
    parameters.private_data_len = kShortHandshakeSize;
    parameters.responder_resources = parameters.initiator_depth = link.reads_in_flight;
    parameters.retry_count = config_.queue_pair.retry_count;
    parameters.rnr_retry_count = config_.queue_pair.rnr_retry;
    parameters.srq = link.queues.shared_queue() != nullptr;
    parameters.qp_num = link.qp->qp_num;
    return parameters;
}

}  // namespace openib
