#include "btl_openib/gpu/staging_pool.h"

#include <tuple>

namespace openib::gpu {

// The program may have reset its GPU by now, and the driver would then complain of the unpinning.
// So pinned pages stay.
StagingPool::~StagingPool() {
    for (Chunk& chunk : chunks_) {
        if (chunk.region) engine_.deregister_memory(chunk.region);
        if (chunk.pinned) std::ignore = chunk.pages.release();
    }
}

StagingPool::Chunk* StagingPool::take(const void* gpu_bytes) {
    if (!free_.empty()) {
        Chunk* chunk = free_.back();
        free_.pop_back();
        return chunk;
    }
    if (chunks_.size() >= most_) return nullptr;
    Chunk* chunk = make(gpu_bytes);
    if (!chunk) most_ = std::max<size_t>(chunks_.size(), 1);
    return chunk;
}

void StagingPool::give_back(Chunk* chunk) {
    if (chunks_.size() <= most_) return free_.push_back(chunk);
    if (chunk->pinned) accelerator_.unpin(chunk->bytes());
    if (chunk->region) engine_.deregister_memory(chunk->region);
    chunks_.remove_if([&](const Chunk& one) { return &one == chunk; });
}

bool StagingPool::usable(const void* gpu_bytes) {
    if (!chunks_.empty()) return true;
    Chunk* first = make(gpu_bytes);
    if (first) free_.push_back(first);
    return first != nullptr;
}

StagingPool::Chunk* StagingPool::make(const void* gpu_bytes) {
    accelerator_.holds(gpu_bytes);  // prepares this thread for the pinning
    auto pages = std::make_unique<Pages>(chunk_size_);
    Region* region = engine_.register_memory(pages->data(), chunk_size_, rights_);
    if (!region && (rights_ & kRemoteRead)) return nullptr;
    const bool pinned = accelerator_.pin(pages->data(), chunk_size_);
    chunks_.push_back({std::move(pages), region, pinned});
    return &chunks_.back();
}

void StagingPool::copy(const Chunk& chunk, void* gpu_bytes, size_t size,
                       Accelerator::Direction direction, std::function<void()> then) {
    copies_.push_back({direction == Accelerator::Direction::kToGpu
                           ? accelerator_.start_copy(gpu_bytes, chunk.bytes(), size, direction)
                           : accelerator_.start_copy(chunk.bytes(), gpu_bytes, size, direction),
                       std::move(then)});
    counters_.gpu_staged_bytes += size;
}

int StagingPool::advance() {
    int ended = 0;
    for (auto copy = copies_.begin(); copy != copies_.end();) {
        if (copy->event && !accelerator_.finished(copy->event)) {
            ++copy;
            continue;
        }
        copy->then();  // which may add copies
        copy = copies_.erase(copy);
        ++ended;
    }
    return ended;
}

}  // namespace openib::gpu
