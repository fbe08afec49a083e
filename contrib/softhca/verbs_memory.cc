// Verbs for protection domains and memory regions.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "contrib/softhca/objects.h"

// The header hides the exported functions behind macros of the same names.
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace softhca {
namespace {

struct Pages {
    uintptr_t start;
    uint64_t bytes;
};

Pages pages_of(const void* address, size_t length) {
    const uintptr_t mask = getpagesize() - 1;
    const auto first = reinterpret_cast<uintptr_t>(address);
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

// Like the kernel, this charges every registration in full, however they overlap.
void charge(Context& context, uint64_t bytes) {
    const DeviceProfile& device = context.profile();
    require(context.usage.regions < std::min<int>(device.attr.max_mr, kMaxRegions), ENOMEM);
    require(bytes <= device.max_registered_bytes - context.usage.registered_bytes, ENOMEM);
    rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
    if (geteuid() != 0 || device.memlock_binds_root) getrlimit(RLIMIT_MEMLOCK, &limit);
    if ((process().pinned_bytes += bytes) > limit.rlim_cur) {
        process().pinned_bytes -= bytes;
        throw Failure(limit.rlim_cur == 0 ? EPERM : ENOMEM);
    }
    context.usage.registered_bytes += bytes;
    ++context.usage.regions;

    count(Counter::kRegistrations);
    count(Counter::kLiveMrs);
    const int64_t now = count(Counter::kRegisteredBytes, static_cast<int64_t>(bytes));
    std::atomic<int64_t>& peak = process_counters[Counter::kPeakRegisteredBytes];
    for (int64_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) continue;
}

void refund(Context& context, uint64_t bytes) {
    process().pinned_bytes -= bytes;
    context.usage.registered_bytes -= bytes;
    --context.usage.regions;
    count(Counter::kLiveMrs, -1);
    count(Counter::kRegisteredBytes, -static_cast<int64_t>(bytes));
}

// Call after charge(). A serial number in the upper half makes the keys of old regions invalid.
uint32_t next_key(Context::Usage& usage) {
    uint32_t index = usage.regions - 1;
    if (!usage.free_regions.empty()) {
        index = usage.free_regions.back();
        usage.free_regions.pop_back();
    }
    return (++usage.key_serial % 0x7ffe + 1) * kMaxRegions + index;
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
        const Pages pages = pages_of(addr, length);
        fault_in(pages, access);
        const std::lock_guard guard(owner.mutex);
        owner.check_usable(FaultKind::kFailRegister);
        charge(owner, pages.bytes);
        const uint32_t key = next_key(owner.usage);
        ++ProtectionDomain::of(pd).users;
        const std::lock_guard fence(owner.node().inbound);
        owner.node().regions.get()[key % kMaxRegions] = {
            key, pd->handle, access, reinterpret_cast<uintptr_t>(addr), iova, length};
        return new ibv_mr{pd->context, pd, addr, length, key, key, key ^ kRemoteKeyBit};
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
        refund(owner, pages_of(mr->addr, mr->length).bytes);
        --ProtectionDomain::of(mr->pd).users;
        delete mr;
    });
}

// No page is really pinned, so fork() needs no care.
int ibv_fork_init() { return 0; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

}  // extern "C"
