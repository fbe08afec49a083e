#pragma once

#include <string>
#include <vector>

#include "btl_openib/fabric/port.h"
#include "btl_openib/verbs/self_test.h"

namespace openib {

struct BackendChoice {
    Backend backend = Backend::kClassic;
    // A sentence for each faster one that the device has, but that failed its self-test.
    std::vector<std::string> failures;
};

// For an active port.
LoopbackRoute loopback_route(const Port& port, const QueuePairConfig& config);

// The fastest back end that the settings allow and that passes its self-test on this active port.
BackendChoice choose_backend(const Port& port, const QueuePairConfig& config);

}  // namespace openib
