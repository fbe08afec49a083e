// Host buffers between a GPU and the adapters, pinned for both. They are made at first use.
#pragma once

#include <list>
#include <vector>

#include "btl_openib/api/engine.h"
#include "btl_openib/gpu/accelerator.h"

namespace openib::gpu {

// Enough for a copy, a transfer and a copy to be under way at once, with the messages between them.
inline constexpr size_t kPipelineDepth = 8;

class StagingPool {
public:
    class Chunk {
    public:
        Chunk(Engine& engine, Accelerator& accelerator, size_t size, Rights rights);
        Chunk(const Chunk&) = delete;
        Chunk& operator=(const Chunk&) = delete;
        ~Chunk();

        std::byte* bytes() const { return bytes_.get(); }
        // Null if the adapters refused it.
        const Region* region() const { return region_; }
        // Its pages then outlive it, and stay pinned for the GPU.
        void abandon_if_pinned();

    private:
        Engine& engine_;
        Accelerator& accelerator_;
        std::unique_ptr<std::byte, void (*)(void*)> bytes_;
        Region* const region_;
        bool pinned_;
    };

    // With kRemoteRead among the rights, every chunk that it gives has a region.
    StagingPool(Engine& engine, Accelerator& accelerator, size_t chunk_size, Rights rights)
        : engine_(engine), accelerator_(accelerator), chunk_size_(chunk_size), rights_(rights) {}
    StagingPool(const StagingPool&) = delete;
    StagingPool& operator=(const StagingPool&) = delete;
    ~StagingPool();

    // Null while kPipelineDepth are in use, or as many as could be registered. `gpu_bytes` is the
    // buffer that it is for.
    Chunk* take(const void* gpu_bytes);
    // One more than that, which goes when it is given back. Null if it cannot be registered.
    Chunk* take_extra(const void* gpu_bytes);
    void give_back(Chunk* chunk);
    // So many will never be given back, and others may be made in their place.
    void write_off(size_t chunks) { most_ += chunks; }
    // False if there is no chunk and none can be made.
    bool usable(const void* gpu_bytes);

private:
    Chunk* make(const void* gpu_bytes);

    Engine& engine_;
    Accelerator& accelerator_;
    const size_t chunk_size_;
    const Rights rights_;
    size_t most_ = kPipelineDepth;
    std::list<Chunk> chunks_;
    std::vector<Chunk*> free_;
};

}  // namespace openib::gpu
