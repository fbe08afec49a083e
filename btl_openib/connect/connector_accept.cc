// Answering what the carriers bring in.
#include <algorithm>

#include "btl_openib/base/pace.h"
#include "btl_openib/connect/connector.h"

namespace openib {
namespace {

Link* find_link(const Connection& connection, uint64_t id, bool initiator) {
    for (const auto& link : connection.links) {
        if (link->id == id && link->initiator == initiator) return link.get();
    }
    return nullptr;
}

// A card is published once, so a handshake is how we hear that the peer's LID or GID has changed.
void learn_address(Connection& connection, const Handshake& message) {
    if (!connection.card || message.from_port >= connection.card->ports.size()) return;
    CardPort& port = connection.card->ports[message.from_port];
    const auto of_kind = [&](const PortAddress& address) { return address.kind == message.kind; };
    const auto is_known = [&](const PortAddress& address) {
        return of_kind(address) && address.gid == message.from_gid;
    };
    const auto stale = std::ranges::any_of(port.addresses, is_known)
                           ? port.addresses.end()
                           : std::ranges::find_if(port.addresses, of_kind);
    const bool new_pkey = std::ranges::none_of(
        port.pkeys, [&](uint16_t pkey) { return (pkey & 0x7fff) == message.pkey; });
    if (port.lid == message.lid && stale == port.addresses.end() && !new_pkey) return;
    port.lid = message.lid;
    if (stale != port.addresses.end()) stale->gid = message.from_gid;
    if (new_pkey) port.pkeys.insert(port.pkeys.begin(), message.pkey | 0x8000);
    connection.routes_made_for = 0;
    for (const auto& link : connection.links) {
        if (link->state == Link::State::kRequesting && link->id != message.link_id &&
            link->path.remote_port == message.from_port)
            link->fail({});
    }
}

Path path_back(const Handshake& request, const Port& port, CarrierKind carrier) {
    Path path;
    path.local_port = request.to_port;
    path.remote_port = request.from_port;
    path.kind = request.kind;
    path.local_gid = request.to_gid;
    path.remote_gid = request.from_gid;
    path.remote_lid = request.lid;
    path.pkey = request.pkey;
    path.mtu = std::min(request.mtu, port.card.mtu);
    path.global = request.global != 0;
    path.remote_datagram_qpn = request.datagram_qpn;
    path.carrier = carrier;
    if (carrier == CarrierKind::kNameService && !port.gid_index(path.local_gid, path.kind)) {
        const auto present = std::ranges::find(port.card.addresses, path.kind, &PortAddress::kind);
        if (present != port.card.addresses.end()) path.local_gid = present->gid;
    }
    return path;
}

}  // namespace

Connection* Connector::authenticate(const Handshake& message) {
    if (message.secret != card_.secret || message.to != self_ ||
        message.to_port >= fabric_.ports.size())
        return nullptr;
    return lookup_(message.from);
}

void Connector::on_message(const Handshake& message, CarrierKind carrier) {
    Connection* connection = authenticate(message);
    if (!connection) return;
    if (message.step == Handshake::Step::kRequest) {
        on_request(*connection, message, carrier);
    } else {
        on_reply(*connection, message);
    }
}

void Connector::on_request(Connection& connection, const Handshake& request, CarrierKind carrier) {
    Link* link = find_link(connection, request.link_id, false);
    if (!link) {
        learn_address(connection, request);
        link = admit(request, carrier);
        if (!link) return;
        try {
            link->connect(request.qpn, request.psn);
            link->enter_greeting();
        } catch (const std::exception& error) {
            link->fail(error.what());
        }
    }
    // A repeated request means that our reply was lost.
    if (link->state == Link::State::kGreeting && link->path.carrier == carrier)
        transmit(reply_to(request, *link), *link, false);
}

Link* Connector::admit(const Handshake& request, CarrierKind carrier) {
    Connection* connection = authenticate(request);
    if (!connection || request.step != Handshake::Step::kRequest) return nullptr;
    const Port& port = fabric_.ports[request.to_port];
    if (!port.active) return nullptr;
    const Path path = path_back(request, port, carrier);

    // When both ends ask at once, the request of the lower name stands.
    for (const auto& own : connection->links) {
        const bool crosses =
            own->state == Link::State::kRequesting && own->path.carrier == carrier &&
            own->path.local_port == path.local_port && own->path.remote_port == path.remote_port &&
            own->path.remote_gid == path.remote_gid;
        if (!crosses || request.from == self_) continue;
        if (self_.key() > request.from.key()) {
            own->fail({});
            continue;
        }
        // One of ours from before an outage may be far into its back-off. librdmacm's cannot be
        // hurried, so it is left to race with the peer's.
        if (Clock::now() - own->started < head_start(config_)) return nullptr;
        own->resend_at = {};
        if (carrier != CarrierKind::kRdmacm) return nullptr;
    }
    try {
        Link& link = add_link(*connection, path, request.link_id, false);
        link.reads_in_flight = std::min(link.reads_in_flight, request.reads_in_flight);
        return &link;
    } catch (const std::exception& error) {
        connection->note_fault(path, error.what());  // the peer asks again
        return nullptr;
    }
}

Handshake Connector::reply_to(const Handshake& request, const Link& link) const {
    return handshake_for(link, request.from, request.reply_secret);
}

void Connector::on_reply(Connection& connection, const Handshake& reply) {
    Link* link = find_link(connection, reply.link_id, true);
    if (!link || link->state != Link::State::kRequesting ||
        link->path.carrier == CarrierKind::kRdmacm)
        return;
    learn_address(connection, reply);
    link->path.remote_gid = reply.from_gid;
    link->path.remote_lid = reply.lid;
    link->path.mtu = std::min(link->path.mtu, reply.mtu);
    link->reads_in_flight = std::min(link->reads_in_flight, reply.reads_in_flight);
    try {
        link->connect(reply.qpn, reply.psn);
        link->enter_greeting();
    } catch (const std::exception& error) {
        link->fail(error.what());
    }
}

}  // namespace openib
