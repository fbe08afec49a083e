#include "btl_openib/engine/link_fragments.h"

#include "btl_openib/base/error.h"
#include "btl_openib/engine/closing.h"
#include "btl_openib/engine/dialling.h"
#include "btl_openib/engine/recovery.h"

namespace openib {
namespace {

// One request of this size keeps a link busy for well under its timeout, and loses little to a
// replay.
constexpr size_t kLargestPiece = size_t{4} << 20;
constexpr uint32_t kSmallestPiece = 256;

bool on_hello(Worker& worker, Link& link, const Hello& hello) {
    if (hello.link_id != link.id() || hello.device >= kMaxDevices ||
        hello.receive_payload < kMinReceivePayload || hello.max_transfer < kSmallestPiece ||
        hello.megabits == 0)
        return false;
    const Port& port = worker.ports[link.path().local_port];
    const uint32_t longest = std::min(hello.max_transfer, port.max_message);
    const size_t setting = worker.config.max_rdma_size;
    const size_t asked = setting != 0 ? std::max<size_t>(setting, kSmallestPiece) : SIZE_MAX;
    const Buffer& sink = *worker.probe_sink;
    link.on_hello({
        .receive_payload =
            std::min(hello.receive_payload, longest - uint32_t{sizeof(FragmentHeader)}),
        .max_transfer = static_cast<uint32_t>(std::min({kLargestPiece, asked, size_t{longest}})),
        .megabits = std::min(hello.megabits, port.card.megabits),
        .device = static_cast<uint8_t>(hello.device),
        .may_lack_receives = hello.may_lack_receives != 0,
        .queue_pairs = static_cast<uint8_t>(std::clamp<size_t>(
            hello.queue_pairs, port.queue_pairs_per_rail, kMaxQueuePairsPerRail)),
        .probe = {hello.probe_address, hello.probe_key},
        .probe_sink = {sink.data, sizeof(uint64_t), (*sink.local_keys)[link.device()]},
    });
    on_link_ready(worker, link);
    return true;
}

bool on_atomic_request(Worker& worker, Peer& peer, const AtomicRequest& request) {
    Transfer* operation = worker.transfers_of(peer).software.on_request(
        request, [&worker, &peer] { worker.pump(peer); });
    if (operation) {
        Peer& self = worker.peers.named(worker.process.name);
        worker.transfers_of(self).start(*operation);
        worker.pump(self);
    }
    return true;
}

bool on_atomic_reply(Link& link, const AtomicReply& reply) {
    TransferQueue* transfers = peer_of(link).transfers.get();
    if (transfers && !transfers->software.on_reply(reply))
        link.fail({Cause::kProtocol, "the peer refused " + transfers->software.describe()});
    return true;
}

bool on_port(Peer& peer, uint32_t index, ByteView body) {
    if (index >= kMaxPorts) return false;
    auto& changed = peer.connection().changed_ports;
    std::erase_if(changed, [&](const auto& known) { return known.first == index; });
    try {
        changed.emplace_back(index, decode_port(body));
    } catch (const Error&) {
        return false;
    }
    return true;
}

bool on_subject(Worker& worker, Peer& peer, const FragmentHeader& header, uint64_t id) {
    if (header.kind == Kind::kRingRecall) {
        worker.rings.on_recall(peer, id);
    } else if (header.kind == Kind::kRingReturn) {
        worker.rings.on_return(peer, id, header.detail != 0);
    } else {
        on_fence(peer, id, header.kind == Kind::kFence);
    }
    return true;
}

bool on_notice(Worker& worker, Link& link, const FragmentHeader& header, ByteView body) {
    Peer& peer = peer_of(link);
    switch (header.kind) {
        case Kind::kAck:
            if (header.detail & FragmentHeader::kClosing) on_peer_closing(peer);
            return true;
        case Kind::kGoodbye:
            on_goodbye(worker, peer, header.ack);
            return true;
        case Kind::kRingOffer: {
            const auto offer = read_plain<RingOffer>(body);
            return offer && worker.rings.on_offer(link, *offer);
        }
        case Kind::kRingRecall:
        case Kind::kRingReturn:
        case Kind::kFence:
        case Kind::kFenced: {
            const auto subject = read_plain<Subject>(body);
            return subject && on_subject(worker, peer, header, subject->id);
        }
        case Kind::kAtomicRequest: {
            const auto request = read_plain<AtomicRequest>(body);
            return request && on_atomic_request(worker, peer, *request);
        }
        case Kind::kAtomicReply: {
            const auto reply = read_plain<AtomicReply>(body);
            return reply && on_atomic_reply(link, *reply);
        }
        case Kind::kEvict:
            worker.parking.on_request(link, header.detail != 0);
            return true;
        case Kind::kRejectEviction:
            worker.parking.on_refusal(link);
            return true;
        case Kind::kCreditRecall:
            link.note_due(Link::kSurrender);
            return true;
        case Kind::kCreditSurrender:
            return header.detail <= Credits::kLargestWindow && link.on_surrender(header.detail);
        case Kind::kPort:
            return on_port(peer, header.detail, body);
        default:
            return false;
    }
}

}  // namespace

Receiver::Verdict on_link_fragment(Worker& worker, Link& link, ByteView fragment, bool direct) {
    using Verdict = Receiver::Verdict;
    const auto verdict_for = [](bool well_formed) {
        return well_formed ? Verdict::kAbsorbed : Verdict::kMalformed;
    };
    const auto header = read_plain<FragmentHeader>(fragment);
    if (!header) return Verdict::kMalformed;
    const ByteView payload = fragment.subspan(sizeof *header);
    Peer& peer = peer_of(link);
    if (peer.state >= Peer::State::kClosing) return Verdict::kAbsorbed;
    link.hear_credits(header->granted);
    if (!link.was_ready()) [[unlikely]] {
        if (!link.alive()) return Verdict::kAbsorbed;
        const auto hello = read_plain<Hello>(payload);
        return verdict_for(header->kind == Kind::kHello && hello && on_hello(worker, link, *hello));
    }

    peer.notices.heard_on(link);
    peer.sender.merge_ack(header->ack);
    if (peer.sender.link()) peer.sender.set_paused(header->flags & FragmentHeader::kPause);
    if (header->flags & FragmentHeader::kStarved) link.on_peer_starved();
    const bool wants_ack = header->flags & FragmentHeader::kWantsAck;
    if (wants_ack) peer.notices.acknowledge();
    if (!is_numbered(header->kind)) {
        if (wants_ack) worker.inbound.absorb_ring(peer);
        return verdict_for(on_notice(worker, link, *header, payload));
    }

    Receiver& receiver = peer.receiver;
    if (receiver.is_early(header->sequence)) worker.inbound.absorb_ring(peer);
    if (receiver.is_repeat(header->sequence)) peer.notices.acknowledge();
    if (payload.size() <= kRingPayload && !receiver.has_ring()) worker.rings.count_message(peer);
    return receiver.accept({worker.mailbox, peer}, *header, payload, direct);
}

}  // namespace openib
