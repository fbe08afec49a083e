#include "btl_openib/path/notices.h"

namespace openib {
namespace {

// Only a peer that asks far faster than it reads can reach this.
constexpr size_t kMostNotices = 64;

bool has_slot(const Link& link) { return link.free_slots() >= QueuePair::kReservedSlots; }

// The last credit is for returning credits.
bool takes_notices(const Link& link) {
    return link.greeted() && link.credits().left() > 1 && has_slot(link);
}

// The others can wait until the peer is in MPI again.
bool wakes_peer(Kind kind) {
    return kind != Kind::kAck && kind != Kind::kRingOffer && kind != Kind::kAtomicReply;
}

}  // namespace

void Notices::queue(Kind kind, ByteView body, uint32_t detail) {
    Notice notice{kind, detail, {body.begin(), body.end()}};
    if (!queued_) queued_ = std::make_unique<std::vector<Notice>>();
    if (queued_->size() < kMostNotices && std::ranges::find(*queued_, notice) == queued_->end())
        queued_->push_back(std::move(notice));
}

void Notices::withdraw(Kind kind) {
    if (!queued_) return;
    std::erase_if(*queued_, [kind](const Notice& notice) { return notice.kind == kind; });
    if (queued_->empty()) queued_.reset();
}

void Notices::pump(SendResources& resources, const Links& links, Receiver& acks) {
    refused_ = false;
    for (const auto& link : links) {
        if (link->due() != 0 && link->alive()) [[unlikely]]
            tell(resources, *link, acks);
    }
    while (queued_) {
        Link* link = link_with_room(links);
        const Notice& notice = queued_->front();
        if (!link || !post(resources, *link, acks, notice.kind, notice.body, notice.detail)) break;
        queued_->erase(queued_->begin());
        if (queued_->empty()) queued_.reset();
    }
    if (soliciting_ || ack_due_ || acks.owes_ack()) {
        if (Link* link = link_with_room(links)) post(resources, *link, acks, Kind::kAck);
    }
    for (const auto& link : links) {
        if (!link->credits().worth_returning() || !link->greeted() || link->credits().left() == 0)
            continue;
        if (!has_slot(*link) || !post(resources, *link, acks, Kind::kAck)) refused_ = true;
    }
}

void Notices::tell(SendResources& resources, Link& link, Receiver& acks) {
    if (link.due() & Link::kHello) {
        const Port& port = resources.domain.process.fabric.ports[link.path().local_port];
        const SharedReceives* shared = link.adapter().shared_receives();
        const Hello hello{
            .link_id = link.id(),
            .probe_address = reinterpret_cast<uintptr_t>(resources.probe.data()),
            .probe_key = resources.probe.remote_key(link.device()),
            .receive_payload = static_cast<uint32_t>(resources.pools.largest_payload()),
            .max_transfer = port.max_message,
            .megabits = port.card.megabits,
            .device = link.device(),
            .may_lack_receives = shared && shared->overcommitted(),
            .queue_pairs = port.queue_pairs_per_rail,
        };
        if (post(resources, link, acks, Kind::kHello, bytes_of(hello)))
            link.note_told(Link::kHello);
    }
    const auto say = [&](Link::Due what, Kind kind, uint32_t detail) {
        if (!(link.due() & what)) return;
        if (takes_notices(link) && post(resources, link, acks, kind, {}, detail)) {
            link.note_told(what);
        } else {
            refused_ = true;
        }
    };
    say(Link::kRejectEviction, Kind::kRejectEviction, 0);
    say(Link::kRecall, Kind::kCreditRecall, 0);
    say(Link::kSurrender, Kind::kCreditSurrender, link.spare_credits());
    say(Link::kEvict, Kind::kEvict, link.evicts_urgently());
}

Link* Notices::link_with_room(const Links& links) const {
    if (last_heard_on_ && takes_notices(*last_heard_on_)) return last_heard_on_;
    for (const auto& link : links) {
        if (takes_notices(*link)) return link.get();
    }
    return nullptr;
}

bool Notices::post(SendResources& resources, Link& link, Receiver& acks, Kind kind, ByteView body,
                   uint32_t detail) {
    alignas(FragmentHeader) std::array<std::byte, 128> inline_copy;
    const uint32_t size = sizeof(FragmentHeader) + body.size();
    Buffer* buffer = nullptr;
    if (size > inline_copy.size() || !link.fits_inline(size)) {
        buffer = resources.pools.small().take_beyond_cap();
        if (!buffer) {
            refused_ = resources.pools.ran_short = true;
            return false;
        }
    }
    std::byte* fragment = buffer ? buffer->data : inline_copy.data();
    const bool solicits = kind == Kind::kAck && soliciting_;
    FragmentHeader& header = *new (fragment) FragmentHeader;
    header.kind = kind;
    header.flags = solicits ? FragmentHeader::kWantsAck : 0;
    header.detail = solicits && closing_ ? FragmentHeader::kClosing : detail;
    header.granted = link.credits().total_granted();
    acks.stamp(header);
    copy_bytes(body, fragment + sizeof header);

    const uint32_t key = buffer ? (*buffer->local_keys)[link.device()] : 0;
    const bool is_last = kind == Kind::kGoodbye || kind == Kind::kEvict;
    const bool posted =
        link.send({fragment, size, key}, buffer || is_last, solicits || wakes_peer(kind));
    if (buffer) posted ? link.hold_until_sent(buffer) : release(buffer);
    if (!posted) {
        ack_due_ = refused_ = true;
        return false;
    }
    if (kind == Kind::kCreditSurrender) link.surrender_credits(detail);
    if (kind == Kind::kAck) soliciting_ = ack_due_ = false;
    return true;
}

}  // namespace openib
