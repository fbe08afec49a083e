// Verbs for protection domains and memory regions.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "contrib/softhca/objects.h"
#include "contrib/softhca/waits.h"

// The header hides the exported functions behind macros of the same names.
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace softhca {
namespace {

struct Pages {
    uintptr_t start;
    uint64_t bytes;
};

Pages pages_of(uintptr_t first, size_t length) {
    const uintptr_t mask = getpagesize() - 1;
    require(length != 0 && first + length + mask > first);
    return {first & ~mask, ((first + length + mask) & ~mask) - (first & ~mask)};
}

void check_access(unsigned access) {
    constexpr unsigned kNeedLocalWrite = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    constexpr unsigned kKnown = kNeedLocalWrite | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                                IBV_ACCESS_MW_BIND | IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
    require((access & ~kKnown) == 0, EOPNOTSUPP);
    require((access & kNeedLocalWrite) == 0 || (access & IBV_ACCESS_LOCAL_WRITE) != 0);
}

// Pinning faults pages in, for writing if the adapter may write them.
void fault_in(Pages pages, unsigned access) {
    const int advice =
        (access & IBV_ACCESS_LOCAL_WRITE) != 0 ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    require(syscall(SYS_madvise, pages.start, pages.bytes, advice) == 0, EFAULT);
}

// A serial number in the upper half makes the keys of old regions invalid.
uint32_t next_key(Context::Usage& usage) {
    uint32_t index = usage.regions++;
    if (!usage.free_regions.empty()) {
        index = usage.free_regions.back();
        usage.free_regions.pop_back();
    }
    return (++usage.key_serial % 0x7ffe + 1) * kMaxRegions + index;
}

struct MemoryRegion : ibv_mr {
    MemoryRegion() : ibv_mr{} {}
    MemoryRegion(const MemoryRegion&) = delete;
    MemoryRegion& operator=(const MemoryRegion&) = delete;
    ~MemoryRegion() {
        if (view.bytes != 0) syscall(SYS_munmap, view.start, view.bytes);
    }

    Pin pin;
    Pages view{};  // the adapter's own mapping of a dma-buf
};

// A memfd stands for the exporter. The system calls keep the view from an MPI library's hooks.
Pages map_dmabuf(int fd, uint64_t offset, size_t length, uint64_t iova) {
    struct stat status {};
    require(fstat(fd, &status) == 0, EBADF);
    const uint64_t size = status.st_size;
    require(fcntl(fd, F_GET_SEALS) >= 0 && offset <= size && length <= size - offset &&
            (offset - iova) % getpagesize() == 0);
    const Pages pages = pages_of(offset, length);
    const long view = syscall(SYS_mmap, nullptr, pages.bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                              fd, pages.start);
    require(view != -1, errno);
    return {static_cast<uintptr_t>(view), pages.bytes};
}

// `region` lacks only its key and domain.
ibv_mr* add_region(std::unique_ptr<MemoryRegion> mr, ibv_pd* pd, Region region, uint64_t pinned) {
    Context& owner = Context::of(pd->context);
    const std::lock_guard guard(owner.mutex);
    owner.check_usable(FaultKind::kFailRegister);
    require(owner.usage.regions < std::min<int>(owner.limits().max_mr, kMaxRegions), ENOMEM);
    mr->pin = Pin(owner.pins(), Pinned::kRegion, pinned);
    ++ProtectionDomain::of(pd).users;
    count(Counter::kLiveMrs);
    count(owner.device_counters(), Counter::kRegistrations);
    if (region.is_relaxed()) count(owner.device_counters(), Counter::kRelaxedRegistrations);
    if (mr->view.bytes != 0) count(owner.device_counters(), Counter::kDmabufRegistrations);

    region.key = next_key(owner.usage);
    region.domain = pd->handle;
    mr->context = pd->context;
    mr->pd = pd;
    mr->length = region.length;
    mr->handle = mr->lkey = region.key;
    mr->rkey = region.key ^ kRemoteKeyBit;
    const std::lock_guard fence(owner.node().inbound);
    owner.node().regions.get()[region.key % kMaxRegions] = region;
    return mr.release();
}

}  // namespace
}  // namespace softhca

using namespace softhca;

extern "C" {

ibv_pd* ibv_alloc_pd(ibv_context* context) {
    return object_or_null([&]() -> ibv_pd* {
        Context& owner = Context::of(context);
        const std::lock_guard guard(owner.mutex);
        owner.check_usable();
        require(owner.usage.domains < owner.limits().max_pd, ENOMEM);
        ++owner.usage.domains;
        return new ProtectionDomain{{context, ++owner.usage.last_domain}};
    });
}

int ibv_dealloc_pd(ibv_pd* pd) {
    return zero_or_errno([&] {
        Context& owner = Context::of(pd->context);
        const std::lock_guard guard(owner.mutex);
        require(ProtectionDomain::of(pd).users == 0, EBUSY);
        --owner.usage.domains;
        delete &ProtectionDomain::of(pd);
    });
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
    return object_or_null([&] {
        Context& owner = Context::of(pd->context);
        check_access(access);
        require(length <= owner.limits().max_mr_size);
        const auto address = reinterpret_cast<uintptr_t>(addr);
        const Pages pages = pages_of(address, length);
        fault_in(pages, access);
        await_registration(owner, pages.bytes / getpagesize());
        auto mr = std::make_unique<MemoryRegion>();
        mr->addr = addr;
        return add_region(std::move(mr), pd, {0, 0, access, address, iova, length}, pages.bytes);
    });
}

// The exporter pins the memory, so the memlock limit does not count it.
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                          int access) {
    return object_or_null([&] {
        const Context& owner = Context::of(pd->context);
        require(owner.profile().dmabuf != Feature::kAbsent, EOPNOTSUPP);
        check_access(access);
        require(length <= owner.limits().max_mr_size);
        auto mr = std::make_unique<MemoryRegion>();
        mr->view = map_dmabuf(fd, offset, length, iova);
        mr->addr = reinterpret_cast<void*>(offset);  // NOLINT(performance-no-int-to-ptr)
        const uint64_t address = mr->view.start + offset % getpagesize();
        // As behind an IOMMU that stops traffic between devices, every access then fails.
        const uint64_t reachable = owner.profile().dmabuf == Feature::kFails ? 0 : length;
        return add_region(std::move(mr), pd,
                          {0, 0, static_cast<uint32_t>(access), address, iova, reachable}, 0);
    });
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, size_t length, uint64_t iova, int access) {
    return ibv_reg_mr_iova2(pd, addr, length, iova, access);
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, addr, length, reinterpret_cast<uintptr_t>(addr), access);
}

int ibv_dereg_mr(ibv_mr* mr) {
    return zero_or_errno([&] {
        Context& owner = Context::of(mr->context);
        const std::lock_guard guard(owner.mutex);
        {
            const std::lock_guard fence(owner.node().inbound);
            owner.node().regions.get()[mr->handle % kMaxRegions].key = 0;
        }
        owner.usage.free_regions.push_back(mr->handle % kMaxRegions);
        --owner.usage.regions;
        count(Counter::kLiveMrs, -1);
        --ProtectionDomain::of(mr->pd).users;
        delete static_cast<MemoryRegion*>(mr);
    });
}

// No page is really pinned, so fork() needs no care.
int ibv_fork_init() { return 0; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

}  // extern "C"
