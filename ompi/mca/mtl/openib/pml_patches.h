// All that the MTL puts in Open MPI's table of PML functions.
#pragma once

namespace openib::mtl {

// Once pml/cm has been chosen.
void patch_pml();
void unpatch_pml();

}  // namespace openib::mtl
