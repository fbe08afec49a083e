#include "btl_openib/path/inbound.h"

#include <fmt/format.h>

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
    const size_t adapters = adapters_.size();
    for (size_t turn = 0; turn < adapters; ++turn) {
        if (++last_polled_ >= adapters) last_polled_ = 0;
        Adapter& adapter = *adapters_[last_polled_];
        const int count = adapter.poll(batch_.data(), kBatch);
        if (count < 0) [[unlikely]]
            retire_adapter(adapter, "ibv_poll_cq failed");
        if (count <= 0) continue;
        source_ = &adapter;
        last_ring_ = adapter.last_ring();
        next_ = 0;
        count_ = count;
        return true;
    }
    return false;
}

bool Inbound::poll() { return has_completions() || refill(); }

Channel* Inbound::take_small_message(SmallMessage& copy) {
    return offer_small_message([&](Channel& from, uint8_t tag, ByteView bytes) {
        // A peer of another job with no link can be freed once the lock is released.
        if (from.links().empty() && from.name().job != set_.datagrams.self().job) return false;
        copy.header.tag = tag;
        copy.header.length = sizeof(SlotHeader) + bytes.size();
        // Every receive buffer is longer than this.
        bytes.size() <= 32 ? void(std::memcpy(copy.payload, bytes.data(), 32))
                           : copy_long(copy.payload, bytes.data(), bytes.size());
        return true;
    });
}

[[gnu::noinline]] Channel* Inbound::consume(Link& link, Buffer* buffer) {
    const FragmentHeader& header = header_of(*buffer);
    Channel& channel = link.channel();
    ++next_;
    channel.receiver().advance();
    link.on_receive_completion();
    link.hear_credits(header.granted);
    channel.notices().heard_on(link);
    channel.sender().merge_ack(header.ack);
    link.repost(buffer);
    if (!channel.receiver().has_ring()) rings_.count_message(channel, link);
    // An acknowledgement falls due only at a checkpoint.
    if (channel.receiver().at_checkpoint() || !channel.watched() ||
        link.credits().worth_returning() || !channel.notices().quiet() ||
        !channel.sender().settle(link)) [[unlikely]]
        attend_to(channel);
    return &channel;
}

[[gnu::noinline]] Channel* Inbound::consume(Channel& channel, const FragmentHeader& header,
                                            DatagramPort& port, uint32_t slot) {
    ++next_;
    channel.receiver().advance();
    channel.datagrams().on_plain_message(set_.datagrams, channel.sender(), header);
    port.renew(slot);
    channel.list();  // for the acknowledgement
    if (channel.receiver().at_checkpoint() || channel.sender().blocked()) [[unlikely]]
        attend_to(channel);
    return &channel;
}

[[gnu::noinline]] void Inbound::attend_to(Channel& channel) {
    if (channel.receiver().at_checkpoint()) {
        channel.receiver().catch_up(channel.inbox());
        // One busy queue must not starve the others.
        set_.resources.mailbox.wants_attention = true;
    }
    channel.pump();
}

std::optional<Inbound::Arrival> Inbound::handle_next(bool direct) {
    const ibv_wc& completion = batch_[next_++];
    if (completion.wr_id & kSendRequest) {
        on_send_completion(completion);
        return std::nullopt;
    }
    return completion.wr_id & kDatagramRequest ? on_datagram_completion(completion, direct)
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
    Channel& channel = link->channel();
    if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
        on_error(*link, completion);
    } else {
        const ByteView fragment(buffer->data,
                                std::min(completion.byte_len, buffer->pool->buffer_size()));
        const Receiver::Verdict verdict = fragments_.on_fragment(*link, fragment, direct);
        if (verdict == Receiver::Verdict::kDeliver) {
            link->lend();
            // What the fragment acknowledged may let our own messages go.
            if (channel.sender().blocked()) channel.sender().pump();
            return Arrival{&channel, header_of(*buffer).tag,
                           fragment.subspan(sizeof(FragmentHeader)), link, buffer};
        }
        if (verdict == Receiver::Verdict::kMalformed) channel.reject(link, "a malformed fragment");
        channel.pause_if_overfull();
    }
    link->repost(buffer);
    channel.pump();
    return std::nullopt;
}

std::optional<Inbound::Arrival> Inbound::on_datagram_completion(const ibv_wc& completion,
                                                                bool direct) {
    DatagramPort& port = *set_.datagrams.at(DatagramPort::port_of(completion.wr_id));
    const auto received = port.on_completion(completion);
    if (!received) {
        datagrams_.serve_waiting();
    } else if (const auto message = datagrams_.on_datagram(port, *received, direct)) {
        return Arrival{message->channel, message->tag, message->bytes, nullptr,
                       nullptr,          &port,        received->slot};
    } else {
        port.repost(received->slot);
    }
    return std::nullopt;
}

void Inbound::finish(const Arrival& arrival) {
    arrival.link ? arrival.link->take_back(arrival.buffer) : arrival.port->repost(arrival.slot);
    arrival.channel->pump();
}

void Inbound::on_send_completion(const ibv_wc& completion) {
    Link* link = source_->link_with_number(Link::link_number_of(completion.wr_id));
    if (!link) return;
    if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
        on_error(*link, completion);
        return link->on_flushed_send(completion.wr_id);
    }
    link->on_send_completion(completion.wr_id);
    Channel& channel = link->channel();
    if ((completion.wr_id & kRequestKinds) == kConfirmingRequest && channel.only_transfers_wait()) {
        channel.transfers()->pump();
    } else {
        channel.pump();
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
    const TransferQueue* transfers = link.channel().transfers();
    if (const std::string what = transfers ? transfers->describe(link, request) : ""; !what.empty())
        detail += " in " + what;
    link.fail({Cause::kBadRequest, std::move(detail)});
}

bool Inbound::handle_if_send() {
    if (!(has_completions() || refill()) || !(batch_[next_].wr_id & kSendRequest)) return false;
    on_send_completion(batch_[next_++]);
    return true;
}

void Inbound::absorb() {
    for (unsigned handled = 0; handled < kMostAbsorbed && poll(); ++handled) handle_next(false);
}

void Inbound::retire_adapter(Adapter& adapter, const std::string& cause) {
    if (adapter.dead.exchange(true)) return;
    set_.resources.domain.process.registrar.leave_out(adapter.device);
    for (Link* link : adapter.links()) link->fail({Cause::kAdapterFailed, cause});
    set_.resources.domain.process.control.wake();  // which marks its ports as down
}

}  // namespace openib
