#include "opal/mca/common/openib/patches/c_library.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {
namespace {

OnFreshPages on_fresh_pages;

long note_fresh(long address, size_t size) {
    if (address != -1) on_fresh_pages(address, size);
    return address;
}

// Each of these stands in for a function of the C library whose releases Open MPI misses.

[[gnu::noinline]] long map(void* start, size_t size, int protection, int flags, int file,
                           off_t offset) {
    if ((flags & MAP_FIXED) != 0) opal_mem_hooks_release_hook(start, size, true);
    return note_fresh(syscall(SYS_mmap, start, size, protection, flags, file, offset), size);
}

// The C library's goes through brk, but the one that UCX writes over it does not.
[[gnu::noinline]] long move_break(intptr_t change) {
    const long old_end = syscall(SYS_brk, 0);
    return change == 0 || brk(reinterpret_cast<void*>(old_end + change)) == 0 ? old_end : -1;
}

// MREMAP_FIXED also unmaps the target.
[[gnu::noinline]] long remap(void* start, size_t size, size_t new_size, int flags, void* target) {
    if ((flags & MREMAP_FIXED) == 0) target = nullptr;
    if (size > 0) opal_mem_hooks_release_hook(start, size, true);
    if (target != nullptr) opal_mem_hooks_release_hook(target, new_size, true);
    return note_fresh(syscall(SYS_mremap, start, size, new_size, flags, target), new_size);
}

// Kernels keep gaining advice that discards pages, so all counts but what is known to keep them.
[[gnu::noinline]] int advise(void* start, size_t size, int advice) {
    constexpr std::array kKeepsPages{MADV_NORMAL,   MADV_RANDOM,    MADV_SEQUENTIAL, MADV_WILLNEED,
                                     MADV_DONTFORK, MADV_DOFORK,    MADV_DONTDUMP,   MADV_DODUMP,
                                     MADV_HUGEPAGE, MADV_NOHUGEPAGE};
    if (std::find(kKeepsPages.begin(), kKeepsPages.end(), advice) == kKeepsPages.end()) {
        opal_mem_hooks_release_hook(start, size, true);
    }
    return static_cast<int>(syscall(SYS_madvise, start, size, advice));
}

template <auto Function, typename... Arguments>
auto patched_entry(Arguments... arguments) {
    OPAL_PATCHER_BEGIN
    const auto result = Function(arguments...);
    OPAL_PATCHER_END
    return result;
}

struct Replacement {
    void* original;
    uintptr_t entry;
};

template <auto Function, typename Result, typename... Arguments>
Replacement with_signature(const char* name, Result (* /*signature*/)(Arguments...)) {
    return {c_library_function(name),
            reinterpret_cast<uintptr_t>(&patched_entry<Function, Arguments...>)};
}

template <auto Function>
Replacement replacement(const char* name) {
    return with_signature<Function>(name, Function);
}

// The patcher writes a jump over the start of a function, and must not run into the next one.
bool has_room_for_jump(const Replacement& function) {
#ifdef __x86_64__
    constexpr size_t kJump = 13;
#else
    constexpr size_t kJump = 32;
#endif
    Dl_info info{};
    void* symbol = nullptr;
    return function.original != nullptr &&
           dladdr1(function.original, &info, &symbol, RTLD_DL_SYMENT) != 0 && symbol != nullptr &&
           static_cast<const ElfW(Sym)*>(symbol)->st_size >= kJump;
}

}  // namespace

void* c_library_function(const char* name) {
    static void* const library = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);
    return dlsym(library, name);
}

bool patch_c_library(OnFreshPages on_fresh) {
    // With 32 bits, the system calls take their offsets in other ways.
    if (sizeof(long) != 8 || opal_patcher->patch_address == nullptr) return false;
    const std::array all{
        replacement<map>("mmap"),
        replacement<move_break>("sbrk"),
        replacement<remap>("mremap"),
        replacement<advise>("madvise"),
    };
    if (!std::ranges::all_of(all, has_room_for_jump)) return false;
    on_fresh_pages = on_fresh;
    return std::ranges::all_of(all, [](const Replacement& function) {
        const auto original = reinterpret_cast<uintptr_t>(function.original);
        return opal_patcher->patch_address(original, function.entry) == OPAL_SUCCESS;
    });
}

}  // namespace openib::patches
