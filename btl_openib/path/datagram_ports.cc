#include "btl_openib/path/datagram_ports.h"

#include <fmt/format.h>

namespace openib {

void DatagramPorts::open(Port& fresh, Adapter& adapter) {
    const Process& process = domain_.process;
    if (ports_[fresh.index] || !fresh.device->limits.datagrams ||
        process.config.carriers.datagram_priority == 0)
        return;
    try {
        auto port = std::make_unique<DatagramPort>(
            domain_, adapter, process.fabric.ports[fresh.index], fresh, process.host.log);
        fresh.card.datagram_qpn = port->qpn();
        const std::lock_guard hold(domain_.lock);
        port->start();
        ports_[fresh.index] = std::move(port);
    } catch (const std::runtime_error& error) {
        process.trace(fmt::format("port {} has no datagrams: {}", fresh.card.name, error.what()));
    }
}

void DatagramPorts::shut_down() {
    for (const auto& port : ports_) {
        if (port) port->shut_down();
    }
}

bool DatagramPorts::flushed() const {
    return std::ranges::all_of(ports_, [](const auto& port) { return !port || port->flushed(); });
}

// Handshakes, pings and messages to one remote port share an address handle.
Destination* DatagramPorts::destination_of(Path path, uint8_t remote_mtu) const {
    DatagramPort* port = ports_[path.local_port].get();
    path.pkey = 0;
    path.mtu = std::max<uint8_t>(std::min({path.mtu, mtu(), remote_mtu}), IBV_MTU_256);
    return port ? &port->destination(path) : nullptr;
}

void DatagramPorts::send(DatagramAddress to, uint64_t secret, uint32_t handle,
                         const FragmentHeader& header, ByteView payload) const {
    DatagramPort& port = to.destination->port;
    const Path& path = to.destination->path;
    const struct {
        DatagramHeader datagram;
        FragmentHeader fragment;
    } headers{{secret, secret_, self_, path.local_gid, port.port().card.lid, kWireVersion,
               path.local_port, path.kind, path.global, path.mtu, handle},
              header};
    port.send(*to.destination, to.qpn, std::as_bytes(std::span(&headers, 1)), payload);
}

}  // namespace openib
