// The mtl_openib_* MCA parameters. Those of the engine are the BTL's.
#pragma once

#include <optional>

#include "opal/mca/common/openib/compat.h"

namespace openib::mtl {

struct Options {
    int priority = 10;  // ob1's is 20
    std::optional<size_t> eager_limit;
    size_t unexpected_limit = size_t{256} << 20;
    size_t background_threshold = size_t{256} << 10;  // SIZE_MAX is never
    bool shared_memory = true;
    bool shortcuts = true;
    bool rewind_buffered = true;
};

void register_options(const mca_base_component_t* component);

// Throws Error naming the parameter.
Options read_options();

}  // namespace openib::mtl
