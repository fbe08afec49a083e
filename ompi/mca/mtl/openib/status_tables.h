#pragma once

#include <atomic>

#include "btl_openib/match/protocol.h"
#include "btl_openib/status/board.h"
#include "opal/mca/common/openib/compat.h"

namespace openib::match {

// While it lives, openib_top knows that the rank cannot go on without this send or receive.
template <class Request>
class BlockedOn {
public:
    explicit BlockedOn(const Request& request) {
        if (!calls_can_overlap()) current.store(&request, std::memory_order_relaxed);
    }
    BlockedOn(const BlockedOn&) = delete;
    BlockedOn& operator=(const BlockedOn&) = delete;
    ~BlockedOn() {
        if (!calls_can_overlap()) current.store(nullptr, std::memory_order_relaxed);
    }

    static inline std::atomic<const Request*> current{nullptr};
};

// What openib_top shows of the MTL: posted receives, unexpected messages and waiting sends.
status::Entries status_of(const Protocol& protocol);

}  // namespace openib::match
