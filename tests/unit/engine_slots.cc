// A ring slot's hash must tell a whole message from every partly landed one.
#include <gtest/gtest.h>

#include <random>

#include "btl_openib/path/wire.h"

namespace openib {
namespace {

class Slots : public testing::TestWithParam<bool> {
protected:
    void SetUp() override {
        if (GetParam() && !can_hash_with_aes()) GTEST_SKIP() << "the processor has no AES rounds";
    }

    // Zeros, because they are the commonest data and a product's weak point.
    void start(size_t length) {
        message_ = {};
        message_.header.length = length_ = length;
        seed_ = (random_() & ~kSeedAsksForAes) | (GetParam() ? kSeedAsksForAes : 0);
    }
    uint64_t hash(uint32_t sequence = kFirstSequence) const {
        return hash_of(message_, length_, seed_, sequence);
    }
    uint8_t& byte(size_t at) { return reinterpret_cast<uint8_t*>(&message_)[at]; }

    std::mt19937_64 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)

private:
    SmallMessage message_{};
    size_t length_ = 0;
    uint64_t seed_ = 0;
};

constexpr size_t kFirstHashed = sizeof(SlotHeader::hash);

TEST_P(Slots, AStaleByteOrAnotherSequenceNumberChangesTheHash) {
    for (size_t length = sizeof(SlotHeader); length <= sizeof(SmallMessage);
         length += length < 300 ? 1 : 167) {
        start(length);
        const uint64_t whole = hash();
        for (uint32_t slots = 1; slots <= kWindow; slots *= 2)
            ASSERT_NE(hash(kFirstSequence + slots), whole) << length;
        for (size_t bit = 8 * kFirstHashed; bit < 8 * length; bit += length <= 80 ? 1 : 7) {
            byte(bit / 8) ^= 1U << bit % 8;
            ASSERT_NE(hash(), whole) << length << " " << bit;
            byte(bit / 8) ^= 1U << bit % 8;
        }
    }
}

// As in an array whose elements have all changed alike, which a sum or a parity would miss.
TEST_P(Slots, TwoStaleWordsDoNotCancel) {
    for (const size_t length : {40, 96, 296, 600}) {
        start(length);
        const uint64_t whole = hash();
        for (size_t first = kFirstHashed + 7; first < length; first += 8) {
            for (size_t second = first + 8; second < length; second += 8) {
                byte(first) = byte(second) = 0x80;
                ASSERT_NE(hash(), whole) << length << " " << first << " " << second;
                byte(first) = byte(second) = 0;
            }
        }
    }
}

// With the same keys in both products, exchanging their words would often change nothing.
TEST_P(Slots, WordsOfAShortMessageThatChangePlacesDoNotCancel) {
    constexpr size_t kLength = sizeof(SlotHeader) + 3 * sizeof(uint64_t);
    constexpr size_t kFirst = sizeof(SlotHeader);
    for (unsigned round = 0; round < 2000; ++round) {
        start(kLength);
        byte(kFirst + 20) = kLength;  // as in the header's word
        byte(kFirst) = 1U << random_() % 4;
        byte(kFirst + 8) = 16U << random_() % 4;
        const uint64_t whole = hash();
        std::swap(byte(kFirst), byte(kFirst + 8));
        ASSERT_NE(hash(), whole) << round;
    }
}

INSTANTIATE_TEST_SUITE_P(WithAndWithoutAes, Slots, testing::Bool());

}  // namespace
}  // namespace openib
