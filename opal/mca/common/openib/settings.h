#pragma once

#include <cstdint>
#include <optional>

#include "btl_openib/base/config.h"
#include "btl_openib/gpu/config.h"
#include "btl_openib/health/journal_config.h"
#include "btl_openib/memory/cache_mode.h"

namespace openib {

enum class Summary : uint8_t { kNone, kRanks, kTotal, kJson };
// Who applies a window's atomics. Under kAuto and kAdapter, the window's hint has the last word.
enum class AtomicsMode : uint8_t { kAuto, kSoftware, kAdapter };

struct Settings {
    Config engine;
    gpu::Config gpu;
    CacheMode cache_mode;
    Summary summary = Summary::kNone;
    health::JournalConfig health;
    bool verbose = false;
    AtomicsMode atomics = AtomicsMode::kAuto;
    bool keep_cuda_context = true;
    bool locate_gpu_data = true;
    // Microseconds and Mb/s from latency_X and bandwidth_X; see read_port_ratings.
    std::optional<uint32_t> latency;
    std::optional<uint32_t> bandwidth;
};

}  // namespace openib
