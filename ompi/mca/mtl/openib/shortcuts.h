// For each message pml/cm builds a convertor and a request, which costs more than all the rest of a
// small one. The shortcuts take the place of its four plain calls in Open MPI's table, serve
// contiguous data themselves, and pass on the rest.
#pragma once

namespace openib::mtl {

// Does nothing, and gives false, where pml/cm must see every message.
bool install_shortcuts();
void remove_shortcuts();

}  // namespace openib::mtl
