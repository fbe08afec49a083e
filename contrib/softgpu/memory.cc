#include "contrib/softgpu/memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace softgpu {
namespace {

constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// By system call, because an MPI library's memory hooks never hear of a GPU's frees.
long map_unseen(uintptr_t address, size_t size, int protection, int flags, int fd) {
    return syscall(SYS_mmap, address, size, protection, flags, fd, 0L);
}

}  // namespace

Memory::Memory() : range_(map_unseen(0, kRangeSize, PROT_NONE, kUnbacked, -1)) {
    if (range_ == UINTPTR_MAX)
        throw std::system_error(errno, std::generic_category(), "reserving 32 GiB of addresses");
}

size_t Memory::whole_pages(size_t size) {
    const size_t mask = getpagesize() - 1;
    return (size + mask) & ~mask;
}

void* Memory::allocate(size_t size, bool managed) {
    if (size == 0 || size > kRangeSize) return nullptr;
    const size_t span = whole_pages(size);
    const size_t gap = getpagesize();
    uintptr_t begin = range_;
    for (const auto& [start, other] : allocations_) {
        if (start - begin >= span + gap) break;
        begin = start + whole_pages(other.size) + gap;
    }
    if (begin + span > range_ + kRangeSize) return nullptr;

    const int fd = memfd_create("softgpu", MFD_CLOEXEC);
    if (fd < 0) return nullptr;
    const long contents = ftruncate(fd, static_cast<off_t>(span)) != 0
                              ? -1
                              : map_unseen(managed ? begin : 0, span, PROT_READ | PROT_WRITE,
                                           MAP_SHARED | (managed ? MAP_FIXED : 0), fd);
    if (contents == -1) {
        close(fd);
        return nullptr;
    }
    allocations_[begin] = {begin,   size, ++last_id_,
                           managed, fd,   reinterpret_cast<std::byte*>(contents)};
    return reinterpret_cast<void*>(begin);
}

bool Memory::release(const void* address) {
    const auto node = allocations_.extract(reinterpret_cast<uintptr_t>(address));
    if (!node) return false;
    const Allocation& gone = node.mapped();
    if (gone.managed) {
        map_unseen(gone.begin, whole_pages(gone.size), PROT_NONE, kUnbacked | MAP_FIXED, -1);
    } else {
        syscall(SYS_munmap, gone.contents, whole_pages(gone.size));
    }
    close(gone.fd);
    return true;
}

const Memory::Allocation* Memory::find(const void* address) const {
    const auto place = reinterpret_cast<uintptr_t>(address);
    const auto after = allocations_.upper_bound(place);
    if (after == allocations_.begin()) return nullptr;
    const Allocation& allocation = std::prev(after)->second;
    return place - allocation.begin < allocation.size ? &allocation : nullptr;
}

void* Memory::resolve(const void* address, size_t size) const {
    if (!in_range(address)) return const_cast<void*>(address);
    const Allocation* allocation = find(address);
    if (!allocation) return nullptr;
    const size_t offset = reinterpret_cast<uintptr_t>(address) - allocation->begin;
    return size <= allocation->size - offset ? allocation->contents + offset : nullptr;
}

}  // namespace softgpu
