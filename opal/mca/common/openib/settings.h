#pragma once

#include <cstdint>
#include <optional>

#include "btl_openib/base/config.h"
#include "btl_openib/gpu/config.h"
#include "btl_openib/health/journal_config.h"
#include "btl_openib/memory/cache_mode.h"
#include "btl_openib/memory/registration.h"

namespace openib {

enum class Summary : uint8_t { kNone, kRanks, kTotal, kJson };
// Who applies a window's atomics. Under kAuto and kAdapter, the window's hint has the last word.
enum class AtomicsMode : uint8_t { kAuto, kSoftware, kAdapter };

struct MtlSettings {
    int priority = 10;
    std::optional<size_t> eager_limit;
    size_t unexpected_limit = size_t{256} << 20;
    size_t background_threshold = size_t{256} << 10;  // SIZE_MAX is never
    bool shared_memory = true;
    bool shortcuts = true;
    bool rewind_buffered = true;
};

struct WindowSettings {
    int priority = 110;
    bool shared_memory = true;
    bool defer_locks = true;
    int gather_limit = 512;
    Rights rdma = kRemoteRead | kRemoteWrite;
};

struct Settings {
    Config engine;
    MtlSettings mtl;
    WindowSettings windows;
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
