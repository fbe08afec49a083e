#include "btl_openib/memory/budget.h"

#include <fmt/format.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "btl_openib/verbs/device.h"

namespace openib {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
// Lets a power of two of data travel with the upper layer's header in one buffer.
constexpr uint32_t kUpperHeaderRoom = 112;
constexpr uint32_t kLinksBesideDatagrams = 64;
constexpr uint32_t kLinksWithoutDatagrams = 256;
// The two ends of the link to ourselves, which is not counted against the cap.
constexpr uint32_t kSelfQueuePairs = 2;
// Shared receives beyond the least of each link, for the links that are busy.
constexpr size_t kReceivesToLend = 512;
constexpr uint32_t kHandshakeDatagram = 256;

constexpr const char* kRaiseMemlock =
    "Raise it where the ranks start: `ulimit -l unlimited`, memlock in /etc/security/limits.conf, "
    "or, for a daemon started by systemd (which ignores limits.conf), LimitMEMLOCK=infinity in its "
    "unit";

// The kernel honours CAP_IPC_LOCK only in the first user namespace, whose inode number is fixed.
bool may_lock_any_amount() {
    constexpr ino_t kFirstUserNamespace = 0xeffffffd;
    struct stat own {};
    if (stat("/proc/self/ns/user", &own) == 0 && own.st_ino != kFirstUserNamespace) return false;
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
    return syscall(SYS_capget, &header, sets.data()) == 0 &&
           (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

size_t physical_memory() { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_size(); }

size_t whole_pages(size_t bytes) { return (bytes + page_size() - 1) & ~(page_size() - 1); }

void require(size_t need, size_t pinnable, std::string_view reason) {
    if (pinnable >= need) return;
    throw Error(fmt::format("the locked-memory limit is {} KiB, and {} needs at least {} KiB. {}",
                            pinnable >> 10, reason, need >> 10, kRaiseMemlock));
}

uint32_t within(size_t value, size_t least, size_t most) {
    return static_cast<uint32_t>(std::max(std::min(value, most), least));
}

// In 32nds of each adapter's share: the application's buffers 16, links with their receives 9,
// the three send pools 3, rings and mirrors 2, and datagrams 2.
class Planner {
public:
    Planner(const Config& config, const Circumstances& given)
        : config_(config), given_(given), share_(given.pinnable / given.devices) {}

    MemoryBudget plan() {
        plan_links();
        plan_shared_receives();
        plan_datagrams();
        budget_.bytes_per_send_pool = std::min(part(1), 32 * kMiB);
        budget_.ring_bytes = part(1);

        const size_t regions = std::max(given_.max_regions / given_.local_size, 1U);
        budget_.cache.keep_idle = config_.cache_registrations;
        budget_.cache.total_bytes = share_ - std::min(part(16), 512 * kMiB);
        budget_.cache.idle_bytes =
            config_.max_cached_bytes ? config_.max_cached_bytes : physical_memory() / 4;
        budget_.cache.regions = regions - std::min<size_t>(regions / 2, 1024);
        return budget_;
    }

private:
    size_t part(size_t thirty_seconds) const { return share_ / 32 * thirty_seconds; }
    size_t peers() const { return std::max(given_.job_size, 2U) - 1; }
    size_t buffer_bytes() const { return budget_.receive_payload + 80; }

    size_t bytes_per_link() const {
        const size_t receives =
            given_.shared_receives ? kLeastReceives * given_.devices : budget_.receives_per_link;
        // Completion queues are rounded up too, which can double them.
        return send_queue_bytes(budget_.send_depth, given_.max_inline) + receives * buffer_bytes() +
               size_t{128} * (budget_.send_depth + receives);
    }

    // A sixth of the links' part is kept for receives to lend.
    size_t affordable_links() const { return part(9) / 6 * 5 / bytes_per_link(); }

    size_t allowed_links() const {
        const bool datagrams = given_.datagrams && config_.use_datagrams.value_or(true);
        const size_t wanted = config_.max_links != 0 ? config_.max_links
                              : datagrams            ? kLinksBesideDatagrams
                                                     : kLinksWithoutDatagrams;
        const size_t ours = given_.max_queue_pairs / given_.local_size;
        return std::min(wanted, ours - std::min(ours, given_.ports + kSelfQueuePairs));
    }

    // Queues get shallower as the links get more, and then, if need be, until enough links fit.
    void plan_links() {
        const ReceiveLayout& layout = given_.receives;
        const size_t allowed = allowed_links();
        const size_t likely = std::min(allowed, peers() * std::min(given_.ports, kMaxRails));
        const auto shrink = [&](uint32_t& value, uint32_t least, size_t links) {
            while (value / 2 >= least && affordable_links() < std::min(likely, links)) value /= 2;
        };
        // Just under a power of two, to which providers round up after adding spare entries.
        budget_.send_depth = likely <= 16 ? 240 : likely <= 32 ? 120 : 56;
        if (config_.queue_pair.send_depth != 0) budget_.send_depth = config_.queue_pair.send_depth;
        const bool counted = layout.count != 0 && !layout.shared;
        budget_.receives_per_link = counted ? within(layout.count, kLeastReceives, 1024) : 16;
        budget_.receive_payload = layout.payload_size;
        if (layout.payload_size == 0) {
            const bool modest = share_ < 64 * kMiB && (!given_.shared_receives || likely > 8);
            budget_.receive_payload = (share_ < 2 * kMiB ? 1024
                                       : modest          ? 4096
                                                         : 16384) +
                                      kUpperHeaderRoom;
        }
        require(size_t{kLeastReceives} * 4 * budget_.receive_payload * given_.devices,
                given_.pinnable, "this btl_openib_receive_queues");
        shrink(budget_.send_depth, 28, SIZE_MAX);
        shrink(budget_.receives_per_link, kLeastReceives, SIZE_MAX);
        shrink(budget_.send_depth, 7, 8);
        budget_.link_cap = within(affordable_links(), kFewestLinks, allowed);
        budget_.likely_links = within(likely, 1, budget_.link_cap);
    }

    void plan_shared_receives() {
        const ReceiveLayout& layout = given_.receives;
        const size_t left = part(9) - std::min(part(9), budget_.likely_links * bytes_per_link());
        const size_t to_lend = std::min(left / given_.devices / buffer_bytes(), kReceivesToLend);
        const size_t most = size_t{budget_.link_cap} * kLeastReceives + to_lend;
        const size_t affordable =
            size_t{budget_.likely_links} * kLeastReceives + left / given_.devices / buffer_bytes();
        const bool counted = layout.count != 0 && layout.shared;
        budget_.shared_receives_at_most =
            counted ? within(layout.count, kLeastReceives, affordable) : most;
        const size_t first = !config_.grow_shared_receives ? SIZE_MAX
                             : layout.initial_count != 0   ? layout.initial_count
                                                           : 32;
        budget_.shared_receives_at_first = within(
            first, kLeastReceives, std::min<size_t>(budget_.shared_receives_at_most, affordable));
    }

    // With no memlock limit, it is a 64th of the host's memory that bounds them.
    size_t most_datagram_receives(size_t size) const {
        const size_t bytes = physical_memory() / 64 / given_.local_size / given_.ports;
        return within(bytes / size, 1024, 4096);
    }

    void plan_datagrams() {
        const size_t room = part(2) / given_.ports;
        size_t receives = config_.carriers.datagram_receives;
        size_t size = kHandshakeDatagram;
        if (given_.datagrams && config_.use_datagrams.value_or(peers() > budget_.link_cap)) {
            // A datagram's fragment must fit a link's receive, for when the peer gets a link.
            size = std::min(given_.mtu_bytes, std::bit_floor(budget_.receive_payload));
            while (size > kHandshakeDatagram && room / size < 96) size /= 2;
            budget_.datagram_size = size;
            receives =
                std::max<size_t>(receives, std::min(2 * peers(), most_datagram_receives(size)));
        }
        // Each also has an entry in a work queue and in the completion queue.
        const size_t each = size + 40 + 128;
        const size_t affordable = room / each;
        budget_.datagram_sends = within(affordable / 4, 4, budget_.datagram_size != 0 ? 120 : 28);
        budget_.datagram_receives =
            within(receives, 1, std::max<size_t>(affordable - affordable / 4, 4));
        const size_t with_inline = (budget_.datagram_sends + budget_.datagram_receives) * each +
                                   send_queue_bytes(budget_.datagram_sends, kDatagramInline);
        budget_.inline_datagrams = budget_.datagram_size != 0 && with_inline <= room;
        budget_.local_size = given_.local_size;
    }

    const Config& config_;
    const Circumstances& given_;
    const size_t share_;  // the kernel charges a page once for each adapter that has it registered
    MemoryBudget budget_;
};

}  // namespace

size_t pinnable_bytes() {
    rlimit limit{};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    const rlimit raised{limit.rlim_max, limit.rlim_max};
    if (setrlimit(RLIMIT_MEMLOCK, &raised) == 0) limit = raised;
    return limit.rlim_cur == RLIM_INFINITY || may_lock_any_amount() ? SIZE_MAX : limit.rlim_cur;
}

MemoryBudget plan_memory(const Config& config, const Circumstances& given) {
    require(kLeastPinnableBytes * given.devices, given.pinnable, "openib");
    if (config.require_pinnable_memory) {
        require(physical_memory() / 4 * 3, given.pinnable, "btl_openib_abort_not_enough_reg_mem");
    }
    return Planner(config, given).plan();
}

size_t send_queue_bytes(uint32_t depth, uint32_t max_inline) {
    constexpr uint32_t kRequestOverhead = 208;
    constexpr uint32_t kSpareBytes = 2048;
    const uint32_t stride = std::bit_ceil(kRequestOverhead + max_inline);
    return whole_pages(size_t{std::bit_ceil(depth + kSpareBytes / stride + 1)} * stride);
}

size_t receive_queue_bytes(uint32_t depth) {
    return depth == 0 ? 0 : whole_pages(size_t{std::bit_ceil(depth + 1)} * 32);
}

size_t completion_queue_bytes(uint32_t depth) {
    return whole_pages(size_t{std::bit_ceil(depth + 1)} * 64);
}

std::string explain_refusal(Resource resource, int code) {
    constexpr std::array kNames = {"queue pair", "completion queue", "memory region"};
    const char* name = kNames.at(static_cast<size_t>(resource));
    const std::string refusal =
        fmt::format("a {} was refused ({})", name, std::generic_category().message(code));
    if (code == EACCES || code == EPERM) {
        return refusal +
               ": the kernel takes no verbs from a process that has changed its user or group "
               "since MPI_Init. Change them before it";
    }
    const std::string adapter = fmt::format(
        "the adapter has no more {}s, which all ranks of the host share. Run fewer ranks a host{}",
        name, resource == Resource::kQueuePair ? ", or lower btl_openib_max_links" : "");
    const size_t pinnable = pinnable_bytes();
    if (pinnable == SIZE_MAX) return fmt::format("{}: {}", refusal, adapter);
    return fmt::format("{}: the locked-memory limit of {} KiB is used up. {}. Otherwise {}",
                       refusal, pinnable >> 10, kRaiseMemlock, adapter);
}

}  // namespace openib
