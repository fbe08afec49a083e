// Two faults at the end of pml/cm's send requests.
//
// It goes on using a request after it has told the application that it is complete. A thread that
// frees the request just then puts it on the free list twice, and one that starts it again sends
// the wrong bytes. So both wait until the completing thread has finished.
//
// In Open MPI 4.1.4 it retains the datatype once more where it should release it, so a datatype
// that has been sent is never destroyed. We take the reference out of the request, and release it.
#pragma once

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {

// pml/cm's requests start as these do, as far as the convertor.
inline mca_pml_base_request_t& base_of(ompi_request_t* request) {
    return *reinterpret_cast<mca_pml_base_request_t*>(request);
}

inline bool may_leak_datatype(ompi_request_t* send) {
    return OMPI_MAJOR_VERSION == 4 && !ompi_datatype_is_predefined(base_of(send).req_datatype);
}

// For a send of pml/cm's that may leak its datatype, or before another thread can complete it.
void guard_cm_send(mca_mtl_request_t& upper);

}  // namespace openib::patches
