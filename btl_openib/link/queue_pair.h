// An RC queue pair as the control plane sees it: all that it holds, and the verbs on it that block.
#pragma once

#include "btl_openib/fabric/paths.h"
#include "btl_openib/link/adapter.h"
#include "btl_openib/verbs/ece.h"
#include "btl_openib/verbs/work_queues.h"

namespace openib {

// One of the links that the cap allows. It is free again when its last copy has gone.
using LinkSlot = std::shared_ptr<void>;

// What a carrier keeps for as long as the queue pair exists.
class CarrierState {
public:
    virtual ~CarrierState() = default;
    virtual void disconnect() = 0;
};

// Nothing here, its destructor included, may run under the data lock.
class QueuePair {
public:
    // Send queue slots that data leaves free: for a notice, a read and the drain marker.
    static constexpr uint32_t kReservedSlots = 3;

    // Creates it, takes it to INIT and provides its receives. Throws LimitError or another.
    QueuePair(Domain& domain, Adapter& adapter, uint8_t port_number, uint16_t pkey_index,
              LinkSlot slot);
    QueuePair(const QueuePair&) = delete;
    QueuePair& operator=(const QueuePair&) = delete;
    ~QueuePair();

    struct Remote {
        ibv_ah_attr address;
        uint8_t mtu;
        uint8_t reads_in_flight;
        uint32_t qpn;
        uint32_t psn;
        Ece ece;
    };
    // To RTS, for carriers that leave this to us. On RoCE it can wait for ARP. Throws.
    void connect(const Remote& remote);
    // For a carrier that makes those moves itself: runs them with the options that the peer names.
    void connect_with(Ece peers, const std::function<void()>& moves);
    // Runs a carrier's own calls on it, unless it has been destroyed.
    void use(const std::function<void(ibv_qp*)>& calls);
    void set_carrier_state(std::shared_ptr<CarrierState> state);

    // False if it could not be moved to the error state.
    bool flush();
    void destroy();
    // For one that a stuck call still uses at shutdown.
    void leak();

    // Until it is destroyed.
    WorkQueues& queues() { return *queues_; }

    // These never change once it is connected, and the data plane reads them.
    Adapter& adapter;
    const uint32_t psn;
    const std::weak_ptr<void> slot_in_use;  // expires when the adapter has the queue pair back
    ibv_qp* qp = nullptr;
    uint32_t qpn = 0;
    uint32_t send_depth = 0;
    uint32_t max_inline = 0;
    uint8_t reads_in_flight = 0;
    uint8_t mtu = IBV_MTU_4096;  // librdmacm can make it less than the path's
    Ece offered_ece;
    Ece agreed_ece;
    std::vector<Buffer*> own_receives;  // posted already; none with a shared queue

private:
    void create(uint8_t port_number, uint16_t pkey_index);
    void move_to_rts(const Remote& remote);
    void provide_receives(uint32_t count);
    void give_back();

    Domain& domain_;
    LinkSlot slot_;
    std::mutex mutex_;
    std::shared_ptr<CarrierState> carrier_state_;
    std::unique_ptr<WorkQueues> queues_;
    std::optional<QueueCharge> charge_;
    CompletionQueue* cq_ = nullptr;
    uint32_t cq_entries_ = 0;
};

}  // namespace openib
