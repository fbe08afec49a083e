#include "btl_openib/engine/inbound.h"

#include <fmt/format.h>

#include "btl_openib/engine/link_fragments.h"
#include "btl_openib/engine/worker.h"

namespace openib {
namespace {

// A flood must not keep the caller here for good. No completion queue is this deep in practice.
constexpr unsigned kMostAbsorbed = 1U << 16;

// A new connection would meet these too.
bool blames_request(ibv_wc_status status) {
    return status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_PROT_ERR ||
           status == IBV_WC_LOC_ACCESS_ERR || status == IBV_WC_REM_ACCESS_ERR ||
           status == IBV_WC_REM_INV_REQ_ERR;
}

}  // namespace

[[gnu::always_inline]] inline bool Inbound::refill() {
    const size_t adapters = worker_.open_adapters.size();
    for (size_t turn = 0; turn < adapters; ++turn) {
        if (++last_polled_ >= adapters) last_polled_ = 0;
        Adapter& adapter = *worker_.open_adapters[last_polled_];
        const int count = adapter.poll(batch_.data(), kBatch);
        if (count < 0) [[unlikely]]
            retire_adapter(adapter, "ibv_poll_cq failed");
        if (count <= 0) continue;
        source_ = &adapter;
        next_ = 0;
        count_ = count;
        return true;
    }
    return false;
}

bool Inbound::poll() { return has_completions() || refill(); }

Peer* Inbound::take_small_message(SmallMessage& copy) {
    worker_.attended = true;
    // A process whose peers are all on its own host should pay next to nothing.
    if (!has_completions() && !(worker_.in_use && refill())) return nullptr;
    const ibv_wc& completion = batch_[next_];
    if ((completion.wr_id & kRequestKinds) != 0 || completion.status != IBV_WC_SUCCESS)
        return nullptr;
    Link* link = source_->link_with_qpn(completion.qp_num);
    const size_t size = completion.byte_len - sizeof(FragmentHeader);
    if (!link || link->state() != Link::State::kReady || size > kRingPayload) return nullptr;
    Buffer* buffer = buffer_of_receive(completion.wr_id);
    const FragmentHeader& header = header_of(*buffer);
    Peer& peer = peer_of(*link);
    if (header.kind != Kind::kMessage || header.flags != 0 || header.tag >= kFirstBackgroundTag ||
        !peer.open() || peer.sender.paused() || !peer.receiver.take_if_next(header.sequence))
        return nullptr;

    ++next_;
    link->on_receive_completion();
    link->hear_credits(header.granted);
    peer.notices.heard_on(*link);
    peer.sender.merge_ack(header.ack);
    copy.header.tag = header.tag;
    copy.header.length = sizeof(SlotHeader) + size;
    if (size <= 32) {
        std::memcpy(copy.payload, payload_of(*buffer), 32);
    } else {
        copy_long(copy.payload, payload_of(*buffer), size);
    }
    link->repost(buffer);
    if (!peer.receiver.has_ring()) worker_.rings.count_message(peer);
    if (peer.receiver.at_checkpoint()) [[unlikely]]
        peer.receiver.catch_up({worker_.mailbox, peer});
    if (!peer.watched || link->credits().worth_returning() || !peer.notices.quiet(peer.receiver) ||
        !peer.sender.settle(*link)) [[unlikely]]
        worker_.pump(peer);
    return &peer;
}

std::optional<Inbound::Arrival> Inbound::handle_next(bool direct) {
    const ibv_wc& completion = batch_[next_++];
    if (completion.wr_id & kSendRequest) {
        on_send_completion(completion);
        return std::nullopt;
    }
    return completion.wr_id & kDatagramRequest ? worker_.datagrams.on_completion(completion, direct)
                                               : on_receive(completion, direct);
}

std::optional<Inbound::Arrival> Inbound::on_receive(const ibv_wc& completion, bool direct) {
    Buffer* buffer = buffer_of_receive(completion.wr_id);
    Link* link = source_->link_with_qpn(completion.qp_num);
    if (!link) [[unlikely]] {
        if (SharedReceives* shared = source_->shared_receives()) shared->repost(buffer);
        return std::nullopt;
    }
    link->on_receive_completion();
    Peer& peer = peer_of(*link);
    if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
        on_error(*link, completion);
    } else {
        const ByteView fragment(buffer->data,
                                std::min(completion.byte_len, buffer->pool->buffer_size()));
        const Receiver::Verdict verdict = on_link_fragment(worker_, *link, fragment, direct);
        if (verdict == Receiver::Verdict::kDeliver) {
            link->lend();
            // What the fragment acknowledged may let our own messages go.
            if (peer.sender.blocked()) peer.sender.pump();
            return Arrival{&peer, header_of(*buffer).tag, fragment.subspan(sizeof(FragmentHeader)),
                           link, buffer};
        }
        if (verdict == Receiver::Verdict::kMalformed) reject(peer, link, "a malformed fragment");
        pause_if_overfull(peer);
    }
    link->repost(buffer);
    worker_.pump(peer);
    return std::nullopt;
}

void Inbound::finish(const Arrival& arrival) {
    arrival.link ? arrival.link->take_back(arrival.buffer) : arrival.port->repost(arrival.slot);
    worker_.pump(*arrival.peer);
}

void Inbound::on_send_completion(const ibv_wc& completion) {
    Link* link = source_->link_with_number(Link::link_number_of(completion.wr_id));
    if (!link) return;
    if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
        on_error(*link, completion);
        return link->on_flushed_send(completion.wr_id);
    }
    link->on_send_completion(completion.wr_id);
    Peer& peer = peer_of(*link);
    if ((completion.wr_id & kRequestKinds) == kConfirmingRequest && peer.only_transfers_wait()) {
        peer.transfers->pump();
    } else {
        worker_.pump(peer);
    }
}

void Inbound::on_error(Link& link, const ibv_wc& completion) {
    if (completion.status == IBV_WC_WR_FLUSH_ERR) return link.fail({Cause::kFlushed});
    std::string detail =
        fmt::format("{} (status {}, vendor error {:#x})", ibv_wc_status_str(completion.status),
                    static_cast<int>(completion.status), completion.vendor_err);
    if (!(completion.wr_id & kSendRequest) || !blames_request(completion.status))
        return link.fail({Cause::kBroken, std::move(detail)});
    // The hello is every link's first request, and has no key when it goes inline.
    const uint32_t request = Link::request_number_of(completion.wr_id);
    if (completion.status == IBV_WC_LOC_PROT_ERR && request == 1 &&
        link.fits_inline(sizeof(FragmentHeader) + sizeof(Hello))) {
        link.adapter().ignores_inline = true;
        return link.fail({Cause::kInlineIgnored, std::move(detail)});
    }
    const TransferQueue* transfers = peer_of(link).transfers.get();
    if (const std::string what = transfers ? transfers->describe(link, request) : ""; !what.empty())
        detail += " in " + what;
    link.fail({Cause::kBadRequest, std::move(detail)});
}

void Inbound::absorb() {
    for (unsigned handled = 0; handled < kMostAbsorbed && poll(); ++handled) handle_next(false);
}

void Inbound::absorb_ring(Peer& peer) {
    if (const auto ack = peer.receiver.absorb_ring({worker_.mailbox, peer})) {
        peer.sender.merge_ack(*ack);
        pause_if_overfull(peer);
    }
}

void Inbound::pause_if_overfull(Peer& peer) {
    if (!worker_.mailbox.overfull() || peer.receiver.pausing || peer.is_closing || worker_.closing)
        [[likely]]
        return;
    peer.receiver.pausing = true;
    paused_.push_back(&peer);
    if (peer.connected()) peer.notices.acknowledge();
}

void Inbound::resume_all() {
    for (Peer* peer : std::exchange(paused_, {})) {
        peer->receiver.pausing = false;
        if (peer->connected()) {
            peer->notices.acknowledge();
        } else if (peer->datagrams.has_address()) {
            peer->datagrams.acknowledge_now();
        }
        worker_.pump(*peer);
    }
}

void Inbound::reject(Peer& peer, Link* link, const char* what) {
    const std::string detail = fmt::format("the peer sent {}", what);
    if (!link) link = fastest_link(peer.links);
    link ? link->fail({Cause::kProtocol, detail}) : worker_.lose(peer, detail);
}

void Inbound::retire_adapter(Adapter& adapter, const std::string& cause) {
    if (adapter.dead.exchange(true)) return;
    worker_.process.registrar.leave_out(adapter.device);
    for (Link* link : adapter.links()) link->fail({Cause::kAdapterFailed, cause});
    worker_.process.control.wake();  // which marks its ports as down
}

}  // namespace openib
