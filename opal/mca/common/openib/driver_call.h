#pragma once

#include <dlfcn.h>

namespace openib {

// A function of a GPU vendor's library, if the process has loaded that. They give 0 for success.
template <class... Arguments>
struct DriverCall {
    explicit DriverCall(const char* name)
        : function(reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name))) {}

    // False if it fails or is missing.
    bool operator()(Arguments... arguments) const {
        return function && function(arguments...) == 0;
    }

    int (*function)(Arguments...);
};

}  // namespace openib
