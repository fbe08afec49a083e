// The connector's carriers. Its two roles are in connector_initiate.cc and connector_accept.cc.
#include "btl_openib/connect/connector.h"

#include <algorithm>

#include "btl_openib/base/pace.h"

namespace openib {
namespace {

bool has_own_carrier(const CardPort& port) {
    return port.datagram_qpn != 0 ||
           std::ranges::any_of(port.addresses, &PortAddress::listening_port);
}

}  // namespace

Connector::Connector(const Config& config, Fabric& fabric, std::deque<DeviceQueues>& queues,
                     LinkCommons& commons, RegistrationCache& cache, Directory& directory,
                     Card& card, Lookup lookup)
    : config_(config),
      fabric_(fabric),
      queues_(queues),
      commons_(commons),
      card_(card),
      self_(directory.self()),
      lookup_(std::move(lookup)) {
    open_carriers(cache);
    for (const Port& port : fabric.ports) card.ports.push_back(port.card);
    card.datagram_priority = config.carriers.datagram_priority;
    card.rdmacm_priority = config.carriers.rdmacm_priority;
    card.name_service_priority = config.carriers.name_service_priority;
    if (card.name_service_priority != 0) {
        name_service_.emplace(directory, card.secret);
        card.watches_name_service =
            !std::ranges::all_of(card.ports, has_own_carrier) ||
            card.name_service_priority > std::max(card.datagram_priority, card.rdmacm_priority);
    }
}

// A carrier that cannot be opened is not on the card, and peers choose another.
void Connector::open_carriers(RegistrationCache& cache) {
    datagrams_.resize(fabric_.ports.size());
    for (Port& port : fabric_.ports) {
        if (config_.carriers.datagram_priority == 0 || !port.device->limits.datagrams) continue;
        try {
            datagrams_[port.index] = std::make_unique<DatagramCarrier>(
                port, cache, config_.queue_pair, commons_.budget.datagram_receives);
            port.card.datagram_qpn = datagrams_[port.index]->qpn();
        } catch (const std::system_error&) {
            port.card.datagram_qpn = 0;
        }
    }
    const auto on_ethernet = [](const Port& port) {
        return port.card.link_layer != LinkLayer::kInfiniBand;
    };
    if (config_.carriers.rdmacm_priority == 0 || std::ranges::none_of(fabric_.ports, on_ethernet))
        return;
    try {
        rdmacm_.emplace(config_);
        for (Port& port : fabric_.ports) rdmacm_->listen(port);
    } catch (const std::system_error&) {
        return;
    }
}

std::vector<Connector::Source> Connector::sources() {
    std::vector<Source> sources;
    const auto add = [&](auto& carrier) {
        if (carrier)
            sources.push_back({carrier->fd(), [this, &carrier] { carrier->receive(*this); }});
    };
    std::ranges::for_each(datagrams_, add);
    add(rdmacm_);
    add(name_service_);
    return sources;
}

void Connector::start_listening(Duration running_for) {
    if (listening_ || !name_service_) return;
    if (card_.watches_name_service) {
        name_service_->listen_to_everyone();
    } else if (running_for >= head_start(config_)) {  // short jobs never pay for this lookup
        name_service_->listen_for_bell();
    } else {
        return;
    }
    listening_ = true;
}

void Connector::introduce(ProcessName process) {
    if (name_service_ && process.job != self_.job) name_service_->introduce(process);
}

void Connector::on_port_changed(Port& port) {
    ++generation_;
    if (datagrams_[port.index]) datagrams_[port.index]->restart_soon();
    if (!port.active) return;
    if (rdmacm_) rdmacm_->listen(port);
    card_.ports[port.index] = port.card;
}

void Connector::flush() {
    for (const auto& carrier : datagrams_) {
        if (carrier) carrier->flush();
    }
}

Handshake Connector::handshake_for(const Link& link, ProcessName to, uint64_t secret) const {
    Handshake message;
    message.step = link.initiator ? Handshake::Step::kRequest : Handshake::Step::kReply;
    message.kind = link.path.kind;
    message.from = self_;
    message.to = to;
    message.secret = secret;
    message.reply_secret = card_.secret;
    message.link_id = link.id;
    message.from_port = link.path.local_port;
    message.to_port = link.path.remote_port;
    message.mtu = link.path.mtu;
    message.reads_in_flight = link.reads_in_flight;
    message.pkey = link.path.pkey;
    message.global = link.path.global;
    message.from_gid = link.path.local_gid;
    message.to_gid = link.path.remote_gid;
    message.qpn = link.qp->qp_num;
    message.psn = link.psn;
    message.datagram_qpn = link.port.card.datagram_qpn;
    message.lid = link.port.card.lid;
    return message;
}

void Connector::transmit(const Handshake& message, const Link& link, bool ring_first) {
    if (link.path.carrier == CarrierKind::kNameService) {
        name_service_->send(message, ring_first);
    } else {
        datagrams_[link.path.local_port]->send(message, link.path);
    }
}

Link& Connector::add_link(Connection& connection, const Path& path, uint64_t id, bool initiator) {
    Port& port = fabric_.ports[path.local_port];
    connection.links.push_back(std::make_unique<Link>(
        commons_, connection, port, queues_[port.device->index], path, id, initiator));
    commons_.agenda.add(connection);
    return *connection.links.back();
}

}  // namespace openib
