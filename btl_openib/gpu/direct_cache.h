// Registrations of GPU memory with the adapters (GPUDirect), kept for reuse. Every look-up asks the
// driver which allocation the address is in now.
//
// A registration of any part keeps a whole allocation from being reused after it is freed. So an
// idle one goes when the driver announces the free. Where no driver does, the whole allocation
// counts against the cap, and a thread looks for those that have been freed.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "btl_openib/base/clock.h"
#include "btl_openib/gpu/direct_paths.h"

namespace openib::gpu {

// Thread safe.
class DirectCache {
public:
    // What becomes of memory that is not registered.
    enum class Fallback : uint8_t { kStaging, kMessages };

    DirectCache(Engine& engine, Accelerator& accelerator, const Config& config, Counters& counters,
                Log& log);
    DirectCache(const DirectCache&) = delete;
    DirectCache& operator=(const DirectCache&) = delete;
    ~DirectCache();

    // Null unless all of these adapters take it. A transfer must be able to move between them.
    Region* acquire(const void* address, size_t size, Rights rights, DeviceSet devices,
                    Fallback fallback);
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

    // An allocation, as all its entries share it.
    struct Source : Allocation {
        bool watched = false;
        bool freed = false;
        unsigned idle_entries = 0;
    };

    struct Entry : Region {
        Terms terms;
        std::shared_ptr<Source> source;
        std::unique_ptr<Registration> registration;
        unsigned users = 0;
    };

    struct Refusal {
        Terms terms;
        Time until;
    };

    // These need neither lock.
    Entry* use(const Terms& wanted);
    void drop_freed();
    void forget(const std::function<bool(const Source&)>& is_freed);
    void sweep();
    bool fits_cap(const Allocation& allocation) const;

    // These need adding_.
    Entry* add(const Terms& wanted, const Allocation& allocation, Fallback fallback);
    std::unique_ptr<Registration> pin_around(Terms& terms, const Allocation& allocation);
    std::unique_ptr<Registration> pin(const Terms& terms);
    bool is_refused(const Terms& wanted);
    void refuse(const Terms& terms, int cause);
    void start_sweeper();

    // These need mutex_.
    void count_as_idle(const Entry& entry, bool idle);
    bool evict_oldest();

    Registrar& registrar_;
    Accelerator& accelerator_;
    const Config config_;
    Counters& counters_;
    Log& log_;

    std::mutex adding_;  // taken before mutex_
    DirectPaths paths_;
    std::list<Refusal> refusals_;  // the newest first
    std::thread sweeper_;

    // Never held across a call of the accelerator, whose free listener takes it.
    std::mutex mutex_;
    std::list<Entry> entries_;  // the last used first
    size_t idle_bytes_ = 0;
    bool sweeping_ = false;
    std::condition_variable wake_sweeper_;
};

}  // namespace openib::gpu
