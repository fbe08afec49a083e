#include "btl_openib/engine/datagram_traffic.h"

#include <fmt/format.h>

#include "btl_openib/engine/cards.h"
#include "btl_openib/engine/closing.h"
#include "btl_openib/engine/path_choice.h"
#include "btl_openib/engine/stopped_peers.h"
#include "btl_openib/engine/worker.h"

namespace openib {
namespace {

// Timeouts in a row after which the path is in doubt.
constexpr unsigned kSuspiciousSilences = 2;

// Our address that is nearest to the sender's.
std::optional<Gid> address_facing(const Port& port, const DatagramHeader& header) {
    std::optional<Gid> best;
    ptrdiff_t longest = -1;
    for (const PortAddress& address : port.card.addresses) {
        const ptrdiff_t shared =
            std::ranges::mismatch(address.gid, header.from_gid).in1 - address.gid.begin();
        if (address.kind != header.kind || shared <= longest) continue;
        longest = shared;
        best = address.gid;
    }
    return best;
}

bool is_well_formed(const DatagramHeader& header) {
    return header.version == kWireVersion && header.from_port < kMaxPorts &&
           header.reply_secret != 0 && header.kind < AddressKind::kIwarp &&
           header.mtu >= IBV_MTU_256 && header.mtu <= IBV_MTU_4096;
}

bool came_from(DatagramAddress address, const DatagramHeader& header, const DatagramPort& port,
               uint32_t qpn) {
    if (!address.destination || address.qpn != qpn || &address.destination->port != &port)
        return false;
    const Path& path = address.destination->path;
    return path.remote_lid == header.lid && path.remote_gid == header.from_gid;
}

}  // namespace

DatagramTraffic::DatagramTraffic(Worker& worker)
    : worker_(worker),
      context_(worker.process.name, worker.process.card.secret, worker.timeouts, worker.counters),
      mtu_(worker.process.card.datagram_mtu) {}

void DatagramTraffic::open_port(Port& fresh) {
    if (ports_[fresh.index] || !fresh.device->limits.datagrams ||
        worker_.config.carriers.datagram_priority == 0)
        return;
    try {
        auto port = std::make_unique<DatagramPort>(
            worker_.link_context, *worker_.adapters[fresh.device->index],
            worker_.ports[fresh.index], fresh, worker_.process.host.log);
        fresh.card.datagram_qpn = port->qpn();
        const std::lock_guard hold(worker_.lock);
        port->start();
        ports_[fresh.index] = std::move(port);
    } catch (const std::runtime_error& error) {
        worker_.process.trace(
            fmt::format("port {} has no datagrams: {}", fresh.card.name, error.what()));
    }
}

void DatagramTraffic::shut_down() {
    for (const auto& port : ports_) {
        if (port) port->shut_down();
    }
}

bool DatagramTraffic::flushed() const {
    return waiting_.empty() &&
           std::ranges::all_of(ports_, [](const auto& port) { return !port || port->flushed(); });
}

// Handshakes, pings and messages to one remote port share an address handle.
Destination* DatagramTraffic::destination_of(Path path, uint8_t remote_mtu) {
    DatagramPort* port = ports_[path.local_port].get();
    path.pkey = 0;
    path.mtu = std::max<uint8_t>(std::min({path.mtu, mtu_, remote_mtu}), IBV_MTU_256);
    return port ? &port->destination(path) : nullptr;
}

DatagramAddress DatagramTraffic::sender_of(const DatagramHeader& header, const DatagramPort& port,
                                           uint32_t qpn, std::optional<Gid> local_gid) {
    if (!local_gid) local_gid = address_facing(port.port(), header);
    if (!local_gid) return {};
    const Path path{.local_port = port.port().index,
                    .remote_port = header.from_port,
                    .kind = header.kind,
                    .local_gid = *local_gid,
                    .remote_gid = header.from_gid,
                    .remote_lid = header.lid,
                    .mtu = port.port().card.mtu,
                    .global = header.global != 0};
    return {destination_of(path, header.mtu), qpn};
}

bool DatagramTraffic::reaches(Peer& peer) {
    if (peer.datagrams.has_address()) return true;
    if (mtu_ == 0 || peer.is_self || !peer.contact.has_card()) return false;
    const uint8_t remote_mtu = peer.contact.host_card().datagram_mtu;
    if (remote_mtu == 0) return false;
    const Candidate* best =
        best_candidate(worker_, peer, Clock::now(),
                       [](const Candidate& candidate) { return can_be_pinged(candidate.path); });
    if (best)
        aim(peer, {destination_of(best->path, remote_mtu),
                   peer.contact.datagram_qpn(best->path.remote_port)});
    return peer.datagrams.has_address();
}

void DatagramTraffic::aim(Peer& peer, DatagramAddress address) {
    peer.datagrams.aim_at(address);
    worker_.in_use = true;
    on_route_changed(peer);
}

void DatagramTraffic::on_route_changed(Peer& peer) {
    const Destination* to = peer.datagrams.address().destination;
    const bool in_use = to && !peer.sender.link() && peer.open();
    peer.too_large_for_datagrams =
        in_use && peer.sender.largest_kept() > DatagramStream::room_in(to->path.mtu);
    if (std::exchange(peer.counted_on_datagrams, in_use) == in_use) return;
    worker_.counters.datagram_peers += in_use ? 1 : -1;
    if (in_use) worker_.trace("using datagrams between", peer, &to->path);
}

void DatagramTraffic::post(Peer& peer) {
    if (!peer.datagrams.has_address() && (!peer.sender.blocked() || !reaches(peer))) return;
    if (!peer.sender.link()) {
        if (peer.too_large_for_datagrams && peer.sender.all_acknowledged())
            peer.too_large_for_datagrams = false;
        if (!peer.too_large_for_datagrams && !peer.datagrams.send_data(context_, peer.channel()) &&
            !std::exchange(peer.waits_for_port, true))
            waiting_.push_back(&peer);
        consider_promotion(peer);
    }
    peer.datagrams.send_ack(context_, peer.channel(), false);
}

// The end that is invited dials, so that no queue pair is made unless both ends have room.
void DatagramTraffic::consider_promotion(Peer& peer) {
    if (peer.traffic() - peer.traffic_when_judged < worker_.config.promotion_threshold) return;
    peer.traffic_when_judged = peer.traffic();
    const Time now = Clock::now();
    if (!peer.links.empty() || worker_.closing ||
        (peer.attended && (peer.attended->invited || !peer.attended->dials.empty())) ||
        !worker_.parking.has_spare_room(peer, now))
        return;
    worker_.parking.note_invitation(now);
    peer.datagrams.send_notice(context_, peer.channel(), Kind::kInvitation);
}

void DatagramTraffic::serve_waiting() {
    for (size_t turns = waiting_.size(); turns != 0; --turns) {
        Peer& peer = *waiting_.front();
        const Destination* to = peer.datagrams.address().destination;
        if (to && to->port.full() && to->port.port().active) return;
        waiting_.pop_front();
        peer.waits_for_port = false;
        worker_.pump(peer);
    }
}

Time DatagramTraffic::serve(Peer& peer, Time now) {
    DatagramStream& stream = peer.datagrams;
    if (!stream.has_address()) return kNever;
    const unsigned before = stream.silences();
    const Time due = stream.on_timer(context_, peer.channel(), now, worker_.closing);
    if (stream.silences() > before) {
        worker_.trace("no acknowledgement, sending again between", peer,
                      &stream.address().destination->path);
        if (stream.silences() >= kSuspiciousSilences && has_card(worker_, peer, now))
            ping_all(peer);
    }
    post(peer);
    stream.send_ack(context_, peer.channel(), true);
    return peer.sender.link() || peer.sender.idle() ? due
                                                    : std::min(due, now + worker_.timeouts.watch);
}

void DatagramTraffic::send_handshake(const Path& path, ByteView bytes) {
    if (Destination* to = destination_of(path, mtu_))
        to->port.send(*to, path.remote_datagram_qpn, bytes);
}

// It names the address that it is aimed at, for the answer to come from.
void DatagramTraffic::ping(const Peer& peer, const Path& path) {
    Destination* to = destination_of(path, peer.contact.host_card().datagram_mtu);
    if (!to || !to->port.port().active) return;
    context_.send({to, peer.contact.datagram_qpn(path.remote_port)}, peer.contact.secret,
                  header_for(Kind::kPing), bytes_of(path.remote_gid));
}

void DatagramTraffic::ping_all(const Peer& peer) {
    const std::vector<Candidate>& candidates = worker_.hosts.candidates(peer.contact);
    if (std::ranges::count_if(candidates, can_be_pinged, &Candidate::path) < 2 &&
        can_be_pinged(candidates.empty() ? Path{} : candidates.front().path))
        return;  // there is nothing to choose
    for (const Candidate& candidate : candidates) {
        if (can_be_pinged(candidate.path)) ping(peer, candidate.path);
    }
}

bool DatagramTraffic::say_goodbye(Peer& peer) {
    const DatagramPort& port = peer.datagrams.address().destination->port;
    if (port.full() && port.port().active) return false;
    peer.datagrams.send_notice(context_, peer.channel(), Kind::kGoodbye);
    return true;
}

std::optional<Inbound::Arrival> DatagramTraffic::on_completion(const ibv_wc& completion,
                                                               bool direct) {
    DatagramPort& port = *ports_[DatagramPort::port_of(completion.wr_id)];
    const auto received = port.on_completion(completion);
    if (!received) {
        serve_waiting();
        return std::nullopt;
    }
    auto arrival = on_datagram(port, *received, direct);
    if (!arrival) port.repost(received->slot);
    return arrival;
}

std::optional<Inbound::Arrival> DatagramTraffic::on_datagram(DatagramPort& port,
                                                             const DatagramPort::Received& received,
                                                             bool direct) {
    const auto outer = read_plain<DatagramHeader>(received.bytes);
    if (!outer || outer->secret != worker_.process.card.secret) {
        if (const auto handshake = decode_handshake(received.bytes))
            worker_.connector.receive(*handshake, CarrierKind::kDatagram);
        return std::nullopt;
    }
    const auto header = read_plain<FragmentHeader>(received.bytes.subspan(sizeof *outer));
    if (!header || !is_well_formed(*outer)) return std::nullopt;
    const ByteView payload = received.bytes.subspan(DatagramStream::kHeaders);
    if (header->kind == Kind::kPing || header->kind == Kind::kPong) {
        const DatagramAddress from =
            sender_of(*outer, port, received.from_qpn, read_plain<Gid>(payload));
        if (from.destination && header->kind == Kind::kPong)
            on_pong(*outer, from, header->detail & FragmentHeader::kClosing);
        if (from.destination && header->kind == Kind::kPing)
            context_.send(from, outer->reply_secret,
                          header_for(Kind::kPong, worker_.closing ? FragmentHeader::kClosing : 0),
                          bytes_of(outer->from_gid));
        return std::nullopt;
    }
    if (mtu_ == 0 || outer->from == worker_.process.name) return std::nullopt;

    Peer& peer = worker_.peers.named(outer->from);
    worker_.watch(peer);
    if (!recognise(worker_, peer, outer->reply_secret) || peer.lost) return std::nullopt;
    // Answers go back the way that is known to work.
    if (!came_from(peer.datagrams.address(), *outer, port, received.from_qpn)) {
        const DatagramAddress from = sender_of(*outer, port, received.from_qpn, std::nullopt);
        if (!from.destination) return std::nullopt;
        worker_.hosts.note_verdict(peer.contact, from.destination->path, true);
        aim(peer, from);
    }
    if (!peer.open()) {
        if (header->kind == Kind::kGoodbye) on_goodbye(worker_, peer, header->ack);
        if (worker_.closing ? header->kind != Kind::kGoodbye || header->detail == 0
                            : header->kind == Kind::kGoodbye && header->detail == 0)
            peer.datagrams.send_notice(context_, peer.channel(), Kind::kGoodbye, 1);
        return std::nullopt;
    }

    peer.datagrams.on_header(context_, peer.channel(), *header);
    if (!is_numbered(header->kind)) {
        on_notice(peer, *header);
    } else {
        if (peer.receiver.is_early(header->sequence)) worker_.inbound.absorb_ring(peer);
        worker_.inbound.pause_if_overfull(peer);
        const Receiver::Verdict verdict = peer.datagrams.on_data(
            {worker_.mailbox, peer}, peer.channel(), *header, payload, direct);
        if (verdict == Receiver::Verdict::kDeliver)
            return Inbound::Arrival{.peer = &peer,
                                    .tag = header->tag,
                                    .bytes = payload,
                                    .port = &port,
                                    .slot = received.slot};
        if (verdict == Receiver::Verdict::kMalformed)
            worker_.inbound.reject(peer, nullptr, "a malformed datagram");
    }
    worker_.pump(peer);
    return std::nullopt;
}

void DatagramTraffic::on_pong(const DatagramHeader& header, DatagramAddress from, bool is_closing) {
    Peer* peer = worker_.peers.find(header.from);
    if (!peer || peer->contact.secret != header.reply_secret) return;
    worker_.hosts.note_verdict(peer->contact, from.destination->path, true);
    worker_.rail_watch.note_pong(*peer);
    note_pong_in_roll_calls(worker_, *peer, is_closing);
    DatagramStream& stream = peer->datagrams;
    if (stream.silences() >= kSuspiciousSilences) {
        const Destination* before = stream.address().destination;
        if (before != from.destination)
            worker_.hosts.note_verdict(peer->contact, before->path, false);
        worker_.rail_watch.suspect(*peer, Clock::now());
        aim(*peer, from);
        stream.start_afresh(peer->sender);
    }
    worker_.work.add_urgent(*peer);
}

void DatagramTraffic::on_notice(Peer& peer, const FragmentHeader& header) {
    if (header.kind == Kind::kAck && (header.detail & FragmentHeader::kClosing)) {
        on_peer_closing(peer);
    } else if (header.kind == Kind::kGoodbye) {
        on_goodbye(worker_, peer, header.ack);
        if (header.detail == 0)
            peer.datagrams.send_notice(context_, peer.channel(), Kind::kGoodbye, 1);
    } else if (header.kind == Kind::kInvitation && peer.links.empty() &&
               (worker_.slots.spare() != 0 || worker_.parking.has_spare_room(peer, Clock::now()))) {
        peer.connection().invited = true;
        worker_.work.add_urgent(peer);
    }
}

}  // namespace openib
