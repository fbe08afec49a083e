// The MTL's messages. docs/mtl.md is the specification.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

namespace openib::match {

// A message's tag on whatever carries it.
enum class Kind : uint8_t {
    kEager = 0xf0,  // Envelope, data
    kSynchronous,   // SynchronousHeader, data
    kOffer,         // Offer, then what kExtent holds
    kExtent,        // ExtentHeader, key
    kPull,          // Pull
    kData,          // data
    kDone,          // a ticket
    kCredit,        // a count of bytes, in 64 bits
    kAlias,         // Alias
};
inline constexpr auto kFirstKind = static_cast<uint8_t>(Kind::kEager);
inline constexpr auto kLastKind = static_cast<uint8_t>(Kind::kAlias);

inline constexpr int32_t kAnySource = -1;
inline constexpr int32_t kAnyTag = -1;  // matches no negative tag

// What a message is matched by. With wildcards, it is also what a receive asks for.
struct Envelope {
    uint32_t context;
    int32_t source;
    int32_t tag;

    bool operator==(const Envelope&) const = default;
};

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

// Names a send that waits for the receiver. It indexes a table of the sender's.
using Ticket = uint32_t;

struct SynchronousHeader {
    Envelope envelope;
    Ticket ticket;
};

struct Offer {
    Envelope envelope;
    Ticket ticket;
    uint64_t size;
    uint64_t wants_credit;  // 1 if it would have been eager but for the budget
};

// The next part of an offered message that may be read. A size of 0 says that no more may.
struct ExtentHeader {
    uint64_t address;
    uint64_t size;
};
inline constexpr size_t kMaxKeySize = 64;

struct Pull {
    uint64_t ticket;
    uint64_t from;
    uint64_t until;
};

// What an eager message counts against the sender's credit, beyond its data.
inline constexpr size_t kEagerOverhead = 160;

}  // namespace openib::match
