#include "contrib/softgpu/memory.h"

#include <fcntl.h>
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

Memory::Memory(size_t capacity)
    : capacity_(capacity != 0 ? capacity : SIZE_MAX),
      range_(map_unseen(0, kRangeSize, PROT_NONE, kUnbacked, -1)) {
    if (range_ == UINTPTR_MAX)
        throw std::system_error(errno, std::generic_category(), "reserving 32 GiB of addresses");
}

size_t Memory::whole_pages(size_t size) {
    const size_t mask = getpagesize() - 1;
    return (size + mask) & ~mask;
}

void* Memory::allocate(size_t size, Kind kind) {
    if (size == 0 || size > kRangeSize) return nullptr;
    const size_t span = whole_pages(size);
    const size_t gap = getpagesize();
    uintptr_t begin = range_;
    for (const auto& [start, other] : allocations_) {
        if (start - begin >= span + gap) break;
        begin = start + whole_pages(other.size) + gap;
    }
    if (begin + span > range_ + kRangeSize) return nullptr;

    Allocation allocation{begin, size, ++last_id_, kind, -1, nullptr};
    if (!back(allocation)) return nullptr;
    allocations_[begin] = allocation;
    return reinterpret_cast<void*>(begin);
}

bool Memory::release(const void* address) {
    const auto node = allocations_.extract(reinterpret_cast<uintptr_t>(address));
    if (node) give_up_pages(node.mapped());
    return !node.empty();
}

bool Memory::remap(const void* address) {
    const auto found = allocations_.find(reinterpret_cast<uintptr_t>(address));
    if (found == allocations_.end() || found->second.kind != Kind::kMapped) return false;
    const Allocation before = found->second;
    if (!back(found->second)) return false;
    give_up_pages(before);
    return true;
}

// Sets `fd` and `contents`.
bool Memory::back(Allocation& allocation) {
    const size_t span = whole_pages(allocation.size);
    const bool managed = allocation.kind == Kind::kManaged;
    reclaim();
    if (span > capacity_ - used_) return false;
    const int fd = memfd_create("softgpu", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0) return false;
    const long contents =
        ftruncate(fd, static_cast<off_t>(span)) != 0
            ? -1
            : map_unseen(managed ? allocation.begin : 0, span, PROT_READ | PROT_WRITE,
                         MAP_SHARED | (managed ? MAP_FIXED : 0), fd);
    if (contents == -1) {
        close(fd);
        return false;
    }
    used_ += span;
    allocation.fd = fd;
    allocation.contents = reinterpret_cast<std::byte*>(contents);
    return true;
}

void Memory::give_up_pages(const Allocation& allocation) {
    const size_t span = whole_pages(allocation.size);
    if (allocation.kind == Kind::kManaged) {
        map_unseen(allocation.begin, span, PROT_NONE, kUnbacked | MAP_FIXED, -1);
    } else {
        syscall(SYS_munmap, allocation.contents, span);
    }
    freed_[allocation.fd] = span;
    reclaim();
}

// softhca maps what it registers, and a memfd cannot be sealed while it is mapped.
void Memory::reclaim() {
    std::erase_if(freed_, [this](const auto& pages) {
        if (fcntl(pages.first, F_ADD_SEALS, F_SEAL_WRITE) != 0) return false;
        close(pages.first);
        used_ -= pages.second;
        return true;
    });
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
