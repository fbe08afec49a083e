// Host buffers between a GPU and the adapters, pinned for both, and the copies between them and the
// GPU. They are made at first use.
#pragma once

#include <list>
#include <vector>

#include "btl_openib/api/engine.h"
#include "btl_openib/gpu/accelerator.h"
#include "btl_openib/memory/pages.h"

namespace openib::gpu {

// Enough for a copy, a transfer and a copy to be under way at once, with the messages between them.
inline constexpr size_t kPipelineDepth = 8;

class StagingPool {
public:
    struct Chunk {
        std::byte* bytes() const { return pages->data(); }

        std::unique_ptr<Pages> pages;
        Region* region;  // null if the adapters refused it
        bool pinned;     // for the GPU
    };

    // With kRemoteRead among the rights, every chunk that it gives has a region.
    StagingPool(Engine& engine, Accelerator& accelerator, size_t chunk_size, Rights rights,
                Counters& counters)
        : engine_(engine),
          accelerator_(accelerator),
          chunk_size_(chunk_size),
          rights_(rights),
          counters_(counters) {}
    StagingPool(const StagingPool&) = delete;
    StagingPool& operator=(const StagingPool&) = delete;
    ~StagingPool();

    // Null while kPipelineDepth are in use, or as many as could be registered. `gpu_bytes` is the
    // buffer that it is for.
    Chunk* take(const void* gpu_bytes);
    // One more than that, which goes when it is given back. Null if it cannot be registered.
    Chunk* make(const void* gpu_bytes);
    void give_back(Chunk* chunk);
    // So many will never be given back, and others may be made in their place.
    void write_off(size_t chunks) { most_ += chunks; }
    // False if there is no chunk and none can be made.
    bool usable(const void* gpu_bytes);

    // Starts a copy. `then` runs from advance(), which gives how many copies have ended.
    void copy(const Chunk& chunk, void* gpu_bytes, size_t size, Accelerator::Direction direction,
              std::function<void()> then);
    int advance();
    bool is_copying() const { return !copies_.empty(); }

private:
    struct Copy {
        Accelerator::Event* event;
        std::function<void()> then;
    };

    Engine& engine_;
    Accelerator& accelerator_;
    const size_t chunk_size_;
    const Rights rights_;
    Counters& counters_;
    size_t most_ = kPipelineDepth;
    std::list<Chunk> chunks_;
    std::vector<Chunk*> free_;
    std::list<Copy> copies_;
};

}  // namespace openib::gpu
