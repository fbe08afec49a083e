#include "opal/mca/common/openib/memory_hooks.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>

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
bool belongs_to_a_library(uintptr_t address) {
    Dl_info info{};
    void* object = nullptr;
    return dladdr1(reinterpret_cast<void*>(address), &info, &object, RTLD_DL_LINKMAP) != 0 &&
           *static_cast<const link_map*>(object)->l_name != '\0';
}

}  // namespace

std::unique_ptr<MemoryHooks> MemoryHooks::install() {
    // A recent sanitizer's mmap is a jump too short for Open MPI's patch, which would ruin the
    // function after it.
    if (dlsym(RTLD_DEFAULT, "__interceptor_trampoline_mmap") != nullptr) return nullptr;
    // Never closed: that would undo the patches, which 4.1 cannot make a second time.
    static const bool opened =
        mca_base_framework_open(&opal_memory_base_framework, MCA_BASE_OPEN_DEFAULT) == OPAL_SUCCESS;
    if (!opened) return nullptr;
    const int status = opal_mem_hooks_register_release(on_release, nullptr);
    if (status != OPAL_SUCCESS && status != OPAL_EXISTS) return nullptr;
    if (!mapping_calls_are_seen() || !free_is_seen()) return nullptr;
    static const bool gaps_closed = patches::patch_c_library(mark_fresh);
    if (!gaps_closed) return nullptr;

    auto hooks = std::make_unique<MemoryHooks>();
    for (const char* name :
         {"mmap", "munmap", "mremap", "madvise", "brk", "sbrk", "shmat", "shmdt"}) {
        Prologue& prologue =
            hooks->prologues_.emplace_back(Prologue{patches::c_library_function(name), {}});
        memcpy(prologue.code.data(), prologue.function, prologue.code.size());
    }
    return hooks;
}

void MemoryHooks::start(ReleaseLog& log) { active_log = &log; }

void MemoryHooks::stop() {
    active_log = nullptr;
    while (running_hooks != 0) std::this_thread::yield();
}

std::vector<AddressRange> MemoryHooks::watch(AddressRange pages) {
    if (!are_intact() || private_memory_.mappings_of(pages).empty() ||
        belongs_to_a_library(pages.begin))
        return {};
    return {pages};
}

MemoryEvents::Verdict MemoryHooks::check(std::span<const AddressRange> parts) {
    return parts.empty() || are_intact() ? Verdict::kWatched : Verdict::kLost;
}

// UCX and libfabric write their own hooks over Open MPI's, whenever they happen to start.
bool MemoryHooks::are_intact() {
    if (overwritten_) return false;
    if (std::ranges::all_of(prologues_, [](const Prologue& kept) {
            return memcmp(kept.function, kept.code.data(), kept.code.size()) == 0;
        }))
        return true;
    overwritten_ = true;
    mark_everything();
    return false;
}

}  // namespace openib
