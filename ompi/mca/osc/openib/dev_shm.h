// Taking pages of /dev/shm without starving its other users.
#pragma once

#include <cstdint>
#include <optional>

namespace openib::osc {

// The bytes that must stay free. Open MPI's shared-memory BTL and others map sparse files, and die
// of SIGBUS if a page that they touch cannot be had. Nothing if `wanted` more would not fit.
std::optional<uint64_t> bytes_to_leave(int file, uint64_t wanted);

// Gives the file pages for the range, so that touching them cannot fail. Returns an errno, or 0.
int take_pages(int file, uint64_t begin, uint64_t end, uint64_t to_leave);

}  // namespace openib::osc
