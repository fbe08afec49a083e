// An identifier's life before it connects.
#include "contrib/softhca/cm_id.h"

namespace softhca {

CmId::CmId(CmChannel& owner, void* user_context) : rdma_cm_id{}, owner_(owner) {
    channel = &owner;
    context = user_context;
    ps = RDMA_PS_TCP;
    qp_type = IBV_QPT_RC;
    self_.channel = owner.node.id;
    self_.serial = ++owner.last_serial;
    owner.ids[self_.serial] = this;
}

void CmId::attach(const LocalPort& port) {
    local_ = port;
    verbs = port.context->handle();
    port_num = port.number;
    self_.device = port.context->node().id;
    self_.address.ip = port.ip;
}

void CmId::show_addresses() {
    route.addr.src_storage = self_.address.to_sockaddr();
    if (!is_zero(peer_.address.ip)) route.addr.dst_storage = peer_.address.to_sockaddr();
    route.addr.addr.ibaddr = {self_.address.ip, peer_.address.ip, 0xffff};
}

// Enters the port in the fabric's books, once for each device that the address covers.
void CmId::reserve_port(bool listening) {
    const std::vector<Context*> devices =
        local_.context == nullptr ? cm_contexts(owner_.fabric) : std::vector{local_.context};
    const ibv_gid& ip = self_.address.ip;
    for (const CmBinding& other : bindings_of_port(*owner_.fabric, self_.address.port)) {
        const CmEndpoint& holder = other.endpoint;
        const bool overlaps =
            is_zero(ip) || is_zero(holder.address.ip) || same_gid(ip, holder.address.ip);
        if (!overlaps || (holder.channel == self_.channel && holder.serial == self_.serial))
            continue;
        for (Context* device : devices)
            require(device->limits().node_guid != other.guid, EADDRINUSE);
    }
    owner_.remove_bindings(self_.serial);
    for (Context* device : devices) {
        CmBinding binding{self_, device->limits().node_guid, listening};
        binding.endpoint.device = device->node().id;
        owner_.add_binding(binding);
    }
}

void CmId::bind(const sockaddr& address) {
    require(state_ == State::kIdle);
    const SocketAddress wanted = SocketAddress::from(address);
    local_ = {};
    if (!is_zero(wanted.ip)) {
        const std::vector<LocalPort> ports = local_ports(owner_.fabric);
        const auto port = std::ranges::find_if(
            ports, [&](const LocalPort& candidate) { return same_gid(candidate.ip, wanted.ip); });
        require(port != ports.end(), EADDRNOTAVAIL);
        attach(*port);
    }
    self_.address = wanted;
    if (wanted.port == 0) {
        self_.address.port = owner_.fabric->next_ephemeral_port();
    } else {
        reserve_port(false);
    }
    show_addresses();
    state_ = State::kBound;
}

void CmId::listen() {
    if (state_ == State::kIdle) bind({AF_INET, {}});
    require(state_ == State::kBound || state_ == State::kListening);
    reserve_port(true);
    state_ = State::kListening;
}

void CmId::resolve_address(const sockaddr* source, const sockaddr& destination, Duration timeout) {
    const bool has_source = source != nullptr && source->sa_family != AF_UNSPEC;
    if (state_ == State::kIdle && has_source) bind(*source);
    if (state_ == State::kIdle) {
        const sockaddr_storage any = SocketAddress{.family = destination.sa_family}.to_sockaddr();
        bind(reinterpret_cast<const sockaddr&>(any));
    }
    require(state_ == State::kBound && self_.address.family == destination.sa_family);
    peer_.address = SocketAddress::from(destination);

    const std::vector<LocalPort> ports =
        local_.context == nullptr ? local_ports(owner_.fabric) : std::vector{local_};
    require(!ports.empty(), ENODEV);
    const ibv_gid& target = peer_.address.ip;
    const auto port = std::ranges::find_if(ports, [&](const LocalPort& candidate) {
        return (ports.size() == 1 || is_link_local(candidate.ip) == is_link_local(target)) &&
               anyone_answers(candidate, target);
    });
    const bool found = port != ports.end();
    Context& device = *(found ? *port : ports.front()).context;
    CmPacket result{.to = self_, .event = RDMA_CM_EVENT_ADDR_ERROR, .status = -ETIMEDOUT};
    state_ = State::kResolving;
    const std::lock_guard guard(device.mutex);
    if (!found) {
        return device.at(Clock::now() + timeout,
                         [&fabric = device.fabric(), result] { post_packet(fabric, result); });
    }
    if (!device.random().chance(device.profile().cm.lookup_failure_rate)) {
        attach(*port);
        show_addresses();
        result = {.to = self_, .event = RDMA_CM_EVENT_ADDR_RESOLVED};
    }
    post_packet(device.fabric(), result);
}

void CmId::describe_path(ibv_mtu mtu) {
    path_.sgid = self_.address.ip;
    path_.dgid = peer_.address.ip;
    path_.mtu = mtu;
    path_.pkey = 0xffff;
    path_.hop_limit = 64;
    path_.traffic_class = tos;
    path_.reversible = 1;
    path_.packet_life_time = ack_timeout == 0 ? 0 : ack_timeout - 1;
    if (is_iwarp()) return;  // which has no path records
    route.path_rec = &path_;
    route.num_paths = 1;
}

void CmId::resolve_route() {
    require(state_ == State::kAddressResolved);
    describe_path(local_.snapshot().attr.active_mtu);
    state_ = State::kRouteResolved;
    report(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

void CmId::report(rdma_cm_event_type type, int status, Duration delay) {
    const CmPacket packet{.to = self_, .event = type, .status = status};
    Fabric& fabric = *owner_.fabric;
    if (delay == 0ns) return post_packet(fabric, packet);
    const std::lock_guard guard(local_.context->mutex);
    local_.context->at(Clock::now() + delay, [&fabric, packet] { post_packet(fabric, packet); });
}

}  // namespace softhca
