// Which adapters may reach a GPU's memory: those that are near it on the bus, and have read from
// it.
#pragma once

#include <map>

#include "btl_openib/api/engine.h"
#include "btl_openib/gpu/accelerator.h"
#include "btl_openib/gpu/config.h"

namespace openib::gpu {

// For one thread at a time.
class DirectPaths {
public:
    DirectPaths(Engine& engine, Accelerator& accelerator, const Config& config, Log& log)
        : engine_(engine), accelerator_(accelerator), forced_(config.direct == true), log_(log) {}

    // Those of `devices` that should carry the GPU's memory only if the others cannot. Nothing if
    // none is near enough, or if one is known not to reach it.
    std::optional<DeviceSet> far_devices(int gpu, DeviceSet devices);

    // True once each of `devices` has read from this GPU; those that have not are tried on `bytes`.
    // The registration covers them and has kRemoteRead. It succeeds even where an IOMMU or a
    // bridge's access control stops all traffic, and the first transfer would then end the job.
    bool prove(int gpu, DeviceSet devices, const Registration& registration, ByteView bytes);

private:
    enum class Proof : uint8_t { kNone, kWorks, kFails };

    struct Path {
        unsigned nearness = 1;
        bool is_short = false;
        Proof proof = Proof::kNone;
    };

    Path& path(int gpu, uint8_t device);
    Proof try_read(uint8_t device, uint32_t key, ByteView bytes);
    void explain(uint8_t device, std::string_view fault);

    Engine& engine_;
    Accelerator& accelerator_;
    const bool forced_;
    Log& log_;
    std::map<std::pair<int, uint8_t>, Path> paths_;  // by GPU and adapter
};

}  // namespace openib::gpu
