// A port's one UD queue pair, for handshakes and for peers without a link.
// Used under the data lock. Any datagram may be lost.
#pragma once

#include "btl_openib/link/address_book.h"
#include "btl_openib/verbs/send_queue.h"

namespace openib {

inline constexpr uint32_t kQueueKey = 0x6f696221;

class DatagramPort final : HandleUser {
public:
    struct Received {
        ByteView bytes;
        uint32_t from_qpn;
        uint32_t slot;
    };

    static uint8_t port_of(uint64_t request_id) { return request_id >> 2 & (kMaxPorts - 1); }

    // Blocks, and throws if the port cannot have a UD queue pair. Call start() next. `fresh` is
    // what `port` is about to become.
    DatagramPort(Domain& domain, Adapter& adapter, const Port& port, const Port& fresh, Log& log);
    DatagramPort(const DatagramPort&) = delete;
    DatagramPort& operator=(const DatagramPort&) = delete;
    ~DatagramPort() = default;

    uint32_t qpn() const { return queues_.qp()->qp_num; }
    const Port& port() const override { return port_; }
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
    // Copies the bytes. They wait, within bounds, for the address handle or for a slot. Unless it
    // is `quiet`, the datagram wakes a peer that is outside MPI, whose few receives could overflow.
    void send(Destination& to, uint32_t qpn, ByteView header, ByteView rest = {},
              bool quiet = false);
    // The same for 16 to 128 bytes.
    [[gnu::always_inline]] void send_short(Destination& to, uint32_t qpn, ByteView bytes,
                                           bool quiet) {
        if (bytes.size() > most_unslotted_ || !can_post(to)) [[unlikely]]
            return send(to, qpn, bytes, {}, quiet);
        post_with(
            to.address_, qpn, quiet,
            [&](const DatagramTarget& target, RequestTag tag) __attribute__((always_inline)) {
                return queue_.send_short_datagram(bytes.data(), bytes.size(), target, tag);
            });
    }
    // No slot is free, so a sender that can wait should.
    bool full() const { return posted_ - completed_ == sends_; }
    // Nothing waits that could still be posted.
    bool flushed() const { return (backlog_.empty() && !addresses_.has_waiting()) || !running_; }

    // What a receive has brought, which must be given back with repost().
    std::optional<Received> on_completion(const ibv_wc& completion);
    void repost(uint32_t slot);
    // For a caller that keeps the lock throughout: the bytes of a successful completion, or none if
    // it is not a receive that counts. With bytes, on_completion() can be left out if renew() is
    // called.
    [[gnu::always_inline]] ByteView peek(const ibv_wc& completion) const {
        if (static_cast<uint32_t>(completion.wr_id) != id_bits_ || !running_) return {};
        const size_t size = std::clamp<size_t>(completion.byte_len, sizeof(ibv_grh), stride_);
        return ByteView(slot_address(sends_ + (completion.wr_id >> 32)), size)
            .subspan(sizeof(ibv_grh));
    }
    [[gnu::always_inline]] void renew(uint32_t slot) {
        const Segment room{slot_address(sends_ + slot), stride_, key_};
        if (queues_.receives().post({request_id(false, slot), room}) != 0) running_ = false;
    }

private:
    static constexpr uint32_t kIsSend = 1 << 6;

    bool running() const override { return running_; }
    uint32_t sends_since(uint32_t send) const override { return posted_ - send; }
    bool is_outstanding(uint32_t send) const override {
        return sends_since(send) < posted_ - completed_;
    }
    void hasten_completion(AddressEntry& address) override;
    void on_resolved(Destination& destination) override;

    void configure(uint16_t pkey_index, bool reset);
    uint64_t request_id(bool is_send, uint32_t number) const {
        return id_bits_ | (is_send ? kIsSend : 0) | uint64_t{number} << 32;
    }
    void set_epoch(uint32_t epoch) { id_bits_ = kDatagramRequest | port_.index << 2 | epoch << 8; }
    bool can_post(const Destination& to) const {
        return running_ && port_.active && to.address_.handle && !full() && to.waiting_.empty();
    }
    // A full queue therefore always holds a signalled send.
    uint32_t signal_interval() const { return std::max(sends_ / 4, 1U); }
    std::byte* slot_address(uint32_t slot) const { return slab_.data() + size_t{slot} * stride_; }
    void post(AddressEntry& to, uint32_t qpn, ByteView header, ByteView rest, bool quiet = false);
    template <class Post>
    [[gnu::always_inline]] void post_with(AddressEntry& to, uint32_t qpn, bool quiet, Post post) {
        const uint32_t number = posted_ + 1;
        const bool signal = number == signal_at_;
        const unsigned flags = (quiet ? 0 : IBV_SEND_SOLICITED) | (signal ? IBV_SEND_SIGNALED : 0);
        if (const int code = post({to.handle.get(), to.vector, qpn, kQueueKey},
                                  {request_id(true, number), flags})) [[unlikely]]
            return on_refused_post(code);
        to.last_send = posted_ = number;
        if (!signal) [[likely]]
            return;
        signalled_ = number;
        signal_at_ = number + signal_interval();
    }
    void on_refused_post(int code);
    void send_later(Destination& to, uint32_t qpn, ByteView header, ByteView rest);
    void forget_addresses();
    void join_backlog(Destination& destination);
    void send_backlog();

    Domain& domain_;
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
    uint32_t id_bits_ = 0;  // of all requests: the port, and a count of its restarts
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
    const uint32_t key_ = slab_.local_keys()[adapter_.device.index];
    // The largest datagram that is posted without a copy to a registered send slot. Adapters of the
    // other back ends may grant inline data and then read the bytes by their key.
    const size_t most_unslotted_ = queue_.is_direct() ? queue_.max_inline() : 0;
};

}  // namespace openib
