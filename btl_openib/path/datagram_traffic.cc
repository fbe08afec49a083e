#include "btl_openib/path/datagram_traffic.h"

namespace openib {
namespace {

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

DatagramAddress DatagramTraffic::sender_of(const DatagramHeader& header, const DatagramPort& port,
                                           uint32_t qpn, std::optional<Gid> local_gid) const {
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
    return {ports_.destination_of(path, header.mtu), qpn};
}

void DatagramTraffic::serve_waiting() {
    std::deque<Channel*>& waiting = set_.waiting_for_port;
    for (size_t turns = waiting.size(); turns != 0; --turns) {
        Channel& channel = *waiting.front();
        const Destination* to = channel.datagrams().address().destination;
        if (to && to->port.full() && to->port.port().active) return;
        waiting.pop_front();
        channel.on_port_has_room();
    }
}

std::optional<DatagramTraffic::Message> DatagramTraffic::on_datagram(
    DatagramPort& port, const DatagramPort::Received& received, bool direct) {
    const auto outer = read_plain<DatagramHeader>(received.bytes);
    if (!outer || outer->secret != ports_.secret()) {
        if (Channel* channel = channels_.sender_of_short(received.bytes);
            channel && !channel->lost()) {
            const ByteView fragment =
                received.bytes.first(received.bytes.size() - sizeof(DatagramKey));
            channel->watch();
            return on_fragment(*channel, *read_plain<FragmentHeader>(fragment),
                               fragment.subspan(sizeof(FragmentHeader)), direct);
        }
        if (const auto handshake = decode_handshake(received.bytes))
            set_.report({handshake->from, *handshake});
        return std::nullopt;
    }
    const auto header = read_plain<FragmentHeader>(received.bytes.subspan(sizeof *outer));
    if (!header || !is_well_formed(*outer)) return std::nullopt;
    const ByteView payload = received.bytes.subspan(DatagramStream::kHeaders);
    if (header->kind == Kind::kPing || header->kind == Kind::kPong) {
        const DatagramAddress from =
            sender_of(*outer, port, received.from_qpn, read_plain<Gid>(payload));
        if (from.destination && header->kind == Kind::kPong)
            on_pong(*outer, from, header->is_closing());
        if (from.destination && header->kind == Kind::kPing)
            ports_.send(from, outer->reply_secret, kNoHandle,
                        header_for(Kind::kPong, set_.closing() ? FragmentHeader::kClosing : 0),
                        bytes_of(outer->from_gid));
        return std::nullopt;
    }
    Channel* channel = channel_of(*outer, port, received.from_qpn);
    return channel ? on_fragment(*channel, *header, payload, direct) : std::nullopt;
}

// Null if the datagram must be dropped. Answers will go back the way that it came.
Channel* DatagramTraffic::channel_of(const DatagramHeader& header, const DatagramPort& port,
                                     uint32_t qpn) {
    if (ports_.mtu() == 0 || header.from == ports_.self()) return nullptr;
    Channel& channel = channels_.named(header.from);
    channel.watch();
    uint64_t& secret = channel.contact().secret;
    if (secret == 0) secret = header.reply_secret;
    if (secret != header.reply_secret) channel.report(event::NewSecret{header.reply_secret});
    if (secret != header.reply_secret || channel.lost()) return nullptr;
    channel.datagrams().learn_handle(header.handle);
    if (came_from(channel.datagrams().address(), header, port, qpn)) return &channel;
    const DatagramAddress from = sender_of(header, port, qpn, std::nullopt);
    if (!from.destination) return nullptr;
    channel.report(event::Heard{from.destination->path});
    channel.aim(from);
    return &channel;
}

std::optional<DatagramTraffic::Message> DatagramTraffic::on_fragment(Channel& channel,
                                                                     const FragmentHeader& header,
                                                                     ByteView payload,
                                                                     bool direct) {
    DatagramStream& stream = channel.datagrams();
    const bool is_goodbye = header.kind == Kind::kGoodbye;
    if (is_goodbye) channel.report(event::Goodbye{header.ack, channel.contact().secret});
    if (is_goodbye ? !header.is_answer() : !channel.open() && set_.closing())
        stream.send_notice(ports_, channel.ends(), Kind::kGoodbye, 1);
    if (is_goodbye || !channel.open()) return std::nullopt;

    stream.on_header(ports_, channel.ends(), header);
    if (is_numbered(header.kind)) {
        if (channel.receiver().is_early(header.sequence)) channel.absorb_ring();
        channel.pause_if_overfull();
        const auto verdict =
            stream.on_data(channel.inbox(), channel.ends(), header, payload, direct);
        if (verdict == Receiver::Verdict::kDeliver) return Message{&channel, header.tag, payload};
        if (verdict == Receiver::Verdict::kMalformed)
            channel.reject(nullptr, "a malformed datagram");
    } else if (header.kind == Kind::kAck && header.is_closing()) {
        channel.on_peer_closing();
    } else if (header.kind == Kind::kInvitation && channel.links().empty()) {
        channel.report(event::Invited{});
    }
    channel.pump();
    return std::nullopt;
}

void DatagramTraffic::on_pong(const DatagramHeader& header, DatagramAddress from, bool is_closing) {
    Channel* channel = channels_.find(header.from);
    if (!channel || channel->contact().secret != header.reply_secret) return;
    event::Pong pong{from.destination->path, std::nullopt, is_closing};
    DatagramStream& stream = channel->datagrams();
    if (stream.silences() >= kSuspiciousSilences) {
        pong.silent = stream.address().destination->path;
        channel->aim(from);
        stream.start_afresh(channel->sender());
    }
    channel->report(pong);
}

}  // namespace openib
