// Tells the protocol how long this process polls while senders are beyond their credit, so that the
// budget of unexpected data can give way. Every way of waiting in MPI runs Open MPI's progress
// loop.
#pragma once

namespace openib::mtl {

// Under the matching lock, whenever a small send is blocked.
void start_budget_watch();
void stop_budget_watch();

}  // namespace openib::mtl
