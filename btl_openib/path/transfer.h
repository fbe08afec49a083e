#pragma once

#include <cstring>

#include "btl_openib/path/mailbox.h"

namespace openib {

// A put, get or 64-bit atomic. The local bytes belong to the engine until it completes, and a put
// completes only when it is visible at the peer.
struct Transfer : Completion {
    enum class Op : uint8_t { kPut, kGet, kFetchAdd, kCompareSwap };

    bool is_atomic() const { return op >= Op::kFetchAdd; }
    // The processor must not touch the local bytes, so they can be neither inline nor copied.
    bool is_on_gpu() const { return region && region->remote.on_gpu; }
    // Memory may be registered with only some adapters.
    bool can_go_between(uint8_t local_device, uint8_t remote_device) const {
        return key.keys[remote_device] != kNoKey &&
               (!is_on_gpu() || (*region->local_keys)[local_device] != kNoKey);
    }

    Op op = Op::kPut;
    void* local = nullptr;           // for an atomic, where the old value goes
    const Region* region = nullptr;  // covers `local`; null has the bytes copied
    size_t size = 0;
    uint64_t remote_address = 0;
    RemoteKey key;
    uint64_t operand = 0;
    uint64_t compare = 0;

    // The engine's.
    size_t unfinished = 0;
    bool internal = false;  // `run` is called at once, under the engine's lock
};

inline void finish(Transfer& transfer, bool failed, Mailbox& mailbox) {
    if (transfer.internal) {
        transfer.failed = failed;
        transfer.run(transfer);
    } else {
        mailbox.post(transfer, failed);
    }
}

inline void finish_atomic(Transfer& transfer, uint64_t result, Mailbox& mailbox) {
    std::memcpy(transfer.local, &result, sizeof result);
    finish(transfer, false, mailbox);
}

}  // namespace openib
