#include "btl_openib/path/link_fragments.h"

#include "btl_openib/base/error.h"

namespace openib {
namespace {

// One request of this size keeps a link busy for well under its timeout, and loses little to a
// replay.
constexpr size_t kLargestPiece = size_t{4} << 20;
constexpr uint32_t kSmallestPiece = 256;

bool on_atomic_reply(Link& link, const AtomicReply& reply) {
    TransferQueue* transfers = link.channel().transfers();
    if (transfers && !transfers->software.on_reply(reply))
        link.fail({Cause::kProtocol, "the peer refused " + transfers->software.describe()});
    return true;
}

bool on_port(Channel& channel, uint32_t index, ByteView body) {
    if (index >= kMaxPorts) return false;
    try {
        channel.report(event::PortChanged{static_cast<uint8_t>(index), decode_port(body)});
    } catch (const Error&) {
        return false;
    }
    return true;
}

// The peer's end of this link is fenced. With `asks`, it waits to hear the same of ours.
void on_fence(Channel& channel, uint64_t link_id, bool asks) {
    bool known = false;
    for (const auto& link : channel.links()) {
        if (link->id() != link_id) continue;
        known = true;
        link->on_peer_fenced(asks);
    }
    if (asks && !known) channel.notices().queue(Kind::kFenced, bytes_of(Subject{link_id}));
}

}  // namespace

bool LinkFragments::on_hello(Link& link, const Hello& hello) {
    if (hello.link_id != link.id() || hello.device >= kMaxDevices ||
        hello.receive_payload < kMinReceivePayload || hello.max_transfer < kSmallestPiece ||
        hello.megabits == 0)
        return false;
    const Process& process = set_.resources.domain.process;
    const Port& port = process.fabric.ports[link.path().local_port];
    const uint32_t longest = std::min(hello.max_transfer, port.max_message);
    const size_t setting = process.config.max_rdma_size;
    const size_t asked = setting != 0 ? std::max<size_t>(setting, kSmallestPiece) : SIZE_MAX;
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
        .probe_sink = set_.resources.probe_sink(link.device()),
    });
    link.channel().report(event::LinkReady{link.id(), link.initiator()});
    return true;
}

bool LinkFragments::on_atomic_request(Channel& channel, const AtomicRequest& request) {
    Transfer* operation =
        channel.open_transfers().software.on_request(request, [&channel] { channel.pump(); });
    if (operation) {
        Channel& self = channels_.named(set_.datagrams.self());
        self.open_transfers().start(*operation);
        self.pump();
    }
    return true;
}

bool LinkFragments::on_subject(Channel& channel, const FragmentHeader& header, uint64_t id) {
    if (header.kind == Kind::kRingRecall) {
        rings_.on_recall(channel, id);
    } else if (header.kind == Kind::kRingReturn) {
        rings_.on_return(channel, id, header.was_unaffordable());
    } else {
        on_fence(channel, id, header.kind == Kind::kFence);
    }
    return true;
}

bool LinkFragments::on_notice(Link& link, const FragmentHeader& header, ByteView body) {
    Channel& channel = link.channel();
    switch (header.kind) {
        case Kind::kAck:
            if (header.is_closing()) channel.on_peer_closing();
            return true;
        case Kind::kGoodbye:
            channel.report(event::Goodbye{header.ack, channel.contact().secret});
            return true;
        case Kind::kRingOffer: {
            const auto offer = read_plain<RingOffer>(body);
            return offer && rings_.on_offer(link, *offer);
        }
        case Kind::kRingRecall:
        case Kind::kRingReturn:
        case Kind::kFence:
        case Kind::kFenced: {
            const auto subject = read_plain<Subject>(body);
            return subject && on_subject(channel, header, subject->id);
        }
        case Kind::kAtomicRequest: {
            const auto request = read_plain<AtomicRequest>(body);
            return request && on_atomic_request(channel, *request);
        }
        case Kind::kAtomicReply: {
            const auto reply = read_plain<AtomicReply>(body);
            return reply && on_atomic_reply(link, *reply);
        }
        case Kind::kEvict:
            channel.report(event::EvictionAsked{link.id(), header.is_urgent()});
            return true;
        case Kind::kRejectEviction:
            channel.report(event::EvictionRejected{link.id()});
            return true;
        case Kind::kCreditRecall:
            link.note_due(Link::kSurrender);
            return true;
        case Kind::kCreditSurrender:
            return header.credits() <= Credits::kLargestWindow &&
                   link.on_surrender(header.credits());
        case Kind::kPort:
            return on_port(channel, header.port_index(), body);
        default:
            return false;
    }
}

Receiver::Verdict LinkFragments::on_fragment(Link& link, ByteView fragment, bool direct) {
    using Verdict = Receiver::Verdict;
    const auto verdict_for = [](bool well_formed) {
        return well_formed ? Verdict::kAbsorbed : Verdict::kMalformed;
    };
    const auto header = read_plain<FragmentHeader>(fragment);
    if (!header) return Verdict::kMalformed;
    const ByteView payload = fragment.subspan(sizeof *header);
    Channel& channel = link.channel();
    if (channel.gate() >= Gate::kClosing) return Verdict::kAbsorbed;

    link.hear_credits(header->granted);
    if (!link.was_ready()) [[unlikely]] {
        if (!link.alive()) return Verdict::kAbsorbed;
        const auto hello = read_plain<Hello>(payload);
        return verdict_for(header->kind == Kind::kHello && hello && on_hello(link, *hello));
    }
    Sender& sender = channel.sender();
    channel.notices().heard_on(link);
    sender.merge_ack(header->ack);
    if (sender.link()) sender.set_paused(header->flags & FragmentHeader::kPause);
    if (header->flags & FragmentHeader::kStarved) link.on_peer_starved();
    const bool wants_ack = header->flags & FragmentHeader::kWantsAck;
    if (wants_ack) channel.notices().acknowledge();
    if (!is_numbered(header->kind)) {
        if (wants_ack) channel.absorb_ring();
        return verdict_for(on_notice(link, *header, payload));
    }
    Receiver& receiver = channel.receiver();
    if (receiver.is_early(header->sequence)) channel.absorb_ring();
    if (receiver.is_repeat(header->sequence)) channel.notices().acknowledge();
    if (payload.size() <= kRingPayload && !receiver.has_ring()) rings_.count_message(channel, link);
    return receiver.accept(channel.inbox(), *header, payload, direct);
}

}  // namespace openib
