#include "btl_openib/memory/userfault.h"

#include <fmt/format.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "btl_openib/base/error.h"
#include "btl_openib/memory/pages.h"

namespace openib {
namespace {

// These are from Linux 5.7 to 5.13, whose headers the build may lack.
constexpr int kUserModeOnly = 1;
constexpr uint64_t kWriteProtectMode = 2;
struct ContinueRequest {
    uffdio_range range;
    uint64_t mode;
    int64_t mapped;
};
constexpr unsigned long kContinue = _IOWR(UFFDIO, 7, ContinueRequest);

constexpr const char* kOldKernel =
    "this kernel's userfaultfd cannot watch memory, which needs Linux 5.13 (6.10 on AArch64)";

int open_userfault() {
    // Valgrind runs one thread at a time, and would not let ours read the event of an munmap.
    const char* preloaded = std::getenv("LD_PRELOAD");
    if (preloaded && std::strstr(preloaded, "/vgpreload_core"))
        throw Error("userfaultfd cannot be used under Valgrind");
    // Without faults in the kernel, it needs no privilege.
    const long fd = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | kUserModeOnly);
    if (fd >= 0) return static_cast<int>(fd);
    if (errno == EINVAL) throw Error(kOldKernel);
    throw Error(fmt::format(
        "the system call userfaultfd is refused ({}); allow it in the container's seccomp profile",
        std::strerror(errno)));
}

}  // namespace

Userfault::Userfault() : Descriptor(open_userfault(), "userfaultfd") {
    uffdio_api wanted{
        UFFD_API, UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP,
        0};
    if (ioctl(fd(), UFFDIO_API, &wanted) != 0 || !passes_self_test()) throw Error(kOldKernel);
}

bool Userfault::passes_self_test() const {
    using enum MemoryEvents::Verdict;
    const Pages page(1);
    const auto begin = reinterpret_cast<uintptr_t>(page.data());
    const AddressRange range{begin, begin + page.size()};
    if (probe(range) != kLost || !watch(range)) return false;
    const bool seen = probe(range) == kWatched;
    unwatch(range);
    return seen;
}

bool Userfault::watch(AddressRange range) const {
    uffdio_register request{{range.begin, range.size()}, kWriteProtectMode, 0};
    return ioctl(fd(), UFFDIO_REGISTER, &request) == 0;
}

void Userfault::unwatch(AddressRange range) const {
    uffdio_range request{range.begin, range.size()};
    ioctl(fd(), UFFDIO_UNREGISTER, &request);
}

// UFFDIO_CONTINUE is for shared memory. On anonymous memory it does nothing and gives EINVAL, or
// EFAULT for huge pages, but only after it has found no release under way, and the range in one
// watched mapping.
MemoryEvents::Verdict Userfault::probe(AddressRange range) const {
    using enum MemoryEvents::Verdict;
    ContinueRequest request{{range.begin, range.size()}, 0, 0};
    if (ioctl(fd(), kContinue, &request) == 0) return kLost;
    return errno == EINVAL || errno == EFAULT ? kWatched : errno == EAGAIN ? kUnsure : kLost;
}

bool Userfault::read_events(ReleaseLog& log) const {
    std::array<uffd_msg, 16> events{};
    const long bytes = std::max(syscall(SYS_read, fd(), events.data(), sizeof events), 0L);
    bool discard = false;
    for (const uffd_msg& event : std::span(events).first(bytes / sizeof(uffd_msg))) {
        if (event.event == UFFD_EVENT_REMAP) {
            log.mark(event.arg.remap.from, event.arg.remap.len);
            log.mark(event.arg.remap.to, event.arg.remap.len);
        } else {
            log.mark(event.arg.remove.start, event.arg.remove.end - event.arg.remove.start);
        }
        discard = discard || event.event == UFFD_EVENT_REMOVE;
    }
    return discard;
}

}  // namespace openib
