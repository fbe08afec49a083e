#pragma once

#include "btl_openib/verbs/loopback.h"

namespace openib {

// Sends every kind of request that the engine uses from the port to itself, and checks the data,
// the completions and the events. Throws std::system_error, with EOPNOTSUPP if there is no such
// back end here, or Error.
void test_backend(Device& device, Backend backend, const LoopbackRoute& route);

}  // namespace openib
