// What the kernel and its modules offer for GPUDirect. Nothing here starts a GPU's driver.
#pragma once

#include <string>

namespace openib::gpu {

// Whether amdgpu leaves a dma-buf in the GPU's memory. Otherwise it moves the buffer to the host's.
// `config_file` is the kernel's build configuration; if empty, the usual places are searched.
bool kernel_has_peer_dmabuf(const std::string& config_file);

// Whether a loaded driver lets adapters register a GPU's memory.
bool has_gpudirect_driver(const std::string& config_file);

}  // namespace openib::gpu
