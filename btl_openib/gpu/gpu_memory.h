// The engine's registration, put and get, for memory that is on a GPU at either end.
#pragma once

#include <atomic>
#include <mutex>

#include "btl_openib/gpu/direct_memory.h"
#include "btl_openib/gpu/lender.h"
#include "btl_openib/gpu/pipeline.h"

namespace openib::gpu {

// Thread safe. A process without a GPU has one too, to read from those that have.
class GpuMemory {
public:
    // Handles kStagingTag. `accelerator` may be null.
    GpuMemory(Engine& engine, Accelerator* accelerator, const Config& config, Counters& counters,
              Log& log);
    GpuMemory(const GpuMemory&) = delete;
    GpuMemory& operator=(const GpuMemory&) = delete;
    // Closes the engine first, whose transfers may still use the pieces, buffers and regions here.
    ~GpuMemory();

    Engine& engine() const { return engine_; }
    Accelerator* accelerator() const { return accelerator_; }
    bool holds(const void* address) const { return accelerator_ && accelerator_->holds(address); }

    // For memory that holds(); the region has RemoteKey::on_gpu. It is never null if peers need no
    // rights. Staged memory is one that peers can only read, and only while we call progress().
    Region* register_memory(const void* address, size_t size, Rights rights, DeviceSet devices);
    // For memory of either kind, which peers must reach without our help. Null if they cannot.
    Region* register_unstaged(const void* address, size_t size, Rights rights);
    // For any region, the engine's too.
    void deregister_memory(Region* region);

    // As Engine::start, for a put or get of any memory. The completion runs from
    // the engine's progress() or from ours, and on the background thread only if it is
    // `background`.
    void start(Peer& peer, Transfer& transfer);

    // The staged transfers that wait for that peer fail.
    void on_peer_lost(const Peer& peer);

    // Looks for copies that have ended. Needed only with an accelerator.
    int progress() { return busy_.load(std::memory_order_relaxed) ? advance(Lock(mutex_)) : 0; }

private:
    using Lock = std::unique_lock<std::mutex>;

    void on_message(Peer& peer, ByteView bytes);
    void on_part(Pipeline::StagedPart& part);
    // Unlocks, and then runs the completions of the transfers that have ended.
    int advance(Lock hold);

    Engine& engine_;
    Accelerator* const accelerator_;
    std::atomic<bool> busy_{false};
    std::mutex mutex_;
    Region unregistered_{.remote = {.on_gpu = true}};
    std::optional<DirectMemory> direct_;
    std::optional<Lender> lender_;
    Pipeline pipeline_;
};

}  // namespace openib::gpu
