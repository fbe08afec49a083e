// Registers GPU memory with the adapters (GPUDirect), and vouches for it to a registration cache:
// every look-up asks the driver which allocation the address is in now.
//
// A registration of any part keeps a whole allocation from being reused after it is freed. So an
// idle one goes when the driver announces the free. Where no driver does, the whole allocation
// counts against the cap, and a thread looks for those that have been freed.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "btl_openib/base/clock.h"
#include "btl_openib/gpu/direct_paths.h"

namespace openib::gpu {

// Thread safe.
class DirectMemory {
public:
    // What becomes of memory that is not registered.
    enum class Fallback : uint8_t { kStaging, kMessages };

    DirectMemory(Engine& engine, Accelerator& accelerator, const Config& config, Counters& counters,
                 Log& log);
    DirectMemory(const DirectMemory&) = delete;
    DirectMemory& operator=(const DirectMemory&) = delete;
    ~DirectMemory();

    // Null unless all of these adapters take it. A transfer must be able to move between them.
    Region* acquire(const void* address, size_t size, Rights rights, DeviceSet devices,
                    Fallback fallback);
    void release(Region* region) { cache_.release(region); }

private:
    using Terms = RegistrationCache::Terms;

    struct Refusal {
        Terms terms;
        Time until;
    };

    // These need the lock.
    Region* add(const Terms& wanted, const Allocation& allocation, Fallback fallback);
    std::unique_ptr<Registration> pin_around(Terms& terms, const Allocation& allocation);
    std::unique_ptr<Registration> pin(const Terms& terms);
    bool is_refused(const Terms& wanted);
    bool has_sweeper();
    bool drop_freed();

    Registrar& registrar_;
    Accelerator& accelerator_;
    const Config config_;
    Counters& counters_;
    Log& log_;
    MemoryEvents no_events_;
    Counters unreported_;  // the cache_* counters are about host memory
    RegistrationCache cache_;

    std::mutex mutex_;  // for the rest; a hit does not take it
    DirectPaths paths_;
    std::deque<Refusal> refusals_;  // the newest first
    std::thread sweeper_;
    std::condition_variable wake_sweeper_;
    bool closing_ = false;
};

}  // namespace openib::gpu
