#include "opal/mca/common/openib/patches/alloc_mem.h"

#include <unistd.h>

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {
namespace {

mca_mpool_base_module_t* wrapped_pool = nullptr;
mca_mpool_base_module_t pools_own;
Engine* allocations_owner = nullptr;
pid_t owners_process = 0;

// A forked child may free its copy of a block, but the registrations are its parent's.
bool reports_allocations() { return getpid() == owners_process; }

void* note_allocation(void* block, size_t size) {
    if (block && size != 0 && reports_allocations()) allocations_owner->own_memory(block, size);
    return block;
}

void note_release(void* block) {
    if (reports_allocations()) allocations_owner->disown_memory(block);
}

void* allocate_in_pool(mca_mpool_base_module_t* pool, size_t size, size_t alignment,
                       uint32_t flags) noexcept {
    return note_allocation(pools_own.mpool_alloc(pool, size, alignment, flags), size);
}

void* reallocate_in_pool(mca_mpool_base_module_t* pool, void* block, size_t size) noexcept {
    note_release(block);
    return note_allocation(pools_own.mpool_realloc(pool, block, size), size);
}

void free_in_pool(mca_mpool_base_module_t* pool, void* block) noexcept {
    note_release(block);
    pools_own.mpool_free(pool, block);
}

}  // namespace

void report_allocations_to(Engine* engine) {
    if (wrapped_pool) *std::exchange(wrapped_pool, nullptr) = pools_own;
    if (!engine) return;
    // Only the built-in pool, which has no component, is sure to outlive us.
    mca_mpool_base_module_t* pool = mca_mpool_base_module_lookup(nullptr);
    if (!pool || pool->mpool_component) return;
    allocations_owner = engine;
    owners_process = getpid();
    pools_own = *pool;
    pool->mpool_alloc = allocate_in_pool;
    pool->mpool_realloc = reallocate_in_pool;
    pool->mpool_free = free_in_pool;
    wrapped_pool = pool;
}

}  // namespace openib::patches
