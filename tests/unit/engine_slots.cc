// A ring slot's hash must tell a whole message from every partly landed one.
#include <gtest/gtest.h>

#include <random>

#include "btl_openib/channel/wire.h"

namespace openib {
namespace {

TEST(Slots, AStaleByteOrAnotherSequenceNumberChangesTheHash) {
    std::mt19937_64 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
    for (size_t length = sizeof(SlotHeader); length <= 80; ++length) {
        Slot slot{};  // zeros, because they are the commonest data and a product's weak point
        slot.header.length = length;
        const uint64_t seed = random();
        const uint64_t whole = hash_of(slot, length, seed, kFirstSequence);
        for (uint32_t slots = 1; slots <= kWindow; slots *= 2) {
            EXPECT_NE(hash_of(slot, length, seed, kFirstSequence + slots), whole) << length;
        }
        for (size_t bit = 8 * sizeof slot.header.hash; bit < 8 * length; ++bit) {
            Slot torn = slot;
            reinterpret_cast<uint8_t*>(&torn)[bit / 8] ^= 1U << bit % 8;
            EXPECT_NE(hash_of(torn, length, seed, kFirstSequence), whole) << length << " " << bit;
        }
    }
}

}  // namespace
}  // namespace openib
