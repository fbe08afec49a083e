// The memory of MPI_Win_allocate.
#pragma once

#include <memory>
#include <vector>

#include "btl_openib/window/types.h"
#include "opal/mca/common/openib/compat.h"

namespace openib::osc {

// Unmaps or frees the memory when it goes.
using Allocation = std::shared_ptr<void>;

// Collective. Puts the parts of each host's ranks in one shared segment if `share` is set and the
// host has room, and fills in the base and the neighbours of `setup`. Null on all ranks if one has
// no memory.
Allocation allocate_window(ompi_communicator_t* communicator, size_t alignment, bool share,
                           window::Setup& setup, Log& log);

}  // namespace openib::osc
