#include "btl_openib/gpu/kernel_support.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace openib::gpu {
namespace {

bool is_readable(const std::string& path) { return access(path.c_str(), R_OK) == 0; }

bool has_line_with(const std::string& path, std::string_view text) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
        if (line.find(text) != std::string::npos) return true;
    }
    return false;
}

std::string find_kernel_config() {
    utsname kernel{};
    uname(&kernel);
    const std::string modules = std::string("/lib/modules/") + kernel.release;
    for (const std::string& path : {std::string("/boot/config-") + kernel.release,
                                    modules + "/config", modules + "/build/.config"}) {
        if (is_readable(path)) return path;
    }
    return {};
}

// Older stacks list each client in a folder, and newer ones show only its module.
bool has_peer_memory_module() {
    std::error_code absent;
    return (!std::filesystem::is_empty("/sys/kernel/mm/memory_peers", absent) && !absent) ||
           is_readable("/sys/module/nvidia_peermem") || is_readable("/sys/module/nv_peer_mem");
}

}  // namespace

bool kernel_has_peer_dmabuf(const std::string& config_file) {
    const std::string path = config_file.empty() ? find_kernel_config() : config_file;
    return has_line_with(path, "CONFIG_PCI_P2PDMA=y") &&
           has_line_with(path, "CONFIG_DMABUF_MOVE_NOTIFY=y");
}

// Of NVIDIA's two kernel modules, only the open one exports a dma-buf.
bool has_gpudirect_driver(const std::string& config_file) {
    return has_peer_memory_module() ||
           has_line_with("/proc/driver/nvidia/version", "Open Kernel Module") ||
           (is_readable("/sys/module/amdgpu") && kernel_has_peer_dmabuf(config_file));
}

}  // namespace openib::gpu
