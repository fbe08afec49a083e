// The record of the bytes that operations under way touch, against an array.
#include <gtest/gtest.h>

#include <random>

#include "btl_openib/window/footprint.h"

namespace openib::window {
namespace {

class FootprintModel {
public:
    explicit FootprintModel(uint64_t seed) : random_(seed) {}

    void step() {
        if (below(1 + pace_) == 0) done_ += below(newest_ - done_ + 1);
        if (done_ == newest_ && below(4) == 0) below(2) ? footprint_.shrink() : footprint_.clear();
        const uint64_t length = 1 + below(below(8) == 0 ? 100 : 4);
        const uint64_t count = below(2) ? 1 : 1 + below(8);
        const int64_t stride = static_cast<int64_t>(length + 1 + below(8)) * (below(2) ? 1 : -1);
        const Run run{kMargin + below(kBytes), stride, length, count};
        const bool writes = below(2) == 0;
        if (below(2) == 0) search(run, writes);
        if (done_ == newest_ || below(3) != 0) ++newest_;
        footprint_.add(run, writes, newest_, done_);
        for_each_byte(run, [&](uint64_t byte) { last_[writes][byte] = newest_; });
    }

    std::array<unsigned, 2> answers{};

private:
    static constexpr uint64_t kMargin = 1024;
    static constexpr uint64_t kBytes = 8192;

    uint64_t below(uint64_t limit) { return random_() % limit; }

    template <class Visit>
    static void for_each_byte(const Run& run, Visit visit) {
        for (uint64_t index = 0; index < run.length * run.count; ++index)
            visit(run.address + index / run.length * run.stride + index % run.length);
    }

    void search(const Run& run, bool writes) {
        bool expected = false;
        for_each_byte(run, [&](uint64_t byte) {
            expected = expected || last_[1][byte] > done_ || (writes && last_[0][byte] > done_);
        });
        Layout layout;
        layout.append(0, run.length);
        layout.extent = run.stride;
        const Span where{run.address, run.length * run.count, run.count == 1 ? nullptr : &layout};
        ASSERT_EQ(footprint_.conflicts(where, writes, done_), expected);
        ++answers.at(expected);
    }

    std::mt19937_64 random_;
    const uint64_t pace_ = below(2) ? below(8) : below(400);
    Footprint footprint_;
    uint64_t newest_ = 0;
    uint64_t done_ = 0;
    std::array<std::array<uint64_t, kBytes + 2 * kMargin>, 2> last_{};
};

TEST(Footprint, FindsExactlyTheConflicts) {
    std::array<unsigned, 2> answers{};
    for (uint64_t seed = 1; seed <= 20; ++seed) {
        SCOPED_TRACE(seed);
        const auto model = std::make_unique<FootprintModel>(seed);
        for (int step = 0; step < 2000 && !HasFailure(); ++step) model->step();
        for (const int answer : {0, 1}) answers.at(answer) += model->answers.at(answer);
    }
    EXPECT_GT(std::min(answers[0], answers[1]), 1000U);
}

TEST(Footprint, MissesNoBlockOfALongRun) {
    Footprint footprint;
    footprint.add({80000, -16, 8, 5000}, true, 1, 0);
    for (const uint64_t block : {0, 2500, 4999})
        EXPECT_TRUE(footprint.conflicts({80007 - 16 * block, 1}, false, 0));
    EXPECT_FALSE(footprint.conflicts({80008, 8}, true, 0));
    EXPECT_FALSE(footprint.conflicts({0, 16}, true, 0));
}

// A search of all that is under way for each would take minutes.
TEST(Footprint, HoldsManyScatteredOperations) {
    constexpr uint64_t kCount = 100003;
    Footprint footprint;
    for (uint64_t number = 1; number <= kCount; ++number) {
        const uint64_t address = number * 7919 % kCount * 8;
        ASSERT_FALSE(footprint.conflicts({address, 8}, true, 0));
        footprint.add({address, 0, 8, 1}, true, number, 0);
    }
    EXPECT_TRUE(footprint.conflicts({0, 1}, false, kCount - 1));
    EXPECT_FALSE(footprint.conflicts({8, 8 * kCount}, true, kCount - 1));
}

}  // namespace
}  // namespace openib::window
