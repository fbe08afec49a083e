// A large put or get whose local bytes are registered while the first of them already move.
#pragma once

#include <functional>

#include "btl_openib/api/engine.h"
#include "btl_openib/memory/extents.h"

namespace openib {

inline bool has_several_extents(size_t size) { return Extents().after(0, size) < size; }

// `whole` lies in host memory and has no region. `start` gets a transfer for each extent, and
// whole.run follows the last of them.
void transfer_in_extents(Engine& engine, Transfer& whole, DeviceSet devices,
                         const std::function<void(Transfer&)>& start);

}  // namespace openib
