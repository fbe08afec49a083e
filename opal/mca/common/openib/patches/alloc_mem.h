// Tells the registration cache of the memory that MPI_Alloc_mem gives out, by wrapping the
// functions of Open MPI's default memory pool.
#pragma once

#include "btl_openib/api/engine.h"

namespace openib::patches {

// Null puts the pool's own functions back. No other thread may be inside MPI.
void report_allocations_to(Engine* engine);

}  // namespace openib::patches
