#include "contrib/softhca/cm_network.h"

#include <netinet/in.h>

#include <cstring>

namespace softhca {
namespace {

constexpr Duration kResendInterval = 50ms;

uint8_t answering_port(Fabric& fabric, const Port& source, const ibv_ah_attr& route,
                       uint64_t device) {
    const Visit visit = fabric.visit_node(device);
    for (uint8_t number = 1; visit && number <= kMaxPorts; ++number) {
        if (reaches(source, route, visit.node->port(number))) return number;
    }
    return 0;
}

// Under the context's mutex.
void transmit_until(const LocalPort& from, const CmPacket& packet, Time deadline) {
    Context& context = *from.context;
    if (answering_port(context.fabric(), context.node().port(from.number),
                       from.route_to(packet.to.address.ip), packet.to.device) != 0) {
        post_packet(context.fabric(), packet);
    } else if (Clock::now() < deadline) {
        context.at(Clock::now() + kResendInterval, [=] { transmit_until(from, packet, deadline); });
    }
}

}  // namespace

SocketAddress SocketAddress::from(const sockaddr& address) {
    SocketAddress result{.family = address.sa_family};
    if (address.sa_family == AF_INET6) {
        const auto& ipv6 = reinterpret_cast<const sockaddr_in6&>(address);
        std::memcpy(result.ip.raw, &ipv6.sin6_addr, sizeof result.ip.raw);
        result.port = be16toh(ipv6.sin6_port);
        return result;
    }
    require(address.sa_family == AF_INET, EAFNOSUPPORT);
    const auto& ipv4 = reinterpret_cast<const sockaddr_in&>(address);
    if (ipv4.sin_addr.s_addr != INADDR_ANY) result.ip = gid_of_ipv4(ipv4.sin_addr.s_addr);
    result.port = be16toh(ipv4.sin_port);
    return result;
}

sockaddr_storage SocketAddress::to_sockaddr() const {
    sockaddr_storage storage{};
    if (family == AF_INET6) {
        sockaddr_in6 ipv6{AF_INET6, htobe16(port), 0, {}, 0};
        std::memcpy(&ipv6.sin6_addr, ip.raw, sizeof ip.raw);
        std::memcpy(&storage, &ipv6, sizeof ipv6);
    } else {
        sockaddr_in ipv4{AF_INET, htobe16(port), {}, {}};
        std::memcpy(&ipv4.sin_addr, ip.raw + 12, sizeof ipv4.sin_addr);
        std::memcpy(&storage, &ipv4, sizeof ipv4);
    }
    return storage;
}

Port LocalPort::snapshot() const {
    const std::lock_guard guard(context->mutex);
    return context->node().port(number);
}

ibv_ah_attr LocalPort::route_to(const ibv_gid& destination, uint8_t tos) const {
    ibv_ah_attr route{};
    route.grh = {destination, 0, gid_index, 64, tos};
    route.is_global = 1;
    route.port_num = number;
    return route;
}

std::vector<Context*> cm_contexts(const std::shared_ptr<Fabric>& fabric) {
    Process& state = process();
    const std::lock_guard guard(state.mutex);
    // A test may have loaded another profile since it opened a device.
    std::vector<Device*> devices = state.current_devices();
    std::map<Device*, Context*> open;
    for (Context* context : state.contexts) {
        if (&context->fabric() != fabric.get()) continue;
        auto* device = static_cast<Device*>(context->handle()->device);
        if (context->belongs_to_cm) {
            open[device] = context;
        } else if (std::ranges::count(devices, device) == 0) {
            devices.push_back(device);
        }
    }
    std::vector<Context*> contexts;
    for (Device* device : devices) {
        if (!device->profile.cm.present || device->profile.open_error != 0) continue;
        contexts.push_back(open.contains(device) ? open[device] : &state.open(*device, fabric));
        contexts.back()->belongs_to_cm = true;
    }
    return contexts;
}

void close_unused_cm_contexts(const Fabric& fabric) {
    const auto is_unused = [&](Context* context) {
        const std::lock_guard guard(context->mutex);
        return context->belongs_to_cm && &context->fabric() == &fabric && !context->usage.lent &&
               context->usage.domains + context->usage.cqs + context->usage.channels == 0;
    };
    for (Context* context : std::vector(process().contexts)) {
        if (!is_unused(context)) continue;
        std::erase(process().contexts, context);
        delete context;
    }
}

std::vector<LocalPort> local_ports(const std::shared_ptr<Fabric>& fabric) {
    std::vector<LocalPort> ports;
    std::vector<LocalPort> last_resort;
    for (Context* context : cm_contexts(fabric)) {
        const std::lock_guard guard(context->mutex);
        for (uint8_t number = 1; context->has_port(number); ++number) {
            for (uint8_t index = 0; index < kMaxGids; ++index) {
                const Gid* gid = context->node().port(number).gid(index);
                if (gid == nullptr) continue;
                (gid->type == IBV_GID_TYPE_ROCE_V1 ? last_resort : ports)
                    .push_back({context, number, index, gid->value});
            }
        }
    }
    ports.insert(ports.end(), last_resort.begin(), last_resort.end());
    return ports;
}

uint8_t answering_port(const LocalPort& from, const ibv_gid& destination, uint64_t device) {
    return answering_port(from.context->fabric(), from.snapshot(), from.route_to(destination),
                          device);
}

bool anyone_answers(const LocalPort& from, const ibv_gid& destination) {
    return from.context->fabric().anyone_answers(from.snapshot(), from.route_to(destination));
}

std::vector<CmBinding> bindings_of_port(Fabric& fabric, uint16_t port) {
    std::vector<CmBinding> found;
    for (const uint64_t id : fabric.node_ids()) {
        const Visit visit = fabric.visit_node(id);
        if (!visit || !visit.node->office) continue;
        const CmOffice& office = *visit.node->office;
        std::copy_if(office.bindings.begin(), office.bindings.begin() + office.binding_count,
                     std::back_inserter(found),
                     [&](const CmBinding& bound) { return bound.endpoint.address.port == port; });
    }
    return found;
}

void post_packet(Fabric& fabric, const CmPacket& packet) {
    const Visit visit = fabric.visit_node(packet.to.channel);
    if (visit && visit.node->office) visit.node->office->mailbox.post(packet);
}

void transmit(const LocalPort& from, const CmPacket& packet, Duration delay) {
    const Time start = Clock::now() + delay;
    const Time deadline = start + from.context->profile().cm.timeout;
    const std::lock_guard guard(from.context->mutex);
    if (delay == 0ns) return transmit_until(from, packet, deadline);
    from.context->at(start, [=] { transmit_until(from, packet, deadline); });
}

}  // namespace softhca
