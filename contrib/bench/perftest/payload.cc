#include "contrib/bench/perftest/payload.h"

#include <algorithm>
#include <string>

#include "contrib/bench/perftest/job.h"

namespace openib::perftest {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kWord = sizeof(uint64_t);

// Differs with the seed, the message and the place, so stale and misplaced bytes both show.
uint64_t pattern(uint64_t seed, int index, size_t offset) {
    const uint64_t word = ((seed << 44) ^ (uint64_t(index) << 30) ^ offset) * 0x9e3779b97f4a7c15;
    return word ^ (word >> 32);
}

}  // namespace

Payload::Payload(size_t size, int count, int source)
    : size_(size),
      count_(count),
      source_(source),
      bytes_(static_cast<std::byte*>(std::aligned_alloc(kPage, (size * count / kPage + 1) * kPage)),
             std::free) {
    if (!bytes_) fail("no memory for messages of " + std::to_string(size) + " bytes");
    std::memset(bytes_.get(), 0, size * count);
}

void Payload::fill(uint64_t seed) const {
    for (int index = 0; index < count_; ++index) {
        std::byte* bytes = message(index);
        size_t offset = kWord;
        for (; offset + kWord <= size_; offset += kWord) {
            const uint64_t word = pattern(seed, index, offset);
            std::memcpy(bytes + offset, &word, kWord);
        }
        const uint64_t tail = pattern(seed, index, offset);
        std::memcpy(bytes + offset, &tail, size_ - offset);
    }
}

void Payload::check_fill(uint64_t seed) const {
    for (int index = 0; index < count_; ++index) {
        const std::byte* bytes = message(index);
        size_t offset = kWord;
        for (; offset + kWord <= size_; offset += kWord) {
            const uint64_t word = pattern(seed, index, offset);
            if (std::memcmp(bytes + offset, &word, kWord) != 0) fail_at(offset);
        }
        const uint64_t tail = pattern(seed, index, offset);
        if (std::memcmp(bytes + offset, &tail, size_ - offset) != 0) fail_at(offset);
    }
}

void Payload::fail_at(size_t offset) const {
    fail("wrong data from rank " + std::to_string(source_) + " in bytes " + std::to_string(offset) +
         " to " + std::to_string(std::min(offset + kWord, size_) - 1) + " of a message of " +
         std::to_string(size_));
}

}  // namespace openib::perftest
