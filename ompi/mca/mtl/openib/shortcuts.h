// For each message pml/cm builds a convertor and a request, which costs more than all the rest of a
// small one. The shortcuts take the place of its four plain calls in Open MPI's table, serve
// contiguous data and nonblocking calls on host memory themselves, and pass on the rest.
#pragma once

#include "opal/mca/common/openib/patches/pml_table.h"

namespace openib::mtl {

// Gives the functions to which they pass the rest, which the caller may wrap. Where pml/cm must see
// every message, it gives null, and both do nothing.
patches::PmlCalls* install_shortcuts();
void remove_shortcuts();

}  // namespace openib::mtl
