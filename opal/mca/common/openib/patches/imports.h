// Turns the calls that libraries make to another library's function towards a replacement.
#pragma once

namespace openib::patches {

// For the libraries that are loaded and all that will be, until the process ends. `original` is
// what dlsym gives for `name`, and stays callable. False if any call may still go there.
bool redirect_imports(const char* name, void* original, void* replacement);

}  // namespace openib::patches
