#pragma once

namespace openib::patches {

// Does nothing until Open MPI has loaded the PMLs, which is after the BTLs.
void set_ob1_priority(int priority);

}  // namespace openib::patches
