// A port's one UD queue pair, for handshakes and for peers without a link.
// Used under the data lock. Any datagram may be lost.
#pragma once

#include "btl_openib/link/address_book.h"
#include "btl_openib/verbs/send_queue.h"

namespace openib {

inline constexpr uint32_t kQueueKey = 0x6f696221;

class DatagramPort {
public:
    struct Received {
        ByteView bytes;
        uint32_t from_qpn;
        uint32_t slot;
    };

    static uint8_t port_of(uint64_t request_id) { return request_id >> 2 & (kMaxPorts - 1); }

    // Blocks, and throws if the port cannot have a UD queue pair. Call start() next. `fresh` is
    // what `port` is about to become.
    DatagramPort(LinkContext& context, Adapter& adapter, const Port& port, const Port& fresh,
                 Log& log);
    DatagramPort(const DatagramPort&) = delete;
    DatagramPort& operator=(const DatagramPort&) = delete;

    uint32_t qpn() const { return queues_.qp()->qp_num; }
    const Port& port() const { return port_; }
    void start();
    // The address handles may hold old table slots now, and the queue pair may be in error.
    void on_port_changed();
    // Takes the queue pair through RESET, which not every driver can undo (irdma cannot). So it is
    // only for one that is of no use as it is.
    void restart();
    // No more is resolved or restarted.
    void shut_down() {
        shut_down_ = true;
        addresses_.shut_down();
    }

    Destination& destination(Path path);
    // Copies the bytes. They wait, within bounds, for the address handle or for a slot.
    [[gnu::always_inline]] void send(Destination& to, uint32_t qpn, ByteView header,
                                     ByteView rest = {}) {
        if (running_ && port_.active && to.address_.handle && !full() && to.waiting_.empty())
            [[likely]]
            return post(to.address_, qpn, header, rest);
        send_later(to, qpn, header, rest);
    }
    // No slot is free, so a sender that can wait should.
    bool full() const { return posted_ - completed_ == sends_; }
    // Nothing waits that could still be posted.
    bool flushed() const { return (backlog_.empty() && !addresses_.has_waiting()) || !running_; }

    // What a receive has brought, which must be given back with repost().
    std::optional<Received> on_completion(const ibv_wc& completion);
    void repost(uint32_t slot);

    // For the address book.
    bool running() const { return running_; }
    uint32_t sends_since(uint32_t send) const { return posted_ - send; }
    bool is_outstanding(uint32_t send) const { return sends_since(send) < posted_ - completed_; }
    // Makes sure that a completion will show when the address's last send is done.
    void hasten_completion(AddressEntry& address);
    void on_resolved(Destination& destination);

private:
    void configure(uint16_t pkey_index, bool reset);
    uint64_t request_id(bool is_send, uint32_t number) const;
    // A full queue therefore always holds a signalled send.
    uint32_t signal_interval() const { return std::max(sends_ / 4, 1U); }
    std::byte* slot_address(uint32_t slot) const { return slab_.data() + size_t{slot} * stride_; }
    // The bytes are put in a slot even if they go inline, which some adapters grant and ignore.
    [[gnu::always_inline]] void post(AddressEntry& to, uint32_t qpn, ByteView header,
                                     ByteView rest) {
        std::byte* slot = slot_address(next_slot_);
        std::memcpy(slot, header.data(), header.size());
        if (!rest.empty()) std::memcpy(slot + header.size(), rest.data(), rest.size());
        post_slot(to, qpn, slot, header.size() + rest.size());
    }
    void post_slot(AddressEntry& to, uint32_t qpn, const std::byte* slot, uint32_t size);
    void send_later(Destination& to, uint32_t qpn, ByteView header, ByteView rest);
    void forget_addresses();
    void join_backlog(Destination& destination);
    void send_backlog();

    LinkContext& context_;
    Adapter& adapter_;
    const Port& port_;
    const uint8_t number_;  // for use without the lock
    const uint32_t sends_;
    const uint32_t receives_;
    const uint32_t stride_;
    const uint32_t max_inline_;
    uint32_t posted_ = 0;
    uint32_t completed_ = 0;
    uint32_t signalled_ = 0;
    uint32_t signal_at_ = 0;  // the next send that asks for a completion
    uint32_t next_slot_ = 0;
    uint32_t epoch_ = 0;  // counts restarts, to tell their completions apart
    uint16_t pkey_index_;
    bool running_ = false;
    bool restarting_ = false;
    bool restart_again_ = false;
    Time restarted_at_{};
    std::atomic<bool> shut_down_{false};
    std::vector<bool> lent_;            // by receive slot
    const Slab slab_;                   // the send slots, then the receive slots
    AddressBook addresses_;             // outlives the queue pair, whose sends name its handles
    std::deque<Destination*> backlog_;  // those with a handle and waiting datagrams
    const QueueCharge charge_;
    CompletionQueue& completions_;
    WorkQueues queues_;
    SendQueue queue_;
};

}  // namespace openib
