// pml/monitoring counts the persistent sends that collectives start, but knows them by the type
// and the fields of pml/ob1's requests, which pml/cm's lack. So it is shown a description of each
// in that form.
#pragma once

namespace openib::patches {

// Once pml/cm has been selected. Both do nothing unless pml/monitoring wraps it.
void show_sends_to_monitoring();
void leave_monitoring();

}  // namespace openib::patches
