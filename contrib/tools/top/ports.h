#pragma once

#include "contrib/tools/top/json.h"

namespace openib::top {

// The kernel's view of each RDMA port: name, state, rate, bytes both ways, and error counters.
Json read_ports();

}  // namespace openib::top
