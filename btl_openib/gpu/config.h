#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace openib::gpu {

struct Config {
    std::optional<bool> direct{};  // unset: only if an adapter is near the GPU
    size_t staging_bytes = size_t{16} << 20;
    size_t cached_bytes = size_t{1} << 30;
    std::string kernel_config{};  // a file; empty has it searched for
};

}  // namespace openib::gpu
