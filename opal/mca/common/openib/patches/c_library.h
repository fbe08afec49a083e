// Overwrites the functions of the C library that release pages unseen by Open MPI's memory hooks.
#pragma once

#include <cstddef>

namespace openib::patches {

// Both are called from inside the patched functions, on any thread, and must not allocate.
struct PageEvents {
    void (*fresh)(long address, size_t size);  // newly mapped
    void (*file_cut)();                        // any mapping of a file may have lost pages
};

// For good: the code cannot be put back while other threads run. Open MPI's memory framework must
// be open. If a function cannot be replaced, the result is false, and nothing may be cached.
bool patch_c_library(PageEvents events);

// The C library's own, whatever has been preloaded.
void* c_library_function(const char* name);

}  // namespace openib::patches
