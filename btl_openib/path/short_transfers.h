// Short puts and gets have no Transfer and no completion. Their caller reads a count instead.
#pragma once

#include <atomic>

#include "btl_openib/path/transfer.h"

namespace openib {

class Link;

// One caller's short puts and gets on one region of a peer, numbered from 1. It must outlive them.
// The caller starts them one at a time, and may read the rest without the data lock.
class ShortTransfers {
public:
    static constexpr size_t kLargest = 64;

    explicit ShortTransfers(const RemoteKey& key) : key_(key) {}

    uint64_t started() const { return started_; }
    // All up to this number are visible at the peer or have their data, or have failed.
    uint64_t finished() const { return finished_.load(std::memory_order_acquire); }
    bool idle() const { return finished() == started_; }
    // Some have failed since the last call of take_failure(), because the peer is lost.
    bool has_failed() const { return failed_.load(std::memory_order_relaxed); }
    bool take_failure() { return has_failed() && failed_.exchange(false); }

private:
    friend class Lane;

    const RemoteKey& key_;
    uint64_t started_ = 0;
    std::atomic<uint64_t> finished_{0};
    std::atomic<bool> failed_{false};
    // All that are under way are on this link, so they finish in order. Null once it has failed.
    const Link* link_ = nullptr;
    uint32_t reissued_ = 0;  // under way again since the link failed; they finish in any order
};

}  // namespace openib
