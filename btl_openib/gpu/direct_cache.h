// Registrations of GPU memory with the adapters (GPUDirect), kept for reuse. No hook sees a GPU's
// memory being freed, so every look-up asks the driver which allocation the address is in now.
#pragma once

#include <list>
#include <map>
#include <mutex>

#include "btl_openib/base/clock.h"
#include "btl_openib/gpu/accelerator.h"
#include "btl_openib/gpu/config.h"
#include "btl_openib/memory/registration_cache.h"

namespace openib::gpu {

// Thread safe.
class DirectCache {
public:
    DirectCache(Registrar& registrar, Accelerator& accelerator, const Config& config,
                Counters& counters, Log& log)
        : registrar_(registrar),
          accelerator_(accelerator),
          config_(config),
          counters_(counters),
          log_(log) {}

    // Null unless all of these adapters take it. A transfer must be able to move between them.
    Region* acquire(const void* address, size_t size, Rights rights, DeviceSet devices);
    void release(Region* region);

private:
    using Allocation = Accelerator::Allocation;

    struct Terms {
        uint64_t allocation;
        uintptr_t begin;
        uintptr_t end;
        Rights rights;
        DeviceSet devices;

        bool covers(const Terms& wanted) const;
    };

    struct Entry : Region {
        Terms terms;
        uintptr_t witness;  // an address in the allocation
        std::unique_ptr<Registration> registration;
        unsigned users = 0;
    };

    struct Refusal {
        Terms terms;
        Time until;
    };

    Entry* add(const Terms& wanted, const Allocation& allocation);
    std::unique_ptr<Registration> pin(const Terms& terms);
    // Nothing if no adapter is near enough.
    std::optional<DeviceSet> far_devices(int gpu, DeviceSet devices);
    void drop_freed();
    bool evict_oldest();
    void refuse(const Terms& terms, int cause);

    Registrar& registrar_;
    Accelerator& accelerator_;
    const Config config_;
    Counters& counters_;
    Log& log_;
    std::mutex mutex_;
    std::list<Entry> entries_;  // the last used first
    size_t idle_bytes_ = 0;
    std::list<Refusal> refusals_;                            // the newest first
    std::map<std::pair<int, unsigned>, unsigned> nearness_;  // by GPU and adapter
};

}  // namespace openib::gpu
