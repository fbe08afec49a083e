// The parts of a work request, as all back ends take them.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace openib {

// Local bytes. The key is not needed for what goes inline.
struct Segment {
    const void* address;
    uint32_t size;
    uint32_t key;
};

struct RemoteAddress {
    uint64_t address;
    uint32_t key;
};

// What comes back in the completion, and IBV_SEND_SIGNALED or IBV_SEND_SOLICITED. SendQueue adds
// IBV_SEND_INLINE and IBV_SEND_FENCE.
struct RequestTag {
    uint64_t id;
    unsigned flags;
};

struct DatagramTarget {
    ibv_ah* handle;
    const void* vector;  // the direct back end's form of the handle
    uint32_t qpn;
    uint32_t qkey;
};

struct ReceiveRequest {
    uint64_t id;
    Segment room;
};

}  // namespace openib
