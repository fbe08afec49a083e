// Connects queue pairs through librdmacm. The queue pairs are ours, so that they share the
// adapter's protection domain and queues with those of the other carriers. Only the control thread
// uses it, except where noted.
#pragma once

#include <rdma/rdma_cma.h>

#include <list>

#include "btl_openib/connect/handshake.h"
#include "btl_openib/link/link.h"

namespace openib {

using CmIdHandle = Handle<rdma_cm_id, rdma_destroy_id>;

// One end of a connection, to librdmacm.
class CmId : public CarrierState {
public:
    CmId(CmIdHandle handle, ProcessName peer, uint64_t link_id, bool initiator);
    void disconnect() override { rdma_disconnect(get()); }
    rdma_cm_id* get() const { return handle_.get(); }
    void leak() { static_cast<void>(handle_.release()); }

    const ProcessName peer;
    const uint64_t link_id;
    const bool initiator;

private:
    CmIdHandle handle_;  // last: destroying it waits until no event refers to this object
};

class RdmacmCarrier {
public:
    struct Event {
        enum class Kind : uint8_t {
            kRequest,
            kAddressResolved,
            kRouteResolved,
            kResponse,
            kEstablished,
            kError
        };

        Kind kind;
        ProcessName peer;
        uint64_t link_id;
        bool initiator;
        std::optional<Handshake> message;
        std::shared_ptr<CmId> id;  // of a request
        std::string error;
    };

    // Throws if the machine has no connection manager.
    RdmacmCarrier(const Config& config, ControlPlane& control, Log& log,
                  std::function<void(const Event&)> on_event);
    RdmacmCarrier(const RdmacmCarrier&) = delete;
    RdmacmCarrier& operator=(const RdmacmCarrier&) = delete;

    // Listens on those of the port's addresses that lack a listener, and notes that in its card.
    void listen(Port& port);
    // Stops listening, and leaves behind what a stuck rdma_connect still uses.
    void close();

    // The initiator's steps, each of which ends with an event. They throw.
    std::shared_ptr<CmId> resolve_address(ProcessName peer, const LinkTerms& terms,
                                          const Port& port);
    void resolve_route(const CmId& id, const Port& port);
    void connect(const std::shared_ptr<CmId>& id, const std::shared_ptr<QueuePair>& queue_pair,
                 const Handshake& request);

    // These block, and any thread may call them. They throw.
    void make_ready(const CmId& id, QueuePair& queue_pair, uint8_t mtu, uint8_t reads,
                    Ece peers) const;
    void accept(const CmId& id, QueuePair& queue_pair, const Handshake& reply) const;

private:
    struct Listener {
        CmIdHandle id;
        uint8_t port;
        Gid address;
    };

    // An rdma_connect on a thread of its own.
    struct Call {
        std::mutex mutex;
        std::condition_variable ended;
        std::shared_ptr<CmId> id;  // null once it has ended or been left behind
        std::shared_ptr<QueuePair> queue_pair;
    };

    CmIdHandle create_id();
    // Null if nothing can listen there.
    CmIdHandle open_listener(const Port& port, const Gid& address);
    void receive();
    void on_request(CmIdHandle id, const rdma_cm_id* listener, std::optional<Handshake> request);
    void move_to_rts(const CmId& id, QueuePair& queue_pair, uint8_t mtu, uint8_t reads) const;
    rdma_conn_param parameters(const QueuePair& queue_pair, const Handshake& message) const;

    const Config& config_;
    ControlPlane& control_;
    Log& log_;
    const std::function<void(const Event&)> on_event_;
    Handle<rdma_event_channel, rdma_destroy_event_channel> channel_;
    std::list<Listener> listeners_;
    std::list<std::shared_ptr<Call>> calls_;
};

}  // namespace openib
