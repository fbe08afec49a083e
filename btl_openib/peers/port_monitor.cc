#include "btl_openib/peers/port_monitor.h"

#include <fmt/format.h>

#include "btl_openib/base/error.h"

namespace openib {
namespace {

bool concerns_a_queue_pair(ibv_event_type type) {
    return type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
           type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_LAST_WQE_REACHED;
}

// A queue pair holds table slots, not values, so a value that has moved is as good as gone.
bool still_addressable(const Path& path, const Port& before, const Port& now) {
    return now.device->iwarp || (now.card.lid == before.card.lid &&
                                 now.pkey_index(path.pkey) == before.pkey_index(path.pkey) &&
                                 (!path.global || now.gid_index(path.local_gid, path.kind) ==
                                                      before.gid_index(path.local_gid, path.kind)));
}

}  // namespace

PortMonitor::PortMonitor(PeerTable& peers, const Reporter& reporter, const Cards& cards,
                         Connector& connector)
    : peers_(peers),
      reporter_(reporter),
      cards_(cards),
      connector_(connector),
      worker_(peers.worker),
      lock_(worker_.domain().lock),
      process_(peers.process) {
    for (const Port& port : process_.fabric.ports) in_use_[port.index] = port.active;
    for (const auto* devices : {&process_.fabric.devices, &process_.fabric.dormant_devices}) {
        for (const auto& device : *devices)
            process_.control.watch(device->context->async_fd,
                                   [this, &own = *device] { read_events(own); });
    }
    poll_unused_at_ = Clock::now() + 8 * process_.timeouts.attempt;
    process_.control.on_each_round([this](Time now) { return tick(now); });
}

// Not every driver announces a port's return. A query is a firmware command, for each rank of the
// host, so a port that has never been up is asked seldom.
Time PortMonitor::tick(Time now) {
    const bool polls = now >= poll_at_;
    const bool polls_unused = polls && now >= poll_unused_at_;
    if (polls) poll_at_ = now + process_.timeouts.watch;
    if (polls_unused) poll_unused_at_ = now + 8 * process_.timeouts.attempt;
    for (Port& port : process_.fabric.ports) {
        const Adapter* adapter = worker_.adapters()[port.device->index].get();
        if (port.active ? adapter->dead.load() : in_use_[port.index] ? polls : polls_unused)
            follow(port);
    }
    if (polls) process_.cache.drop_released();
    return poll_at_;
}

void PortMonitor::read_events(Device& device) {
    for (ibv_async_event event; ibv_get_async_event(device.context.get(), &event) == 0;) {
        const ibv_event_type type = event.event_type;
        const uint32_t qpn = concerns_a_queue_pair(type) ? event.element.qp->qp_num : 0;
        ibv_ack_async_event(&event);
        Adapter* adapter = worker_.adapters()[device.index].get();
        if (concerns_a_queue_pair(type)) {
            if (adapter) on_queue_pair_event(*adapter, qpn, type);
        } else if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR ||
                   type == IBV_EVENT_SRQ_ERR) {
            const std::lock_guard hold(lock_);
            if (adapter) worker_.retire_adapter(*adapter, ibv_event_type_str(type));
        } else if (type != IBV_EVENT_COMM_EST) {
            for (Port& port : process_.fabric.ports) {
                if (port.device == &device) follow(port);
            }
        }
    }
}

void PortMonitor::on_queue_pair_event(Adapter& adapter, uint32_t qpn, ibv_event_type type) {
    const std::lock_guard hold(lock_);
    if (Link* link = adapter.link_with_qpn(qpn)) {
        worker_.absorb();  // a failed completion names the cause better
        if (type == IBV_EVENT_QP_LAST_WQE_REACHED) {
            link->on_last_receive();
            link->fail({Cause::kFlushed});
        } else {
            link->fail({Cause::kBroken,
                        fmt::format("the connection broke ({})", ibv_event_type_str(type))});
        }
        return;
    }
    for (const Port& port : process_.fabric.ports) {
        DatagramPort* datagrams = worker_.datagram_port(port.index);
        if (datagrams && port.device == &adapter.device && datagrams->qpn() == qpn)
            datagrams->restart();
    }
}

void PortMonitor::follow(Port& port) {
    if (given_up_[port.index]) return;
    const Adapter* adapter = worker_.adapters()[port.device->index].get();
    Port fresh = port;
    if (adapter && adapter->dead) {
        given_up_[port.index] = true;
        fresh.active = false;
    } else {
        fresh.refresh(process_.config.fabric);
    }
    if (!in_use_[port.index]) {
        if (!fresh.active || fresh.card.addresses.empty() || !bring_into_use(fresh)) return;
    } else if (fresh.active == port.active && fresh.card == port.card &&
               fresh.gid_indices == port.gid_indices && fresh.pkey_indices == port.pkey_indices) {
        return;
    } else if (fresh.active) {
        connector_.listen(fresh);
    }
    process_.trace(fmt::format("port {} {}", port.card.name,
                               !fresh.active ? "is down"
                               : port.active ? "has new addresses"
                                             : "is up"));
    const std::lock_guard hold(lock_);
    if (in_use_[port.index]) record_change(port, fresh);
    apply(port, std::move(fresh));
    in_use_[port.index] = true;
}

bool PortMonitor::bring_into_use(Port& fresh) {
    Device& device = *fresh.device;
    try {
        if (!worker_.adapters()[device.index]) {
            if (!device.domain) probe(device, process_.config);
            if (!process_.registrar.include(device))
                throw Error(explain_refusal(Resource::kRegion, errno));
            process_.cache.forget_all();
        }
        worker_.open_port(fresh);
        connector_.listen(fresh);
        return true;
    } catch (const std::runtime_error& error) {
        given_up_[fresh.index] = true;
        process_.host.log.report("late port",
                                 fmt::format("port {} has come up, but cannot be used: {}.",
                                             fresh.card.name, error.what()));
        return false;
    }
}

void PortMonitor::record_change(const Port& port, const Port& fresh) {
    const Time now = Clock::now();
    uint32_t& best = best_megabits_[port.index];
    if (port.active) best = std::max(best, port.card.megabits);
    if (port.active && !fresh.active) {
        down_since_[port.index] = now;
        reporter_.record_port_event(
            health::Kind::kPortDown, port,
            given_up_[port.index] ? "its adapter has failed" : "it has lost its link");
    } else if (!port.active && fresh.active) {
        const uint32_t megabits = fresh.card.megabits;
        reporter_.record_port_event(
            health::Kind::kPortUp, port,
            fmt::format("it runs at {:g} Gb/s{}", megabits / 1e3,
                        megabits < best ? fmt::format(", degraded from {:g}", best / 1e3) : ""),
            now - down_since_[port.index]);
    }
}

void PortMonitor::apply(Port& port, Port fresh) {
    const Port before = std::exchange(port, std::move(fresh));
    DatagramPort* datagrams = worker_.datagram_port(port.index);
    if (datagrams && in_use_[port.index]) datagrams->on_port_changed();
    for (Link* link : worker_.adapters()[port.device->index]->links()) {
        if (link->path().local_port != port.index) continue;
        if (!port.active) {
            link->fail({Cause::kPortDown});
        } else if (!still_addressable(link->path(), before, port)) {
            link->fail({Cause::kAddressChanged});
        }
    }
    if (!port.active) return;
    Card card = process_.hosts.own_card();
    card.ports.resize(std::max<size_t>(card.ports.size(), port.index + 1));
    card.ports[port.index] = port.card;
    process_.hosts.learn(peers_.named(process_.name).contact(), card);
    process_.hosts.set_own_card(std::move(card));
    worker_.on_own_card_changed();
    for (const PeerRecord* peer : peers_.linked()) {
        cards_.announce_changed_ports(*peer);
        peers_.look_now(*peer);
    }
}

}  // namespace openib
