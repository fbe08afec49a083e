// The MTL's messages. docs/mtl.md is the specification.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

#include "btl_openib/base/bytes.h"
#include "btl_openib/base/limits.h"
#include "btl_openib/memory/loans.h"

namespace openib::match {

// A message's tag on whatever carries it.
enum class Opcode : uint8_t {
    kEager = 0xf0,  // Envelope, data
    kSynchronous,   // SynchronousHeader, data
    kReadyToSend,   // ReadyToSend, then what kExtent holds or the first of the data
    kExtent,        // Loan, key: the next part that may be read. A refusal ends them.
    kClearToSend,   // ClearToSend
    kData,          // data
    kFin,           // SendId, or Fin
    kCredit,        // a signed count of bytes, in 64 bits
    kAlias,         // Alias
    kCancel,        // Cancel
    kCancelled,     // the Cancel that it answers
};
static_assert(static_cast<uint8_t>(Opcode::kCredit) == kDispensableTag);
static_assert(static_cast<uint8_t>(Opcode::kCancel) == kCancelTag);
inline constexpr auto kFirstOpcode = static_cast<uint8_t>(Opcode::kEager);
inline constexpr auto kLastOpcode = static_cast<uint8_t>(Opcode::kCancelled);

inline constexpr int32_t kAnySource = -1;
inline constexpr int32_t kAnyTag = -1;  // matches no negative tag

// What a message is matched by. With wildcards, it is also what a receive asks for.
struct Envelope {
    uint32_t context;
    int32_t source;
    int32_t tag;

    bool operator==(const Envelope&) const = default;
};

// The part of an envelope that all of a communicator's sends share.
struct Origin {
    uint32_t context;
    int32_t source;
};

constexpr size_t eager_size(size_t data_size) { return sizeof(Envelope) + data_size; }

// Writes the eager_size() bytes of a kEager message with contiguous data.
[[gnu::always_inline]] inline void write_eager(std::byte* to, const Origin& origin, int32_t tag,
                                               ByteView data) {
    static_assert(offsetof(Origin, source) == offsetof(Envelope, source) &&
                  sizeof origin == offsetof(Envelope, tag));
    std::memcpy(to, &origin, sizeof origin);
    std::memcpy(to + sizeof origin, &tag, sizeof tag);
    copy_short(to + sizeof(Envelope), data.data(), data.size());
}

// Contexts up to here have the same number in every process.
inline constexpr uint32_t kMaxCommonContext = (1U << 30) - 1;
// The others have only a name in common. A process numbers them from kFirstNamedContext, and sets
// kAliasBit when it sends such a number, so that it cannot be taken for one of the receiver's.
inline constexpr uint32_t kFirstNamedContext = kMaxCommonContext + 1;
inline constexpr uint32_t kAliasBit = 1U << 31;

struct ContextName {
    uint64_t high;
    uint64_t low;

    auto operator<=>(const ContextName&) const = default;
};

struct Alias {
    ContextName name;
    uint64_t context;
};

// Names a send that waits for the receiver. It is also the number of its extents' loan.
using SendId = uint32_t;

struct SynchronousHeader {
    Envelope envelope;
    SendId id;
};

struct ReadyToSend {
    static constexpr uint64_t kLacksCredit = 1;  // it would have been eager otherwise
    static constexpr uint64_t kMayBuffer = 2;    // the send may end before it is matched
    static constexpr uint64_t kHasHead = 4;      // no part may be read, and the first follows

    Envelope envelope;
    SendId id;
    uint64_t size;
    uint64_t flags;
};

inline constexpr size_t kMaxKeySize = 64;

// In ClearToSend and Fin: the receiver has been inside MPI for its recent large messages.
inline constexpr uint32_t kReceiverPolls = 1;

struct Fin {
    SendId id;
    uint32_t flags;
};

struct ClearToSend {
    static constexpr uint32_t kEnds = 2;  // the send ends with its last kData, and no kFin follows
    static constexpr uint32_t kMore =
        4;  // the next one goes on from `until`, which no kData passes

    SendId id;
    uint32_t flags;
    uint64_t from;
    uint64_t until;
};

struct Cancel {
    uint64_t id;
    uint64_t ticket;  // tells the send from a later one with the same id
};

// What an eager message counts against the sender's credit, beyond its data.
inline constexpr size_t kEagerOverhead = 160;

}  // namespace openib::match
