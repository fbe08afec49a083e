// Carries handshakes in UD datagrams, for one port. Only the service thread uses it.
#pragma once

#include <array>
#include <deque>

#include "btl_openib/connect/handshake_sink.h"
#include "btl_openib/memory/slab.h"

namespace openib {

class DatagramCarrier {
public:
    // Throws if the port cannot have a UD queue pair.
    DatagramCarrier(Port& port, RegistrationCache& cache, const QueuePairConfig& config,
                    uint32_t receives);

    int fd() const { return channel_->fd; }
    uint32_t qpn() const { return qp_->qp_num; }

    void send(const Handshake& message, const Path& path) { outbox_.push_back({message, path}); }

    // Call without the engine's lock: on RoCE, addressing a datagram can wait a second for ARP.
    void flush();

    void receive(HandshakeSink& sink);

    // The port has changed, so the queue pair may be in error or hold an old partition key.
    void restart_soon() { broken_ = true; }

private:
    static constexpr uint32_t kSendSlots = 32;

    struct Outgoing {
        Handshake message;
        Path path;
    };

    void restart();
    void post_receive(uint32_t slot);
    void post_send(uint32_t slot, const Outgoing& outgoing);
    ibv_sge segment_of(uint32_t slot, uint32_t size) const;

    Port& port_;
    const QueuePairConfig& config_;
    uint32_t sends_;
    uint32_t receives_;
    bool broken_ = false;
    std::deque<Outgoing> outbox_;
    Slab slab_;  // the send slots, then the receive slots
    std::array<AddressHandle, kSendSlots> in_flight_;
    CompletionChannelHandle channel_;
    CqHandle cq_;
    QpHandle qp_;
};

}  // namespace openib
