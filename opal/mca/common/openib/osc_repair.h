// Two faults of osc/rdma up to Open MPI 4.1.4, which no BTL can do without mending.
//
// It writes its table of where each rank lives by one formula and reads it by another, so when the
// ranks do not divide evenly by the nodes it aims operations at the wrong process. And to read a
// dynamic window's regions it waits for a lock that it already holds.
#pragma once

#include <cstdint>

namespace openib {

// For add_procs, by which time osc/rdma is loaded. It does nothing on other versions.
void repair_future_windows();

// For each registration with atomic rights: the first one of a window begins with the table.
void note_window_memory(void* address);

// The bits to clear in the result of a fetch-and-add that the code at `caller` asks for.
uint64_t bits_to_hide_from(const void* caller);

}  // namespace openib
