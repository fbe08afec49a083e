// Requests of MPI_Bsend_init. To start one, pml/ob1 and pml/cm pack the data and point the
// request's convertor at that copy. Neither points it back, so a later start sends stale bytes. A
// request of ours makes each start an MPI_Ibsend of its own.
#pragma once

namespace openib::patches {

// Once a PML has been selected. Each does nothing the second time.
void take_buffered_sends();
void give_back_buffered_sends();

}  // namespace openib::patches
