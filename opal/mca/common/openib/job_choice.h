// Has Open MPI follow the choice of layer, and explains it where Open MPI does not.
#pragma once

#include "opal/mca/common/openib/choice.h"

namespace openib {

// The chosen layer's. UCX has 51, PSM2 40 and OFI 25, and sites raise them.
inline constexpr int kChosenPriority = 1000;

// Each component's open function, because any of the three may be the only one loaded.
int follow_choice() noexcept;

// Valid from the first follow_choice().
const Choice& job_choice();

// For when Open MPI has selected a PML; MPI_Init does it by itself, and a session does not. Says so
// if the user named a layer of openib and did not get it, or if rank 0 has chosen otherwise.
void check_choice();

}  // namespace openib
