// Moving plain structs to and from the wire, and short copies on the hot path.
#pragma once

#include <sys/random.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <optional>
#include <system_error>
#include <type_traits>

#include "btl_openib/base/host.h"

namespace openib {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

template <class Plain>
ByteView bytes_of(const Plain& value) {
    static_assert(std::has_unique_object_representations_v<Plain>, "padding would reach the wire");
    return std::as_bytes(std::span(&value, 1));
}

// Reads the start of `bytes`; nothing if there are too few.
template <class Plain>
[[gnu::always_inline]] inline std::optional<Plain> read_plain(ByteView bytes) {
    if (bytes.size() < sizeof(Plain)) return std::nullopt;
    Plain value;
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
}

// For a long copy glibc uses `rep movsb`, which AMD's Zen 3 runs 30 times slower if the target lies
// a few bytes past the source, modulo 4096. A header before page-aligned data does just that.
inline constexpr size_t kLongestVectorCopy = 2048;

[[gnu::noinline]] inline void copy_in_pieces(std::byte* to, const std::byte* from, size_t size) {
    constexpr size_t kPiece = 64;
    for (size_t at = 0; at < size - kPiece; at += kPiece) std::memcpy(to + at, from + at, kPiece);
    std::memcpy(to + size - kPiece, from + size - kPiece, kPiece);
}

inline void copy_long(void* to, const void* from, size_t size) {
    const auto distance = reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from);
    // A distance of 0 wraps round, which leaves 1 to 31.
    if (size > kLongestVectorCopy && distance % 4096 - 1 < 31) [[unlikely]] {
        copy_in_pieces(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), size);
    } else {
        std::memcpy(to, from, size);
    }
}

// memcpy, without the call for the sizes of most headers and scalars.
[[gnu::always_inline]] inline void copy_short(void* to, const void* from, size_t size) {
    auto* target = static_cast<std::byte*>(to);
    const auto* source = static_cast<const std::byte*>(from);
    if (size - 8 <= 8) [[likely]] {  // 8 to 16: smaller sizes wrap round
        std::memcpy(target, source, 8);
        std::memcpy(target + size - 8, source + size - 8, 8);
    } else if (size != 0) {
        copy_long(target, source, size);
    }
}

// Gives the end of the copy. GCC 12's std::ranges::copy moves constant bytes one at a time.
inline std::byte* copy_bytes(ByteView from, std::byte* to) {
    copy_short(to, from.data(), from.size());
    return to + from.size();
}

// Whether a wrapping counter has got to `mark`.
inline bool reached(uint32_t counter, uint32_t mark) {
    return static_cast<int32_t>(counter - mark) >= 0;
}

inline uint64_t random_word() {
    uint64_t word = 0;
    if (getentropy(&word, sizeof word) != 0) {
        throw std::system_error(errno, std::generic_category(), "getentropy");
    }
    return word;
}

}  // namespace openib
