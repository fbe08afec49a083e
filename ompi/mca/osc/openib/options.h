// The osc_openib_* parameters.
#pragma once

#include <cstdint>

namespace openib::osc {

struct Options {
    int priority = 0;
    bool shared_memory = false;
    bool defer_locks = false;
    int gather_limit = 0;
};

// It may be called again. They exist even where Open MPI has not loaded the component.
void register_options();

// A bad value ends the job, with a message.
Options read_options();

}  // namespace openib::osc
