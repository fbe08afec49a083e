// Overwrites the functions of the C library that release pages unseen by Open MPI's memory hooks.
#pragma once

#include <cstddef>

namespace openib::patches {

// Hears of each new mapping, inside the patched function, on any thread. It must not allocate.
using OnFreshPages = void (*)(long address, size_t size);

// For good: the code cannot be put back while other threads run. Open MPI's memory framework must
// be open. If a function cannot be replaced, the result is false, and nothing may be cached.
bool patch_c_library(OnFreshPages on_fresh);

// The C library's own, whatever has been preloaded.
void* c_library_function(const char* name);

}  // namespace openib::patches
