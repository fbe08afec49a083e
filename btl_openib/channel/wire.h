// What travels on a link or as a datagram. docs/wire.md is the specification.
#pragma once

#include <xxhash.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "btl_openib/fabric/card.h"
#include "btl_openib/memory/registration.h"

namespace openib {

enum class Kind : uint8_t {
    // Numbered, and kept until acknowledged.
    kMessage = 1,
    kSegment,  // part of a message that is larger than a receive buffer
    kBatch,    // several messages that had been waiting
    // Notices: not numbered, and harmless when repeated.
    kAck,
    kGoodbye,
    // On a link only.
    kHello,
    kRingOffer,
    kRingRecall,
    kRingReturn,
    kFence,
    kFenced,
    kAtomicRequest,
    kAtomicReply,
    kPark,
    kStay,
    kCreditRecall,
    kCreditSurrender,
    kPort,
    // As a datagram only.
    kPing,
    kPong,
    kInvitation,  // to ask for a link
};

constexpr bool is_numbered(Kind kind) { return kind >= Kind::kMessage && kind <= Kind::kBatch; }

// Starts every send.
struct FragmentHeader {
    static constexpr uint8_t kWantsAck = 1;
    static constexpr uint8_t kStarved = 2;  // the sender has no credit left for data
    static constexpr uint8_t kPause = 4;    // the sender's mailbox is full

    // In `detail` of a kAck.
    static constexpr uint32_t kClosing = 1;
    static constexpr uint32_t kGap = 2;  // later fragments have come, and this one has not

    uint32_t sequence = 0;
    uint32_t ack = 0;      // all before this number has arrived
    uint16_t granted = 0;  // credits granted on this link so far
    Kind kind : 5 = Kind::kAck;
    uint8_t flags : 3 = 0;
    uint8_t tag = 0;
    // kSegment: the size of the whole message. kPark: 1 if urgent. kCreditSurrender: how many.
    // kPort: the port's index. kRingReturn: 1 if it could not be afforded. kGoodbye as a datagram:
    // 1 for an answer.
    uint32_t detail = 0;
};
static_assert(sizeof(FragmentHeader) == 16);

inline FragmentHeader header_for(Kind kind, uint32_t detail = 0) {
    FragmentHeader header;
    header.kind = kind;
    header.detail = detail;
    return header;
}

// Precedes the fragment header in a datagram. It says all that an answer needs.
struct DatagramHeader {
    uint64_t secret;        // from the receiver's card
    uint64_t reply_secret;  // from the sender's
    ProcessName from;
    Gid from_gid;
    uint16_t lid;
    uint16_t version;
    uint8_t from_port;
    AddressKind kind;
    uint8_t global;
    uint8_t mtu;  // the largest datagram for both ends
};
static_assert(sizeof(DatagramHeader) == 48);

// Precedes each message of a batch, at a multiple of 8.
struct BatchEntry {
    uint32_t size;
    uint32_t tag;
};

constexpr size_t batched_size(size_t size) {
    return sizeof(BatchEntry) + ((size + 7) & ~size_t{7});
}

struct Hello {
    uint64_t link_id;
    uint64_t probe_address;  // a word that the peer may read
    uint32_t probe_key;
    uint32_t receive_payload;
    uint32_t max_transfer;
    uint32_t megabits;
    uint32_t device;
    uint32_t may_lack_receives;  // 1 if its credits exceed its shared receives
};

struct RingOffer {
    uint64_t address;
    uint64_t seed;
    uint64_t slots;
    KeyPerDevice keys;
};

// kFence and kFenced name a link by its id, and kRingRecall and kRingReturn a ring by its seed.
struct Subject {
    uint64_t id;
};

enum class AtomicOp : uint32_t { kFetchAdd = 1, kCompareSwap };

struct AtomicRequest {
    uint32_t number;
    AtomicOp op;
    uint64_t token;
    uint64_t address;
    uint64_t operand;
    uint64_t compare;
};

struct AtomicReply {
    uint32_t number;
    uint32_t refused;
    uint64_t result;
};

// The message with sequence number n goes to slot n modulo the ring's size.
inline constexpr size_t kRingSlotSize = 384;

struct SlotHeader {
    uint64_t hash;  // of all that follows it
    uint32_t ack;
    uint16_t length;  // with this header; the receiver clears it when it takes the message
    uint16_t tag;
};

inline constexpr size_t kRingPayload = kRingSlotSize - sizeof(SlotHeader);

struct alignas(16) Slot {
    SlotHeader header;
    std::byte payload[kRingPayload];
};
static_assert(sizeof(Slot) == kRingSlotSize);

// For a header and a scalar, where XXH3 would be a quarter of our cost. This is its mixing step
// alone: the final scrambling adds nothing when all 64 bits are compared.
[[gnu::always_inline]] inline uint64_t hash_17_to_32(const std::byte* bytes, size_t size,
                                                     uint64_t seed) {
    const auto word = [bytes](size_t offset) {
        uint64_t value = 0;
        std::memcpy(&value, bytes + offset, sizeof value);
        return value;
    };
    const auto folded_product = [](uint64_t left, uint64_t right) {
        const auto product = static_cast<__uint128_t>(left) * right;
        return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
    };
    const uint64_t other_seed = seed * 0x9e3779b97f4a7c15;
    return folded_product(word(0) ^ seed, word(8) ^ other_seed) +
           folded_product(word(size - 16) + other_seed, word(size - 8) + seed);
}

[[gnu::noinline]] inline uint64_t hash_any(const void* bytes, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(bytes, size, seed);
}

// From 17 to 32 hashed bytes; fewer wrap round to a large number.
constexpr bool is_short(size_t length) { return length - sizeof(SlotHeader::hash) - 17 <= 32 - 17; }

// The bytes of a write can land in any order, so only a matching hash shows that all have.
[[gnu::always_inline]] inline uint64_t hash_of(const Slot& slot, size_t length, uint64_t seed,
                                               uint32_t sequence) {
    const std::byte* bytes = reinterpret_cast<const std::byte*>(&slot) + sizeof slot.header.hash;
    const size_t size = length - sizeof slot.header.hash;
    if (is_short(length)) [[likely]]
        return hash_17_to_32(bytes, size, seed + sequence);
    return hash_any(bytes, size, seed + sequence);
}

// Fragments that may be unacknowledged at once; also the most slots that a ring can have.
inline constexpr uint32_t kWindow = 256;
// Close below the wrap, so that every connection of any length goes through it.
inline constexpr uint32_t kFirstSequence = 0xffffffc0;

}  // namespace openib
