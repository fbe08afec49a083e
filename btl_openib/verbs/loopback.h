// A queue pair that talks to itself, with all that it needs. It serves the self-test.
#pragma once

#include "btl_openib/verbs/send_queue.h"

namespace openib {

// How a port reaches itself.
struct LoopbackRoute {
    ibv_ah_attr address;
    uint16_t pkey_index;
};

// Failures are thrown as std::system_error.
class Loopback {
public:
    static constexpr uint32_t kDepth = 4;
    static constexpr uint32_t kQueueKey = 0x6f696222;

    // RC takes its receives from `shared`, if that is given.
    Loopback(Driver& driver, CompletionQueue& completions, ReceiveQueue* shared, ibv_qp_type type,
             const LoopbackRoute& route, uint32_t depth = kDepth);

    // From RESET to RTS.
    void connect();
    DatagramTarget self() const {
        return {address_.get(), vector_, queues.qp()->qp_num, kQueueKey};
    }

    const uint32_t max_inline;
    WorkQueues queues;
    SendQueue sends;
    ReceiveQueue& receives;

private:
    const LoopbackRoute route_;
    const bool atomics_;
    AddressHandle address_;
    const void* vector_ = nullptr;
};

}  // namespace openib
