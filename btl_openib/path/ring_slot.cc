#include "btl_openib/path/ring_slot.h"

#include <xxhash.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace openib {

uint64_t hash_portably(const std::byte* bytes, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(bytes, size, seed);
}

#ifdef __x86_64__
// For 32 bytes or more. Each block of 16 enters one of four chains of AES rounds, and also a plain
// sum. To go unnoticed, stale bytes would have to cancel in both: in a chain, that takes four or
// more bytes that match what a round made of an earlier difference.
[[gnu::target("avx2,aes")]] uint64_t hash_with_aes(const std::byte* bytes, size_t size,
                                                   uint64_t seed) {
    const __m128i key = _mm_set1_epi64x(static_cast<int64_t>(seed));
    __m128i chains[4] = {key, key, key, key};
    __m256i sum = _mm256_setzero_si256();
    const auto absorb = [&](size_t pair, const std::byte* at)
        __attribute__((target("avx2,aes"), always_inline)) {
        const auto* blocks = reinterpret_cast<const __m128i*>(at);
        chains[2 * pair] = _mm_aesenc_si128(chains[2 * pair], _mm_loadu_si128(blocks));
        chains[2 * pair + 1] = _mm_aesenc_si128(chains[2 * pair + 1], _mm_loadu_si128(blocks + 1));
        sum = _mm256_add_epi64(sum, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)));
    };
    const std::byte* const last = bytes + size - 32;
    for (const std::byte* const end = bytes + (size - 1) / 256 * 256; bytes != end; bytes += 256) {
#pragma GCC unroll 8
        for (size_t step = 0; step < 8; ++step) absorb(step % 2, bytes + 32 * step);
    }
    const size_t steps = (size - 1) % 256 / 32;
#pragma GCC unroll 7
    for (size_t step = 0; step < 7; ++step) {
        if (step == steps) break;
        absorb(step % 2, bytes + 32 * step);
    }
    absorb(1, last);

    __m128i sums = _mm_aesenc_si128(_mm256_castsi256_si128(sum), key);
    sums = _mm_aesenc_si128(_mm_aesenc_si128(sums, key), _mm256_extracti128_si256(sum, 1));
    __m128i all = _mm_aesenc_si128(
        _mm_aesenc_si128(_mm_aesenc_si128(chains[0], chains[1]), chains[2]), chains[3]);
    all = _mm_aesenc_si128(_mm_aesenc_si128(all, key), sums);
    all = _mm_aesenc_si128(_mm_aesenc_si128(_mm_aesenc_si128(all, key), key), key);
    return static_cast<uint64_t>(_mm_cvtsi128_si64(all));
}
#endif

bool can_hash_with_aes() {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("aes");
#else
    return false;
#endif
}

}  // namespace openib
