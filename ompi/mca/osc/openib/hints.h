// A window's info keys.
#pragma once

#include "opal/mca/common/openib/compat.h"

namespace openib::osc {

struct Hints {
    bool adapter_atomics;
    size_t alignment;  // of an allocated window; a power of two
};

// `adapter_atomics` holds unless a key says otherwise.
Hints read_hints(opal_info_t* info, bool adapter_atomics);

// Makes MPI_Win_get_info report the standard's keys, and ours.
void publish_hints(ompi_win_t* handle, bool adapter_atomics);

}  // namespace openib::osc
