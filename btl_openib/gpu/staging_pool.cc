#include "btl_openib/gpu/staging_pool.h"

#include <cstdlib>
#include <tuple>
#include <utility>

namespace openib::gpu {
namespace {

std::byte* allocate_pages(size_t size) {
    void* pages = nullptr;
    if (posix_memalign(&pages, page_size(), size) != 0) throw std::bad_alloc();
    return static_cast<std::byte*>(pages);
}

}  // namespace

StagingPool::Chunk::Chunk(Engine& engine, Accelerator& accelerator, size_t size, Rights rights)
    : engine_(engine),
      accelerator_(accelerator),
      bytes_(allocate_pages(size), free),
      region_(engine.register_memory(bytes(), size, rights)),
      pinned_(accelerator.pin(bytes(), size)) {}

StagingPool::Chunk::~Chunk() {
    if (pinned_) accelerator_.unpin(bytes());
    if (region_) engine_.deregister_memory(region_);
}

void StagingPool::Chunk::abandon_if_pinned() {
    if (std::exchange(pinned_, false)) std::ignore = bytes_.release();
}

// The program may have reset its GPU by now, and the driver would then complain of the unpinning.
StagingPool::~StagingPool() {
    for (Chunk& chunk : chunks_) chunk.abandon_if_pinned();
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

StagingPool::Chunk* StagingPool::take_extra(const void* gpu_bytes) { return make(gpu_bytes); }

void StagingPool::give_back(Chunk* chunk) {
    if (chunks_.size() <= most_) return free_.push_back(chunk);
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
    Chunk& chunk = chunks_.emplace_back(engine_, accelerator_, chunk_size_, rights_);
    if (chunk.region() || !(rights_ & kRemoteRead)) return &chunk;
    chunks_.pop_back();
    return nullptr;
}

}  // namespace openib::gpu
