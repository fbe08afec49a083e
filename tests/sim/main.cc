#include <gtest/gtest.h>

#include "tests/sim/adapter.h"

namespace {

// No test depends on those before it.
class FreshStart : public testing::EmptyTestEventListener {
    void OnTestStart(const testing::TestInfo& /*test*/) override {
        openib::sim::restart(1);
        openib::sim::Network::reset();
    }

    void OnTestEnd(const testing::TestInfo& /*test*/) override {
        EXPECT_EQ(openib::sim::File::open_count(), 0U);
    }
};

}  // namespace

int main(int argc, char** argv) {
    testing::InitGoogleTest(&argc, argv);
    testing::UnitTest::GetInstance()->listeners().Append(new FreshStart);
    return RUN_ALL_TESTS();
}
