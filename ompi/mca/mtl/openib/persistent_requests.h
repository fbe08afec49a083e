// Persistent requests of our own for contiguous data, which start without a convertor.
#pragma once

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {

// The send is in standard mode.
ompi_request_t* new_persistent_send(ompi_communicator_t* communicator, int peer, int tag,
                                    const match::Data& data);
ompi_request_t* new_persistent_receive(ompi_communicator_t* communicator, int source, int tag,
                                       const match::Data& data);

// Their req_start.
int start_persistent(size_t count, ompi_request_t** requests) noexcept;

}  // namespace openib::mtl
