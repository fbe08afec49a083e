// Faults of osc/rdma that give wrong data or a hang over any BTL, and are mended here.
//
// Up to 4.1.4 it writes its table of where each rank lives by one formula and reads it by another,
// so when the ranks do not divide evenly by the nodes it aims operations at the wrong process. And
// to read a dynamic window's regions it waits for a lock that it already holds.
//
// From 4.1.5 on, a window's owner does a compare-and-swap with the processor under a lock that the
// other ranks, who use the adapter, do not take.
#pragma once

#include <cstdint>

namespace openib {

// For add_procs, by which time osc/rdma is loaded.
void repair_future_windows();

// For each registration with atomic rights: the first one of a window begins with the table.
void note_window_memory(void* address);

// The bits to clear in the result of a fetch-and-add that the code at `caller` asks for.
uint64_t bits_to_hide_from(const void* caller);

}  // namespace openib
