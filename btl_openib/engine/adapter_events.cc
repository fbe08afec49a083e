#include "btl_openib/engine/adapter_events.h"

#include <fmt/format.h>

namespace openib {
namespace {

void follow_all_ports(Core& core, const DeviceQueues& queues) {
    for (Port& port : core.fabric.ports) {
        if (port.device == &queues.device) follow_port(core, port);
    }
}

bool concerns_a_queue_pair(ibv_event_type type) {
    return type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
           type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_LAST_WQE_REACHED;
}

// A queue pair holds table slots, not values, so a value that has moved is as good as gone.
bool still_addressable(const Link& link, const Port& before, const Port& now) {
    if (now.device->iwarp) return true;
    const Path& path = link.path;
    return now.card.lid == before.card.lid &&
           now.pkey_index(path.pkey) == before.pkey_index(path.pkey) &&
           (!path.global || now.gid_index(path.local_gid, path.kind) ==
                                before.gid_index(path.local_gid, path.kind));
}

}  // namespace

void handle_adapter_events(Core& core, Inbound& inbound, DeviceQueues& queues) {
    for (ibv_async_event event; ibv_get_async_event(queues.device.context.get(), &event) == 0;) {
        const ibv_event_type type = event.event_type;
        Link* link =
            concerns_a_queue_pair(type) ? queues.link_of(event.element.qp->qp_num) : nullptr;
        ibv_ack_async_event(&event);
        if (link) {
            inbound.absorb();  // a failed completion names the cause better
            const bool flushed = type == IBV_EVENT_QP_LAST_WQE_REACHED;
            link->last_receive_seen = link->last_receive_seen || flushed;
            link->fail(flushed
                           ? Link::kFlushed
                           : fmt::format("the connection broke ({})", ibv_event_type_str(type)));
        } else if (type == IBV_EVENT_SRQ_LIMIT_REACHED) {
            inbound.absorb();
            queues.on_low_receives(Clock::now());
        } else if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR ||
                   type == IBV_EVENT_SRQ_ERR) {
            retire_adapter(core, queues, ibv_event_type_str(type));
        } else if (!concerns_a_queue_pair(type) && type != IBV_EVENT_COMM_EST) {
            follow_all_ports(core, queues);
        }
    }
}

void follow_port(Core& core, Port& port) {
    DeviceQueues& queues = core.queues[port.device->index];
    if (queues.dead) return;
    const Port before = port;
    port.refresh(core.config.fabric);
    if (port.active == before.active && port.card == before.card &&
        port.gid_indices == before.gid_indices && port.pkey_indices == before.pkey_indices)
        return;
    core.connector.on_port_changed(port);
    core.host.log.trace(fmt::format("port {} {}", port.card.name,
                                    !port.active    ? "is down"
                                    : before.active ? "has new addresses"
                                                    : "is up"));
    for (const auto& [number, link] : queues.links) {
        if (&link->port != &port) continue;
        if (!port.active) {
            link->fail("the port went down");
        } else if (!still_addressable(*link, before, port)) {
            link->fail("the port's address or partition changed");
        }
    }
    for (Peer* peer : core.watched) core.agenda.add(*peer);
}

void retire_adapter(Core& core, DeviceQueues& queues, const std::string& cause) {
    if (std::exchange(queues.dead, true)) return;
    core.registrar.leave_out(queues.device);
    for (Port& port : core.fabric.ports) {
        if (port.device != &queues.device) continue;
        port.active = false;
    }
    for (const auto& [number, link] : queues.links)
        link->fail(fmt::format("the adapter failed ({})", cause));
}

}  // namespace openib
