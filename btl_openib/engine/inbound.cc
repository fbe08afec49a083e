#include "btl_openib/engine/inbound.h"

#include <fmt/format.h>

#include "btl_openib/engine/adapter_events.h"

namespace openib {
namespace {

// A flood must not keep the caller here for good. No completion queue is this deep in practice.
constexpr unsigned kMostAbsorbed = 1U << 16;

// These blame the request, so a new connection would meet them too.
bool is_fatal(ibv_wc_status status) {
    return status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_PROT_ERR ||
           status == IBV_WC_LOC_ACCESS_ERR || status == IBV_WC_REM_ACCESS_ERR ||
           status == IBV_WC_REM_INV_REQ_ERR;
}

}  // namespace

bool Inbound::refill() {
    const size_t devices = core_.fabric.devices.size();
    for (size_t turn = 0; turn < devices; ++turn) {
        if (++first_device_ >= devices) first_device_ = 0;
        DeviceQueues& queues = core_.queues[first_device_];
        const int count = queues.poll(batch_.data(), kBatch);
        if (count < 0) retire_adapter(core_, queues, "ibv_poll_cq failed");
        if (count <= 0) continue;
        source_ = &queues;
        next_ = 0;
        count_ = count;
        return true;
    }
    return false;
}

std::optional<Inbound::Arrival> Inbound::handle_next(bool direct) {
    const ibv_wc& completion = batch_[next_++];
    if (completion.wr_id & Link::kSendBit) {
        on_send_completion(completion);
        return std::nullopt;
    }
    Buffer* buffer = buffer_of_receive(completion.wr_id);
    Link* link = source_->link_of(completion.qp_num);
    if (!link) {
        if (source_->shared_queue()) source_->repost(buffer);
        return std::nullopt;
    }
    ++link->receives;
    Peer& peer = peer_of(*link);
    if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
        on_error(*link, completion);
    } else {
        const ByteView fragment(buffer->data,
                                std::min(completion.byte_len, buffer->pool->buffer_size()));
        bool deliver = false;
        if (!on_fragment(*link, fragment, direct, deliver)) {
            reject(peer, link, "a malformed fragment");
        } else if (deliver) {
            ++link->buffers_lent;
            // What the fragment acknowledged may let our own messages go.
            if (peer.sender.blocked()) peer.sender.pump();
            return Arrival{link, buffer, read_plain<FragmentHeader>(fragment)->tag,
                           fragment.subspan(sizeof(FragmentHeader))};
        }
    }
    link->repost(buffer);
    core_.pump(peer);
    return std::nullopt;
}

void Inbound::finish(const Arrival& arrival) {
    --arrival.link->buffers_lent;
    arrival.link->repost(arrival.buffer);
    core_.pump(peer_of(*arrival.link));
}

void Inbound::on_send_completion(const ibv_wc& completion) {
    const uint32_t slot = Link::slot_of(completion.wr_id);
    Link* link =
        slot < core_.link_commons.by_slot.size() ? core_.link_commons.by_slot[slot] : nullptr;
    if (!link) return;
    if (completion.status == IBV_WC_SUCCESS) [[likely]] {
        link->on_send_completion(completion.wr_id);
        Peer& peer = peer_of(*link);
        if ((completion.wr_id & Link::kConfirmsBit) && peer.only_transfers_wait()) {
            peer.transfers.pump();
        } else {
            core_.pump(peer);
        }
        return;
    }
    on_error(*link, completion);
    link->on_flushed_send(completion.wr_id);
}

void Inbound::on_error(Link& link, const ibv_wc& completion) {
    if (completion.status == IBV_WC_WR_FLUSH_ERR) {
        if (link.alive()) link.fail(Link::kFlushed);
        return;
    }
    std::string cause =
        fmt::format("{} (status {}, vendor error {:#x})", ibv_wc_status_str(completion.status),
                    static_cast<int>(completion.status), completion.vendor_err);
    const bool fatal = is_fatal(completion.status) && (completion.wr_id & Link::kSendBit);
    const std::string request =
        fatal ? peer_of(link).transfers.describe(link, Link::number_of(completion.wr_id)) : "";
    if (!request.empty()) cause += " in " + request;
    link.fail(std::move(cause), fatal);
}

void Inbound::absorb() {
    for (unsigned handled = 0; handled < kMostAbsorbed && poll(); ++handled) handle_next(false);
}

void Inbound::absorb_ring(Peer& peer) {
    if (const auto ack = peer.receiver.absorb_ring()) peer.sender.merge_ack(*ack);
}

void Inbound::reject(Peer& peer, Link* link, const char* what) {
    if (!link) link = peer.first_ready_link();
    if (link) link->fail(fmt::format("the peer sent {}", what), true);
}

}  // namespace openib
