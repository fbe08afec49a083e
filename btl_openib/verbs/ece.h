// Enhanced connection establishment: a vendor's options for a connection, such as selective repeat
// on RoCE, which take effect only if both ends are told of them before they connect.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace openib {

// All zeros stands for a device that has none.
struct Ece {
    uint32_t vendor = 0;
    uint32_t options = 0;
};

// For a new queue pair, what it offers. For a connected one, what is in effect.
Ece query_ece(ibv_qp* qp);

// Before the move to RTR, in which the adapter keeps those of the peer's options that it has.
// `offered` is from query_ece(). False if the connection will have none.
bool adopt_ece(ibv_qp* qp, Ece offered, Ece peers);

}  // namespace openib
