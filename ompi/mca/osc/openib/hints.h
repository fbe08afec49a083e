// A window's info keys.
#pragma once

#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/settings.h"

namespace openib::osc {

struct Hints {
    bool adapter_atomics;
    size_t alignment;  // of an allocated window; a power of two
};

Hints read_hints(opal_info_t* info, AtomicsMode atomics);

// Makes MPI_Win_get_info report the standard's keys, and ours.
void publish_hints(ompi_win_t* handle, bool adapter_atomics);

}  // namespace openib::osc
