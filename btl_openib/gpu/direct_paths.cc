#include "btl_openib/gpu/direct_paths.h"

#include <fmt/format.h>

#include "btl_openib/base/error.h"
#include "btl_openib/fabric/locality.h"
#include "btl_openib/gpu/loopback_reader.h"

namespace openib::gpu {

std::optional<DeviceSet> DirectPaths::far_devices(int gpu, DeviceSet devices) {
    DeviceSet nearest = 0;
    unsigned best = 0;
    bool worthwhile = forced_;
    for (uint8_t device = 0; device < kMaxDevices; ++device) {
        if (!(devices & device_bit(device))) continue;
        const Path& known = path(gpu, device);
        if (known.proof == Proof::kFails) return std::nullopt;
        worthwhile = worthwhile || known.is_short;
        if (known.nearness > best) nearest = 0;
        best = std::max(best, known.nearness);
        if (known.nearness == best) nearest |= device_bit(device);
    }
    if (!worthwhile) return std::nullopt;
    return devices & ~nearest;
}

bool DirectPaths::prove(int gpu, DeviceSet devices, const Registration& registration,
                        ByteView bytes) {
    for (uint8_t device = 0; device < kMaxDevices; ++device) {
        if (!(devices & device_bit(device)) || registration.remote_keys[device] == kNoKey) continue;
        Proof& proof = path(gpu, device).proof;
        if (proof == Proof::kNone)
            proof = try_read(device, registration.remote_keys[device], bytes);
        if (proof != Proof::kWorks) return false;
    }
    return true;
}

// Through a root complex, an adapter can be slower at reading a GPU than staging is.
DirectPaths::Path& DirectPaths::path(int gpu, uint8_t device) {
    const auto [found, is_new] = paths_.try_emplace({gpu, device});
    Path& path = found->second;
    if (!is_new) return path;
    if (const std::string folder = accelerator_.pci_folder(gpu); !folder.empty()) {
        const std::string adapter = pci_folder_of(engine_.registrar().device(device));
        path.nearness = pci_nearness(folder, adapter);
        path.is_short = share_a_pci_bridge(folder, adapter);
    }
    path.is_short = path.is_short || (path.nearness != 0 && accelerator_.is_coherent(gpu));
    if (!path.is_short)
        log_.trace(fmt::format("{} shares no PCI bridge with GPU {}",
                               engine_.registrar().device(device).name, gpu));
    return path;
}

DirectPaths::Proof DirectPaths::try_read(uint8_t device, uint32_t key, ByteView bytes) {
    // On iWARP only the connection manager can connect, so it rests on the user's word.
    if (engine_.registrar().device(device).iwarp) {
        if (!forced_) explain(device, "iWARP needs btl_openib_gpu_direct=1");
        return forced_ ? Proof::kWorks : Proof::kFails;
    }
    bytes = bytes.first(std::min(bytes.size(), LoopbackReader::kMostBytes));
    const auto copy_by_gpu = [&] {
        Bytes copy(bytes.size());
        accelerator_.copy(copy.data(), bytes.data(), bytes.size());
        return copy;
    };
    try {
        const std::optional<Engine::Loop> loop = engine_.loop_through(device);
        if (!loop) throw Error("no port is active");
        LoopbackReader reader(*loop->device, loop->route);
        const Bytes expected = copy_by_gpu();
        const std::optional<std::string> fault =
            reader.check({reinterpret_cast<uintptr_t>(bytes.data()), key}, expected);
        if (!fault) return Proof::kWorks;
        if (copy_by_gpu() != expected) throw Error("the buffer changed meanwhile");
        explain(device, fmt::format("a trial read {}; check the IOMMU and PCIe ACS", *fault));
        return Proof::kFails;
    } catch (const std::runtime_error& error) {
        explain(device, fmt::format("no trial read can be made now: {}", error.what()));
        return Proof::kNone;
    }
}

void DirectPaths::explain(uint8_t device, std::string_view fault) {
    const std::string text =
        fmt::format("{} is not given GPU memory ({}), so that is copied through the host.",
                    engine_.registrar().device(device).name, fault);
    forced_ ? log_.report("gpu-path", text) : log_.trace(text);
}

}  // namespace openib::gpu
