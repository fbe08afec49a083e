#include "btl_openib/memory/budget.h"

#include <fmt/format.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "btl_openib/base/error.h"

namespace openib {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
// Lets a power of two of data travel with the upper layer's header in one buffer.
constexpr uint32_t kUpperHeaderRoom = 112;

bool may_lock_any_amount() {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
    return syscall(SYS_capget, &header, sets.data()) == 0 &&
           (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

size_t physical_memory() { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_size(); }

void require(size_t need, size_t pinnable, std::string_view reason) {
    if (pinnable >= need) return;
    throw Error(fmt::format(
        "the locked-memory limit is {} KiB, and {} needs at least {} KiB. Raise it where the ranks "
        "start: `ulimit -l unlimited`, memlock in /etc/security/limits.conf, or, for a daemon "
        "started by systemd (which ignores limits.conf), LimitMEMLOCK=infinity in its unit",
        pinnable >> 10, reason, need >> 10));
}

uint32_t default_receive_payload(size_t share, bool all_shared) {
    if (share < 2 * kMiB) return 1024 + kUpperHeaderRoom;
    if (share < 64 * kMiB && !all_shared) return 4096 + kUpperHeaderRoom;
    return 16384 + kUpperHeaderRoom;
}

}  // namespace

size_t pinnable_bytes() {
    rlimit limit{};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    const rlimit raised{limit.rlim_max, limit.rlim_max};
    if (setrlimit(RLIMIT_MEMLOCK, &raised) == 0) limit = raised;
    return limit.rlim_cur == RLIM_INFINITY || may_lock_any_amount() ? SIZE_MAX : limit.rlim_cur;
}

MemoryBudget plan_memory(const Config& config, const ReceiveLayout& layout, bool all_shared,
                         size_t devices, size_t pinnable) {
    require(kLeastPinnableBytes * devices, pinnable, "openib");
    if (config.require_pinnable_memory) {
        require(physical_memory() / 4 * 3, pinnable, "btl_openib_abort_not_enough_reg_mem");
    }
    // The kernel charges a page once for each adapter that it is registered with.
    const size_t share = pinnable / devices;

    MemoryBudget budget;
    budget.receive_payload =
        layout.payload_size ? layout.payload_size : default_receive_payload(share, all_shared);
    require(size_t{kLeastReceives} * 4 * budget.receive_payload * devices, pinnable,
            "this btl_openib_receive_queues");
    const auto fit = [&](size_t wanted, size_t bytes) {
        return static_cast<uint32_t>(
            std::max<size_t>(std::min(wanted, bytes / budget.receive_payload), kLeastReceives));
    };
    const bool counted = layout.count != 0;
    budget.shared_receives_at_most =
        fit(counted && layout.shared ? layout.count : 512, share / 8 / devices);
    budget.shared_receives_at_first = budget.shared_receives_at_most;
    if (config.grow_shared_receives) {
        budget.shared_receives_at_first =
            std::min(fit(layout.initial_count ? layout.initial_count : 32, share),
                     budget.shared_receives_at_most);
    }
    budget.receives_per_link =
        fit(counted && !layout.shared ? std::min(layout.count, 1024U) : 16, share / 256);
    budget.datagram_receives =
        static_cast<uint32_t>(std::min<size_t>(config.carriers.datagram_receives, share / 8192));
    budget.bytes_per_send_pool = std::min(share / 20, 32 * kMiB);
    budget.ring_bytes = share / 16;

    budget.cache.keep_idle = config.cache_registrations;
    budget.cache.total_bytes = share - std::min(share / 2, 256 * kMiB);
    budget.cache.idle_bytes =
        config.max_cached_bytes ? config.max_cached_bytes : physical_memory() / 4;
    return budget;
}

}  // namespace openib
