// The keys that a dynamic window lends.
#include "btl_openib/window/leases.h"
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

class WindowLeases : public testing::Test {
protected:
    void SetUp() override { ASSERT_TRUE(memory_.attach({address_, bytes_.size()})); }

    Loan borrow(unsigned origin, uint64_t offset, uint64_t size, Rights rights = kRemoteRead) {
        return leases_.grant(cluster_[0].peer(origin), {address_ + offset, size, rights}).loan;
    }
    bool give_back(unsigned origin, uint64_t number) {
        return leases_.end(cluster_[0].peer(origin), number);
    }

    Cluster cluster_{{.nodes = 3}};
    Bytes bytes_ = Bytes(8192);
    const uint64_t address_ = reinterpret_cast<uintptr_t>(bytes_.data());
    window::RankState state_;
    window::Exposure memory_{state_};
    window::Leases leases_{{*cluster_[0].engine, nullptr}, memory_, kRemoteRead};
};

TEST_F(WindowLeases, OnlyWhatIsAttachedAndAllowedIsLent) {
    EXPECT_EQ(borrow(1, 1, bytes_.size()).size, 0U);
    EXPECT_EQ(borrow(1, 0, 8, kRemoteWrite).size, 0U);
    EXPECT_EQ(leases_.try_detach(address_), true);
    EXPECT_EQ(borrow(1, 0, 8).size, 0U);
}

TEST_F(WindowLeases, ARegionStaysUntilEachOriginHasReturnedItsOwn) {
    const Loan first = borrow(1, 0, 100);
    const Loan second = borrow(2, 100, 200);
    EXPECT_EQ(second.size, 200U);
    EXPECT_FALSE(give_back(2, first.number));
    EXPECT_FALSE(give_back(1, 0));
    EXPECT_FALSE(give_back(1, first.number + (uint64_t{1} << 32)));
    EXPECT_TRUE(give_back(1, first.number));
    EXPECT_FALSE(give_back(1, first.number));
    EXPECT_EQ(leases_.try_detach(address_), std::nullopt);
    EXPECT_TRUE(give_back(2, second.number));
    EXPECT_EQ(leases_.try_detach(address_), true);
}

}  // namespace
}  // namespace openib::engine_test
