// A GPU whose memory is the host's, for tests to derive from.
#pragma once

#include <cstring>

#include "btl_openib/gpu/accelerator.h"

namespace openib::gpu {

struct HostGpu : BlockingAccelerator {
    bool holds(const void* /*address*/) override { return true; }
    void copy(void* to, const void* from, size_t size) override { std::memcpy(to, from, size); }
};

}  // namespace openib::gpu
