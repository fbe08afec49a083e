// The GPU that Open MPI has found, through its own interface, so that no vendor's library is
// linked.
#pragma once

#include <memory>

#include "btl_openib/gpu/accelerator.h"
#include "opal/mca/common/openib/host_log.h"
#include "opal/mca/common/openib/settings.h"

namespace openib {

// Null if this process's buffers are all in host memory.
std::unique_ptr<gpu::Accelerator> open_accelerator(HostLog& log, const Settings& settings);

}  // namespace openib
