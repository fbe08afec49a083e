// What each kind of fragment means. Nothing in one is trusted.
#include "btl_openib/engine/inbound.h"

namespace openib {
namespace {

// One request of this size keeps a link busy for well under its timeout, and loses little to a
// replay.
constexpr size_t kLargestPiece = size_t{4} << 20;
constexpr uint32_t kSmallestPiece = 256;

}  // namespace

bool Inbound::on_fragment(Link& link, ByteView fragment, bool direct, bool& deliver) {
    const auto header = read_plain<FragmentHeader>(fragment);
    if (!header) return false;
    const ByteView payload = fragment.subspan(sizeof *header);
    Peer& peer = peer_of(link);
    if (peer.state >= Peer::State::kClosing) return true;
    link.granted_by_peer = header->granted;
    if (!link.was_ready) {
        if (!link.alive()) return true;
        const auto hello = read_plain<Hello>(payload);
        return header->kind == Kind::kHello && hello && on_hello(peer, link, *hello);
    }
    peer.control.heard_on(link);
    peer.sender.merge_ack(header->ack);
    const bool wants_ack = header->flags & FragmentHeader::kWantsAck;
    if (wants_ack) peer.control.acknowledge(header->kind == Kind::kAck && header->total != 0);
    if (header->kind == Kind::kMessage || header->kind == Kind::kSegment ||
        header->kind == Kind::kBatch) {
        return on_numbered(peer, *header, payload, direct, deliver);
    }
    if (wants_ack) absorb_ring(peer);
    return on_notice(peer, link, header->kind, payload);
}

bool Inbound::on_numbered(Peer& peer, const FragmentHeader& header, ByteView payload, bool direct,
                          bool& deliver) {
    Receiver& receiver = peer.receiver;
    if (receiver.is_early(header.sequence)) absorb_ring(peer);
    if (receiver.is_repeat(header.sequence)) peer.control.acknowledge(false);
    const Receiver::Verdict verdict = receiver.accept(header, payload, direct);
    deliver = verdict == Receiver::Verdict::kDeliver;
    if (payload.size() <= kRingPayload) core_.consider_ring(peer, 1);
    return verdict != Receiver::Verdict::kMalformed;
}

bool Inbound::on_notice(Peer& peer, Link& link, Kind kind, ByteView body) {
    switch (kind) {
        case Kind::kAck:
            return true;
        case Kind::kRingOffer: {
            const auto offer = read_plain<RingOffer>(body);
            return offer && peer.sender.accept_ring(*offer);
        }
        case Kind::kFence:
        case Kind::kFenced: {
            const auto fence = read_plain<Fence>(body);
            if (fence) on_fence(peer, fence->link_id, kind == Kind::kFenced);
            return fence.has_value();
        }
        case Kind::kAtomicRequest: {
            const auto request = read_plain<AtomicRequest>(body);
            if (Transfer* operation =
                    request ? peer.software_atomics.on_request(*request) : nullptr) {
                Peer& self = core_.peer_named(core_.host.directory.self());
                self.transfers.start(*operation);
                core_.pump(self);
            }
            return request.has_value();
        }
        case Kind::kAtomicReply: {
            const auto reply = read_plain<AtomicReply>(body);
            if (reply && !peer.software_atomics.on_reply(*reply))
                link.fail("the peer refused " + peer.software_atomics.describe(), true);
            return reply.has_value();
        }
        case Kind::kGoodbye:
            if (peer.open()) {
                peer.state = Peer::State::kLeaving;
                peer.control.say_goodbye();
            }
            peer.heard_goodbye = true;
            peer.waiting_since.reset();
            core_.agenda.add_urgent(peer);
            return true;
        default:
            return false;
    }
}

bool Inbound::on_hello(Peer& peer, Link& link, const Hello& hello) {
    if (link.state != Link::State::kGreeting || hello.link_id != link.id ||
        hello.device >= kMaxDevices || hello.receive_payload < kMinReceivePayload ||
        hello.max_transfer < kSmallestPiece || hello.megabits == 0) {
        return false;
    }
    const size_t asked = core_.config.max_rdma_size
                             ? std::max<size_t>(core_.config.max_rdma_size, kSmallestPiece)
                             : SIZE_MAX;
    link.max_transfer =
        std::min({kLargestPiece, asked, size_t{hello.max_transfer}, size_t{link.port.max_message}});
    link.remote_receive_payload =
        std::min({hello.receive_payload, hello.max_transfer - uint32_t{sizeof(FragmentHeader)},
                  link.port.max_message - uint32_t{sizeof(FragmentHeader)}});
    link.remote_device = hello.device;
    link.remote_megabits = hello.megabits;
    link.probe_address = hello.probe_address;
    link.probe_key = hello.probe_key;
    link.probe_sink = core_.probe_sink;
    link.enter_ready();
    core_.connector.note_success(peer, link);
    peer.dormant = false;
    if (peer.links_to_replace != 0) {
        --peer.links_to_replace;
        ++core_.counters.reconnections;
    }
    if (core_.host.log.tracing())
        core_.host.log.trace("connected " + core_.name_both_ends(peer, &link.path) + ": " +
                             describe(link.path));
    return true;
}

// Either notice says that the peer's queue pair is gone. A fence is answered once ours is too.
void Inbound::on_fence(Peer& peer, uint64_t link_id, bool is_answer) {
    bool ours_is_gone = true;
    for (const auto& link : peer.links) {
        if (link->id != link_id) continue;
        link->fail({});
        link->fenced_by_peer = true;
        link->owes_fenced = !is_answer && link->qp;
        ours_is_gone = !link->qp;
        core_.agenda.add_urgent(peer);
    }
    if (ours_is_gone && !is_answer) peer.control.notify(Kind::kFenced, Fence{link_id});
}

}  // namespace openib
