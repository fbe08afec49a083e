#include "contrib/softhca/pinning.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "contrib/softhca/process.h"

namespace softhca {
namespace {

// The kernel honours CAP_IPC_LOCK only in the first user namespace, which has a fixed inode.
bool in_first_user_namespace() {
    constexpr ino_t kFirst = 0xeffffffd;
    struct stat status {};
    return stat("/proc/self/ns/user", &status) != 0 || status.st_ino == kFirst;
}

}  // namespace

PinAccount::PinAccount(const DeviceProfile& device)
    : device_(device),
      root_is_exempt_(!device.memlock_binds_root &&
                      (process().any_root_is_exempt || in_first_user_namespace())) {}

PinAccount::~PinAccount() { process().pinned_bytes -= region_bytes_ + queue_bytes_; }

uint64_t PinAccount::limit() const {
    rlimit memlock{RLIM_INFINITY, RLIM_INFINITY};
    if (!root_is_exempt_ || geteuid() != 0) getrlimit(RLIMIT_MEMLOCK, &memlock);
    return memlock.rlim_cur;
}

void PinAccount::charge(Pinned kind, uint64_t bytes) {
    if (bytes == 0) return;
    require(kind == Pinned::kQueue || bytes <= device_.max_registered_bytes - region_bytes_,
            ENOMEM);
    const uint64_t most = limit();
    uint64_t before = process().pinned_bytes;
    do {
        const uint64_t held = device_.memlock_per_context ? region_bytes_ + queue_bytes_ : before;
        require(held + bytes <= most, most == 0 ? EPERM : ENOMEM);
    } while (!process().pinned_bytes.compare_exchange_weak(before, before + bytes));
    raise_peak(Counter::kPeakPinnedBytes, static_cast<int64_t>(before + bytes));
    const auto amount = static_cast<int64_t>(bytes);
    if (kind == Pinned::kQueue) {
        queue_bytes_ += bytes;
        count(Counter::kPinnedQueueBytes, amount);
    } else {
        region_bytes_ += bytes;
        raise_peak(Counter::kPeakRegisteredBytes, count(Counter::kRegisteredBytes, amount));
    }
}

void PinAccount::refund(Pinned kind, uint64_t bytes) {
    const bool queue = kind == Pinned::kQueue;
    process().pinned_bytes -= bytes;
    (queue ? queue_bytes_ : region_bytes_) -= bytes;
    count(queue ? Counter::kPinnedQueueBytes : Counter::kRegisteredBytes,
          -static_cast<int64_t>(bytes));
}

Pin::Pin(PinAccount& account, Pinned kind, uint64_t bytes)
    : account_(&account), kind_(kind), bytes_(bytes) {
    account.charge(kind, bytes);
}

Pin::~Pin() {
    if (account_ != nullptr) account_->refund(kind_, bytes_);
}

Pin& Pin::operator=(Pin&& other) noexcept {
    std::swap(account_, other.account_);
    std::swap(kind_, other.kind_);
    std::swap(bytes_, other.bytes_);
    return *this;
}

}  // namespace softhca
