#pragma once

#include <algorithm>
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

// Some contiguous bytes of a transfer.
struct Piece {
    // Starts the transfer's count.
    static Piece all_of(Transfer& transfer) {
        transfer.failed = false;
        transfer.unfinished = transfer.size;
        return {&transfer, 0, transfer.size};
    }
    // Takes up to `most` bytes off its start.
    Piece cut(size_t most) {
        const Piece first{transfer, offset, std::min(size, most), tries};
        offset += first.size;
        size -= first.size;
        return first;
    }
    // Takes its bytes off the transfer's count. True if they were the last.
    bool count(bool failed) const {
        transfer->failed = transfer->failed || failed;
        return (transfer->unfinished -= size) == 0;
    }
    void account(bool failed, Mailbox& mailbox) const {
        if (count(failed)) finish(*transfer, transfer->failed, mailbox);
    }
    std::byte* local() const { return static_cast<std::byte*>(transfer->local) + offset; }

    Transfer* transfer;
    size_t offset;
    size_t size;
    uint32_t tries = 0;  // links in a row that failed with it before carrying anything
};

// A piece that goes as a transfer of its own, so that it can have another region or key.
struct Part : Transfer {
    explicit Part(const Piece& of_whole) : piece(of_whole) {
        op = piece.transfer->op;
        local = piece.local();
        region = piece.transfer->region;
        size = piece.size;
        remote_address = piece.transfer->remote_address + piece.offset;
        key = piece.transfer->key;
    }

    const Piece piece;
};

inline void finish_atomic(Transfer& transfer, uint64_t result, Mailbox& mailbox) {
    std::memcpy(transfer.local, &result, sizeof result);
    finish(transfer, false, mailbox);
}

}  // namespace openib
