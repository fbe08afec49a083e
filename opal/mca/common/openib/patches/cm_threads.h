// pml/cm goes on using a send request after it has told the application that it is complete. A
// thread that frees the request just then puts it on the free list twice, and one that starts it
// again sends the wrong bytes. So both wait until the completing thread has finished.
#pragma once

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {

// For a send of pml/cm's, before another thread can complete it.
void guard_cm_send(mca_mtl_request_t& upper);

}  // namespace openib::patches
