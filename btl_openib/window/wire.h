// The messages of windows. docs/windows.md is the specification.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/host.h"
#include "btl_openib/base/limits.h"
#include "btl_openib/window/reduce.h"

namespace openib::window {

inline constexpr uint8_t kRequestTag = kFirstBackgroundTag;
inline constexpr uint8_t kReplyTag = kFirstBackgroundTag + 1;
inline constexpr uint8_t kNoticeTag = kFirstBackgroundTag + 2;

// Starts every message.
struct Header {
    uint64_t window;
    uint32_t rank;  // the sender's, in the window
    uint32_t word;  // a request's flags, a reply's mask of refused accesses, or a Notice
};

// A reader that has waited this long overtakes the writers that wait for other readers, because
// those readers may be waiting for it. The same goes for a rank that wants a pass.
inline constexpr Duration kLockPatience = std::chrono::milliseconds(128);

// A request's steps happen in this order: lock, accesses or query, reply, unlock.
inline constexpr uint32_t kLockShared = 1;
inline constexpr uint32_t kLockExclusive = 2;
inline constexpr uint32_t kUnlock = 4;
inline constexpr uint32_t kWantsReply = 8;
// The body is a LoanRequest. A dynamic window answers with a Grant, another with its Descriptor.
inline constexpr uint32_t kQuery = 16;
inline constexpr uint32_t kParked = 32;  // it does not queue for its lock until Notice::kResume
inline constexpr uint32_t kLockFlags = kLockShared | kLockExclusive;

// Each is followed by a 64-bit value, and has no reply.
enum class Notice : uint32_t {
    kPost = 1,
    kComplete,
    kEndLease,     // the value is the lease
    kRefusal,      // an access of a request that wanted no reply was out of range
    kOverdue,      // a reply is very late; the attempt to send this shows whether the peer is lost
    kSpareTicket,  // the value is the ticket of a neighbour that has overtaken or stepped aside
    kAskPass,      // the value of this and the next three is a Pass
    kGrantPass,
    kReturnPass,
    kPassOverdue,
    kRecallPass,    // with the next, it says how often a rank has been overdue
    kStepAside,     // park my request, if it still waits for the lock
    kSteppedAside,  // it did
    kResume,
};

enum class Pass : uint64_t {
    kNone,
    kWriter,  // for exclusive locks
    kAll,     // for MPI_Win_lock_all
};

// Followed by its runs, then by its operand, padded to a multiple of 8. A put is kReplace, and a
// get is kNoOp that fetches.
struct AccessHeader {
    static constexpr uint8_t kFetches = 0x80;

    uint8_t action;  // an Op, and kFetches
    Element element;
    uint16_t runs;     // 0: the bytes are contiguous from `address`
    uint32_t size;     // bytes of the window
    uint64_t address;  // in bytes from the window's base, which is 0 for a dynamic window

    Op op() const { return static_cast<Op>(action & ~kFetches); }
    bool fetches() const { return action & kFetches; }
};

// `count` blocks of `length` bytes, `stride` apart.
struct WireRun {
    uint64_t address;
    int64_t stride;
    uint32_t length;
    uint32_t count;
};

inline constexpr size_t kMostAccesses = 32;
inline constexpr size_t kMostAccessBytes = size_t{64} << 10;
inline constexpr size_t kMostRuns = 256;

constexpr size_t padded(size_t size) { return (size + 7) & ~size_t{7}; }

// A compare-and-swap carries the new value, then the one to compare with.
constexpr size_t operand_size(Op op, size_t size) {
    return op == Op::kNoOp ? 0 : op == Op::kCompareSwap ? 2 * size : size;
}

struct Access {
    AccessHeader header;
    const WireRun* runs;
    const std::byte* operand;
};

// The accesses of one request. They point into its bytes.
struct AccessList {
    size_t count;
    size_t fetched_bytes;
    std::array<Access, kMostAccesses> accesses;
};

// False if `body`, which is aligned to 8, is malformed. Addresses are left to Exposure.
bool decode_accesses(ByteView body, AccessList& list);

}  // namespace openib::window
