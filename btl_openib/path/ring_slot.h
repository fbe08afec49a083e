// How a message lies in a ring. The one with sequence number n starts in slot n modulo the ring's
// size. A long one runs on through the next slots, and uses up their numbers too.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace openib {

inline constexpr size_t kRingSlotSize = 384;
inline constexpr uint32_t kLongestSpan = 6;

struct SlotHeader {
    uint64_t hash;  // of all that follows it
    uint32_t ack;
    uint16_t length;  // with this header; the receiver clears it when it takes the message
    uint16_t tag;
};

inline constexpr size_t kSlotPayload = kRingSlotSize - sizeof(SlotHeader);
inline constexpr size_t kRingPayload = kLongestSpan * kRingSlotSize - sizeof(SlotHeader);

struct alignas(16) Slot {
    SlotHeader header;
    std::byte payload[kSlotPayload];
};
static_assert(sizeof(Slot) == kRingSlotSize);

// A message that has been copied out of a ring, or out of a receive buffer.
struct alignas(16) SmallMessage {
    size_t size() const { return header.length - sizeof header; }

    SlotHeader header;
    std::byte payload[kRingPayload];
};

// Enough for one whose length is_short().
struct alignas(16) ShortMessage {
    SlotHeader header;
    std::byte payload[32];
};

constexpr uint32_t span_of(uint32_t length) {
    return (length + uint32_t{kRingSlotSize} - 1) / uint32_t{kRingSlotSize};
}
constexpr uint32_t longest_span(size_t slots) {
    return std::clamp<size_t>(slots / 4, 1, kLongestSpan);
}
// A message never wraps: it runs on into spare slots after the last.
constexpr size_t slots_with_spares(size_t slots) { return slots + longest_span(slots) - 1; }

// Where an adapter places a write's bytes in order, a message has no hash. Its write leaves that
// field out, and ends with a stamp in its place, which may lie in the next slot's unused field.
using Stamp = uint64_t;
constexpr size_t ring_bytes(size_t slots) {
    return slots_with_spares(slots) * sizeof(Slot) + sizeof(Stamp);
}
[[gnu::always_inline]] inline void put_stamp(Slot& slot, size_t length, Stamp stamp) {
    std::memcpy(reinterpret_cast<std::byte*>(&slot) + length, &stamp, sizeof stamp);
}
[[gnu::always_inline]] inline bool has_stamp(const Slot& slot, size_t length, Stamp stamp) {
    const bool has =
        std::memcmp(reinterpret_cast<const std::byte*>(&slot) + length, &stamp, sizeof stamp) == 0;
    // Only x86 has such rings, and it keeps loads in order.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return has;
}

// This bit of a ring's seed says that its messages are hashed with the processor's AES rounds.
inline constexpr uint64_t kSeedAsksForAes = 2;
bool can_hash_with_aes();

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
#ifdef __x86_64__  // GCC takes a 128-bit product through the stack
        uint64_t high = 0;
        asm("mulq %2" : "+a"(left), "=d"(high) : "r"(right) : "cc");
        return left ^ high;
#else
        const auto product = static_cast<__uint128_t>(left) * right;
        return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
#endif
    };
    // Each word has a key of its own, or words that change places could cancel. Odd factors of 31
    // bits fit into x86-64's multiplication.
    return folded_product(word(0) ^ seed * 0x4f1bbcdd, word(8) ^ seed * 0x61c88647) +
           folded_product(word(size - 16) ^ seed * 0x7feb352d, word(size - 8) ^ seed);
}

uint64_t hash_portably(const std::byte* bytes, size_t size, uint64_t seed);
uint64_t hash_with_aes(const std::byte* bytes, size_t size, uint64_t seed);  // only on x86-64

// From 17 to 32 hashed bytes; fewer wrap round to a large number.
constexpr bool is_short(size_t length) { return length - sizeof(SlotHeader::hash) - 17 <= 32 - 17; }

// The bytes of a write can land in any order, so only a matching hash shows that all have.
template <class Message>
[[gnu::always_inline]] inline uint64_t hash_of(const Message& message, size_t length, uint64_t seed,
                                               uint32_t sequence) {
    const std::byte* bytes =
        reinterpret_cast<const std::byte*>(&message) + sizeof message.header.hash;
    const size_t size = length - sizeof message.header.hash;
    if (is_short(length)) [[likely]]
        return hash_17_to_32(bytes, size, seed + sequence);
#ifdef __x86_64__
    if ((seed & kSeedAsksForAes) && size >= 32) return hash_with_aes(bytes, size, seed + sequence);
#endif
    return hash_portably(bytes, size, seed + sequence);
}

}  // namespace openib
