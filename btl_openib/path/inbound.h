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
        : set_(set), rings_(rings), fragments_(set, channels, rings), datagrams_(set, channels) {}

    void add(Adapter& adapter) { adapters_.push_back(&adapter); }
    // True if there are completions for handle_next().
    bool poll();
    bool has_completions() const { return next_ != count_; }

    // Polls, and copies the next message out if it is small and needs nothing but to be delivered.
    // Gives its sender, or null. The mailbox must be empty.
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

    bool refill();
    std::optional<Arrival> on_receive(const ibv_wc& completion, bool direct);
    std::optional<Arrival> on_datagram_completion(const ibv_wc& completion, bool direct);
    void on_send_completion(const ibv_wc& completion);
    static void on_error(Link& link, const ibv_wc& completion);

    ChannelSet& set_;
    Rings& rings_;
    LinkFragments fragments_;
    DatagramTraffic datagrams_;
    std::vector<Adapter*> adapters_;
    // Kept here, not on the stack, so that a nested or concurrent call goes on in order.
    std::array<ibv_wc, kBatch> batch_{};
    int next_ = 0;
    int count_ = 0;
    Adapter* source_ = nullptr;
    size_t last_polled_ = 0;
};

}  // namespace openib
