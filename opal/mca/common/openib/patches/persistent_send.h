#pragma once

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {

// To start a request of MPI_Bsend_init, pml/cm packs the data and points the convertor at that
// copy. It never points it back, so each later start would send the first one's data. This does.
// Call it when the copy is no longer needed, and before the request completes. False, with
// nothing changed, if the request does not have the layout that we know.
[[nodiscard]] bool rewind_buffered_send(mca_mtl_request_t* request, opal_convertor_t* convertor,
                                        int peer, int tag);

}  // namespace openib::patches
