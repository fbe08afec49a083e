#include "opal/mca/common/openib/memory_hooks.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>
#include <utility>

#include "btl_openib/memory/release_log.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/patches/c_library.h"

namespace openib {
namespace {

// Hooks cannot be removed safely while other threads run, so they stay and this switches them.
std::atomic<ReleaseLog*> active_log{nullptr};
std::atomic<int> running_hooks{0};
// The self-test's address, cleared when its release is seen.
std::atomic<uintptr_t> probe{0};

template <typename Action>
void with_log(Action action) {
    ++running_hooks;
    if (ReleaseLog* log = active_log.load()) action(*log);
    --running_hooks;
}

void mark_everything() {
    with_log([](ReleaseLog& log) { log.mark_all(); });
}

// With libibverbs' fork protection on, a child lacks every page that is still registered.
// ibv_is_fork_initialized cannot tell whether it is on.
void unpin_for_child() {
    with_log([](ReleaseLog& log) {
        log.mark_all();
        if (log.apply_now) log.apply_now();
    });
}

void on_release(void* start, size_t size, void* /*context*/, bool from_allocator) {
    const auto begin = reinterpret_cast<uintptr_t>(start);
    if (probe.load() - begin < size) probe = 0;
    // Only System V calls come this way. Open MPI takes a segment's size from its first mapping,
    // which is too little once mprotect has split it.
    if (!from_allocator) return mark_everything();
    with_log([&](ReleaseLog& log) { log.mark(begin, size); });
}

// Whatever was at a fresh address has gone, even if by a system call that no hook saw.
void mark_fresh(long address, size_t size) {
    with_log([&](ReleaseLog& log) { log.mark(address, size); });
}

bool close_gaps() {
    // A write after fork moves the parent to new pages on kernels that do not copy pinned ones.
    return pthread_atfork(unpin_for_child, mark_everything, nullptr) == 0 &&
           patches::patch_c_library({mark_fresh, mark_everything});
}

template <typename Release>
bool is_seen(void* address, Release release) {
    probe = reinterpret_cast<uintptr_t>(address);
    release();
    return probe.exchange(0) == 0;
}

bool mapping_calls_are_seen() {
    const auto size = static_cast<size_t>(getpagesize());
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS;
    void* page = mmap(nullptr, size, PROT_READ, kFlags, -1, 0);
    if (page == MAP_FAILED) return false;
    const bool kept_mapped =
        is_seen(page, [&] { madvise(page, size, MADV_DONTNEED); }) &&
        is_seen(page, [&] { mremap(page, size, size, 0); }) &&
        is_seen(page, [&] { (void)mmap(page, size, PROT_READ, kFlags | MAP_FIXED, -1, 0); });
    return is_seen(page, [&] { munmap(page, size); }) && kept_mapped;
}

// The C library's allocator may be tuned to keep freed blocks, but releases them only through the
// hooked functions. Any other has to show that it does.
bool free_is_seen() {
    if (dlsym(RTLD_DEFAULT, "free") == patches::c_library_function("free")) return true;
    constexpr size_t kLargeBlock = size_t{64} << 20;
    char* volatile block = static_cast<char*>(malloc(kLargeBlock));
    return block != nullptr && is_seen(block + kLargeBlock / 2, [&] { free(block); });
}

// The dynamic loader unmaps a library without going through the C library.
uint64_t count_unloaded_libraries() {
    uint64_t count = 0;
    dl_iterate_phdr(
        [](dl_phdr_info* object, size_t /*size*/, void* result) {
            *static_cast<uint64_t*>(result) = object->dlpi_subs;
            return 1;
        },
        &count);
    return count;
}

}  // namespace

bool MemoryHooks::watch(ReleaseLog& log) {
    // A recent sanitizer's mmap is a jump too short for Open MPI's patch, which would ruin the
    // function after it.
    if (dlsym(RTLD_DEFAULT, "__interceptor_trampoline_mmap") != nullptr) return false;
    // Never closed: that would undo the patches, which 4.1 cannot make a second time.
    static const bool opened =
        mca_base_framework_open(&opal_memory_base_framework, MCA_BASE_OPEN_DEFAULT) == OPAL_SUCCESS;
    if (!opened) return false;
    const int status = opal_mem_hooks_register_release(on_release, nullptr);
    if (status != OPAL_SUCCESS && status != OPAL_EXISTS) return false;
    if (!mapping_calls_are_seen() || !free_is_seen()) return false;
    static const bool gaps_closed = close_gaps();
    if (!gaps_closed) return false;

    prologues_.clear();
    for (const char* name :
         {"mmap", "munmap", "mremap", "madvise", "brk", "sbrk", "shmat", "shmdt"}) {
        Prologue& prologue =
            prologues_.emplace_back(Prologue{patches::c_library_function(name), {}});
        memcpy(prologue.code.data(), prologue.function, prologue.code.size());
    }
    unloaded_libraries_ = count_unloaded_libraries();
    active_log = log_ = &log;
    return true;
}

bool MemoryHooks::catch_up() {
    if (log_ == nullptr) return false;
    const uint64_t unloaded = count_unloaded_libraries();
    if (std::exchange(unloaded_libraries_, unloaded) != unloaded) log_->mark_all();

    // UCX and libfabric write their own hooks over Open MPI's, whenever they happen to start.
    const bool intact = std::all_of(prologues_.begin(), prologues_.end(), [](const Prologue& kept) {
        return memcmp(kept.function, kept.code.data(), kept.code.size()) == 0;
    });
    if (!intact) log_->mark_all();
    return intact;
}

void MemoryHooks::stop() {
    if (std::exchange(log_, nullptr) == nullptr) return;
    active_log = nullptr;
    while (running_hooks != 0) std::this_thread::yield();
}

}  // namespace openib
