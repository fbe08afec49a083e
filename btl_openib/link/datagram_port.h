// A port's one UD queue pair, for handshakes and for peers without a link, with its cache of
// address handles. Used under the data lock. Any datagram may be lost.
#pragma once

#include <map>

#include "btl_openib/base/queue.h"
#include "btl_openib/fabric/paths.h"
#include "btl_openib/link/adapter.h"
#include "btl_openib/verbs/send_queue.h"

namespace openib {

inline constexpr uint32_t kQueueKey = 0x6f696221;

class DatagramPort;

// A remote port, which all processes of its host share. It lasts as long as the DatagramPort.
class Destination {
public:
    Destination(DatagramPort& port, const Path& path) : port(port), path(path) {}
    Destination(const Destination&) = delete;
    Destination& operator=(const Destination&) = delete;
    ~Destination();

    DatagramPort& port;
    const Path path;

private:
    friend class DatagramPort;

    AddressHandle handle_;
    const void* vector_ = nullptr;
    bool resolving_ = false;
    uint8_t failures_ = 0;
    Time failed_at_{};
    uint32_t waiting_count_ = 0;
    Queue<Buffer> waiting_;  // for the handle, or for a slot; `request` holds the queue pair number
};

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
    DatagramPort(LinkContext& context, Adapter& adapter, const Port& port, const Port& fresh);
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
    void shut_down() { shut_down_ = true; }

    Destination& destination(Path path);
    // Copies the bytes. They wait, within bounds, for the address handle or for a slot.
    void send(Destination& to, uint32_t qpn, ByteView header, ByteView rest = {});
    // No slot is free, so a sender that can wait should.
    bool full() const { return posted_ - completed_ == sends_; }
    // Nothing waits that could still be posted.
    bool flushed() const { return backlog_.empty() || !running_; }

    // What a receive has brought, which must be given back with repost().
    std::optional<Received> on_completion(const ibv_wc& completion);
    void repost(uint32_t slot);

private:
    void configure(uint16_t pkey_index, bool reset);
    uint64_t request_id(bool is_send, uint32_t number) const;
    std::byte* slot_address(uint32_t slot) const { return slab_.data() + size_t{slot} * stride_; }
    void post(const Destination& to, uint32_t qpn, ByteView header, ByteView rest);
    void forget_addresses();
    void resolve(Destination& destination);
    void on_resolved(Destination& destination, AddressHandle& handle, const void* vector);
    void join_backlog(Destination& destination);
    void send_backlog();
    static void drop_waiting(Destination& destination);

    LinkContext& context_;
    Adapter& adapter_;
    const Port& port_;
    const uint8_t number_;  // for use without the lock
    const uint32_t sends_;
    const uint32_t receives_;
    const uint32_t stride_;
    uint32_t posted_ = 0;
    uint32_t completed_ = 0;
    uint32_t next_slot_ = 0;
    uint32_t epoch_ = 0;  // counts restarts, to tell their completions apart
    uint32_t address_epoch_ = 0;
    uint16_t pkey_index_;
    bool running_ = false;
    bool restarting_ = false;
    bool restart_again_ = false;
    Time restarted_at_{};
    std::atomic<bool> shut_down_{false};
    std::vector<bool> lent_;  // by receive slot
    const Slab slab_;         // the send slots, then the receive slots
    std::map<Path, Destination> destinations_;
    std::vector<AddressHandle> retired_;  // until the next change: a posted send may name one
    std::deque<Destination*> backlog_;    // those with a handle and waiting datagrams
    const QueueCharge charge_;
    CompletionQueue& completions_;
    WorkQueues queues_;
    SendQueue queue_;
};

}  // namespace openib
