// Connects queue pairs through librdmacm. The queue pairs are ours, so that they share the
// adapter's protection domain and queues with those of the other carriers.
#pragma once

#include <rdma/rdma_cma.h>

#include <list>

#include "btl_openib/connect/handshake_sink.h"

namespace openib {

using CmIdHandle = Handle<rdma_cm_id, rdma_destroy_id>;

class RdmacmCarrier {
public:
    // Throws if the machine has no connection manager.
    explicit RdmacmCarrier(const Config& config);

    int fd() const { return channel_->fd; }

    // Listens on those of the port's addresses that lack a listener, and notes that in its card.
    void listen(Port& port);

    // Both report a failure through the link.
    void request(Link& link, const Handshake& request);
    void receive(HandshakeSink& sink);

private:
    class Attempt;
    struct Event;

    struct Listener {
        CmIdHandle id;
        uint8_t port;
        Gid address;
    };

    CmIdHandle create_id();
    void on_request(const Event& event, HandshakeSink& sink);
    void advance(Attempt& attempt, const Event& event);
    void connect(Attempt& attempt);
    void ready_queue_pair(rdma_cm_id* id, const Link& link) const;
    rdma_conn_param parameters(const Link& link, const Handshake& message) const;

    const Config& config_;
    Handle<rdma_event_channel, rdma_destroy_event_channel> channel_;
    std::list<Listener> listeners_;
};

}  // namespace openib
