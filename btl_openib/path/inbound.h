// Reads the adapters' completions and acts on them. Used under the data lock.
#pragma once

#include "btl_openib/path/datagram_traffic.h"
#include "btl_openib/path/link_fragments.h"

namespace openib {

class Inbound {
public:
    // A message that can be delivered from the receive buffer that it lies in.
    struct Arrival {
        Channel* channel;
        uint8_t tag;
        ByteView bytes;
        Link* link = nullptr;
        Buffer* buffer = nullptr;
        DatagramPort* port = nullptr;  // in place of those two
        uint32_t slot = 0;
    };

    Inbound(ChannelSet& set, ChannelTable& channels, Rings& rings)
        : set_(set),
          channels_(channels),
          rings_(rings),
          fragments_(set, channels, rings),
          datagrams_(set, channels) {}

    void add(Adapter& adapter) { adapters_.push_back(&adapter); }
    // True if there are completions for handle_next().
    bool poll();
    bool has_completions() const { return next_ != count_; }

    // Polls. If the next message is small and needs nothing but to be delivered, it is offered
    // where it lies to `take(Channel&, uint8_t tag, ByteView)`, which may leave it. Gives its
    // sender if it was taken. The mailbox must be empty.
    template <class Take>
    [[gnu::always_inline]] Channel* offer_small_message(Take take) {
        const ibv_wc* completion = batch_.data();
        if (!has_completions() && last_ring_ && last_ring_->poll_receive(batch_[0])) [[likely]] {
            next_ = 0;
            count_ = 1;
        } else {
            // With all its peers on its host, a rank pays little.
            if (!set_.in_use() || !poll()) return nullptr;
            completion += next_;
            if (completion->status != IBV_WC_SUCCESS) return nullptr;
        }
        const uint64_t kind = completion->wr_id & kRequestKinds;
        if (kind == 0) return offer_sent(*completion, take);
        return kind == kDatagramRequest ? offer_datagram(*completion, take) : nullptr;
    }
    // The same, with a copy.
    Channel* take_small_message(SmallMessage& copy);
    // With `direct`, it may give a message, whose buffer goes back through finish().
    std::optional<Arrival> handle_next(bool direct);
    static void finish(const Arrival& arrival);
    // Polls, and handles the next completion if it is a send queue's.
    bool handle_if_send();
    // Handles all completions, copying messages to the mailbox.
    void absorb();
    void serve_waiting() { datagrams_.serve_waiting(); }
    void retire_adapter(Adapter& adapter, const std::string& cause);

private:
    static constexpr int kBatch = 16;

    [[gnu::always_inline]] static bool is_plain(Channel& channel, const FragmentHeader& header) {
        return header.kind == Kind::kMessage && header.flags == 0 &&
               header.tag < kFirstBackgroundTag && channel.open() && !channel.sender().paused() &&
               channel.receiver().is_next(header.sequence);
    }

    template <class Take>
    [[gnu::always_inline]] Channel* offer_sent(const ibv_wc& completion, Take& take) {
        Link* link = source_->link_with_qpn(completion.qp_num);
        const size_t size = completion.byte_len - sizeof(FragmentHeader);
        if (!link || link->state() != Link::State::kReady || size > kRingPayload) return nullptr;
        Buffer* buffer = buffer_of_receive(completion.wr_id);
        const FragmentHeader& header = header_of(*buffer);
        Channel& channel = link->channel();
        if (!is_plain(channel, header) || !take(channel, header.tag, {payload_of(*buffer), size}))
            [[unlikely]]
            return nullptr;

        return consume(*link, buffer);
    }

    template <class Take>
    [[gnu::always_inline]] Channel* offer_datagram(const ibv_wc& completion, Take& take) {
        DatagramPort& port = *set_.datagrams.at(DatagramPort::port_of(completion.wr_id));
        const ByteView bytes = port.peek(completion);
        Channel* channel = channels_.sender_of_short(bytes);
        const size_t size = bytes.size() - sizeof(FragmentHeader) - sizeof(DatagramKey);
        if (!channel || !channel->on_datagrams() || size > kRingPayload) return nullptr;
        const auto& header = *reinterpret_cast<const FragmentHeader*>(bytes.data());
        if (!is_plain(*channel, header) ||
            !take(*channel, header.tag, bytes.subspan(sizeof header, size))) [[unlikely]]
            return nullptr;

        return consume(*channel, header, port, completion.wr_id >> 32);
    }

    // For a message that has been taken. Each gives its sender.
    Channel* consume(Link& link, Buffer* buffer);
    Channel* consume(Channel& channel, const FragmentHeader& header, DatagramPort& port,
                     uint32_t slot);
    void attend_to(Channel& channel);
    bool refill();
    std::optional<Arrival> on_receive(const ibv_wc& completion, bool direct);
    std::optional<Arrival> on_datagram_completion(const ibv_wc& completion, bool direct);
    void on_send_completion(const ibv_wc& completion);
    static void on_error(Link& link, const ibv_wc& completion);

    ChannelSet& set_;
    ChannelTable& channels_;
    Rings& rings_;
    LinkFragments fragments_;
    DatagramTraffic datagrams_;
    std::vector<Adapter*> adapters_;
    // Kept here, not on the stack, so that a nested or concurrent call goes on in order.
    std::array<ibv_wc, kBatch> batch_{};
    int next_ = 0;
    int count_ = 0;
    Adapter* source_ = nullptr;
    mlx5::CompletionRing* last_ring_ = nullptr;  // of source_
    size_t last_polled_ = 0;
};

}  // namespace openib
