// A worker's thread domain: the lock, the work list and the receive buffers that all its links,
// queue pairs and datagram ports share.
#pragma once

#include "btl_openib/base/work_list.h"
#include "btl_openib/link/process.h"
#include "btl_openib/memory/provisioner.h"

namespace openib {

struct Domain {
    Domain(Process& process, Counters& counters, uint32_t receive_size)
        : process(process), counters(counters), receive_pool(receive_size, SIZE_MAX, kLocalWrite) {}

    DataLock lock;
    Process& process;
    Counters& counters;
    const Config& config = process.config;
    const Timeouts& timeouts = process.timeouts;
    const MemoryBudget& budget = process.budget;
    RegistrationCache& cache = process.cache;
    ControlPlane& control = process.control;
    WorkList work;
    Provisioner provisioner{cache, control, lock};
    BufferPool receive_pool;
    bool verbs_are_forbidden = false;  // see kChangedCredentials; under the data lock
};

// The two low bits of a request id. A link's receive has its buffer's address, and so 0.
inline constexpr uint64_t kSendRequest = 1;
inline constexpr uint64_t kConfirmingRequest = 3;  // a read or an atomic
inline constexpr uint64_t kDatagramRequest = 2;
inline constexpr uint64_t kRequestKinds = 3;

// Counts a queue's pinned bytes for as long as it lives.
class QueueCharge {
public:
    QueueCharge(Counters& counters, size_t bytes)
        : counters_(counters), bytes_(static_cast<int64_t>(bytes)) {
        add_atomically(counters_.queue_bytes, bytes_);
    }
    QueueCharge(const QueueCharge&) = delete;
    QueueCharge& operator=(const QueueCharge&) = delete;
    ~QueueCharge() { add_atomically(counters_.queue_bytes, -bytes_); }

private:
    Counters& counters_;
    int64_t bytes_;
};

// Makes a queue, which comes before the application's idle registrations. Throws LimitError if the
// host has no room for it, and std::system_error for any other failure.
template <class Create>
auto* create_queue(RegistrationCache& cache, Resource resource, const char* call, Create create) {
    DataLock::forbid(call);
    auto* queue = create();
    int code = errno;
    if (!queue && lacks_room(code) && cache.evict_idle()) {
        queue = create();
        code = errno;
    }
    if (!queue && (lacks_room(code) || code == EPERM))
        throw LimitError(explain_refusal(resource, code));
    errno = code;
    return created(queue, call);
}

}  // namespace openib
