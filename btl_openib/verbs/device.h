#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "btl_openib/verbs/handles.h"

namespace openib {

// With its address, a datagram of this size fills one of mlx5's BlueFlame buffers.
inline constexpr uint32_t kDatagramInline = 188;

// What the device granted when asked, which can be less than it advertises.
struct DeviceLimits {
    uint32_t max_qp_depth = 0;
    uint32_t max_cq_depth = 0;
    uint32_t max_srq_depth = 0;  // 0: no shared receive queue can be created
    uint32_t max_inline = 0;     // probed downwards from the wanted size
    uint32_t max_datagram_inline = 0;
    uint8_t max_reads_as_initiator = 0;
    uint8_t max_reads_as_target = 0;
    bool atomics = false;
    bool datagrams = false;  // a UD queue pair can be created
};

// An open adapter. Failures are thrown as std::system_error.
struct Device {
    // Opens and queries it, which is all that looking at its ports needs.
    explicit Device(ibv_device* device);

    // Fills in `domain` and `limits`. Throws if no RC queue pair can be created.
    void probe(uint32_t wanted_depth);

    // The kernel's, which has faults of its own.
    bool is_soft_iwarp() const {
        constexpr uint32_t kVendor = 0x626d74;
        return attributes.vendor_id == kVendor;
    }

    // NVIDIA's from ConnectX-5 on, where the fabric routes adaptively. Verbs has no way to ask.
    bool may_place_out_of_order() const;

    std::string name;
    ContextHandle context;  // its async_fd does not block
    DomainHandle domain;
    ibv_device_attr attributes{};
    DeviceLimits limits;
    uint32_t wanted_inline = 0;
    bool iwarp = false;
    uint8_t index = 0;  // among the devices in use; selects a key in registrations
};

}  // namespace openib
