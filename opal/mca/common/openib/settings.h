#pragma once

#include <cstdint>
#include <optional>

#include "btl_openib/base/config.h"
#include "btl_openib/gpu/config.h"
#include "btl_openib/health/journal_config.h"

namespace openib {

enum class Summary : uint8_t { kNone, kRanks, kTotal, kJson };

struct Settings {
    Config engine;
    gpu::Config gpu;
    Summary summary = Summary::kNone;
    health::JournalConfig health;
    bool verbose = false;
    bool adapter_atomics = false;  // for windows
    bool keep_cuda_context = true;
    // Microseconds and Mb/s from latency_X and bandwidth_X; see read_port_ratings.
    std::optional<uint32_t> latency;
    std::optional<uint32_t> bandwidth;
};

}  // namespace openib
