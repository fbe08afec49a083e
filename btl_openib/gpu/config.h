#pragma once

#include <cstddef>
#include <optional>

namespace openib::gpu {

struct Config {
    std::optional<bool> direct;  // unset: unless every adapter is far from the GPU
    size_t staging_bytes = size_t{16} << 20;
    size_t cached_bytes = size_t{1} << 30;
};

}  // namespace openib::gpu
