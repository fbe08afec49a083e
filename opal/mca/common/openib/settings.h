#pragma once

#include <cstdint>
#include <optional>

#include "btl_openib/base/config.h"

namespace openib {

struct Settings {
    Config engine;
    bool summary = false;
    bool verbose = false;
    bool adapter_atomics = false;  // for windows
    // Microseconds and Mb/s from latency_X and bandwidth_X; see read_port_ratings.
    std::optional<uint32_t> latency;
    std::optional<uint32_t> bandwidth;
};

}  // namespace openib
