// What ibv_query_qp_data_in_order promises, and that softhca keeps it.
#include <atomic>
#include <thread>

#include "tests/verbs/softhca_rig.h"

namespace verbs_test {
namespace {

class DataOrder : public Softhca {
protected:
    void SetUp() override {
        if (!kCanPromiseOrder) GTEST_SKIP() << "only x86 promises an order";
        use_device("in_order = yes");
    }
};

TEST_F(DataOrder, IsPromisedOnlyByAConnectedQueuePairOfACalmDeviceThatHasIt) {
    EXPECT_TRUE(promises_order(Pair().b));
    EXPECT_FALSE(promises_order(Host()));
    EXPECT_FALSE(promises_order(Pair({.type = IBV_QPT_UD}).b));
    softhca_set_hostile(1);
    EXPECT_FALSE(promises_order(Pair().b));
    softhca_set_hostile(0);
    for (const char* lines : {"", "in_order = yes\nadaptive_routing = yes"}) {
        use_device(lines);
        EXPECT_FALSE(promises_order(Pair().b)) << lines;
    }
}

TEST_F(DataOrder, LeavesTheBytesRightAtAnyAlignment) {
    Pair pair;
    auto& [a, b] = pair;
    ASSERT_TRUE(promises_order(a) && promises_order(b));
    for (const size_t size : {2, 9, 8192, 8193, 20001}) {
        const Bytes data = pattern(size, size);
        const size_t half = size / 2;
        a.fill(1, data);
        ASSERT_EQ(a.run(IBV_WR_RDMA_WRITE, {a.range(1, half), a.range(1 + half, size - half)},
                        b.remote(3)),
                  IBV_WC_SUCCESS);
        EXPECT_EQ(b.bytes(3, size), data);
        ASSERT_EQ(a.run(IBV_WR_RDMA_READ, {a.range(50005, size)}, b.remote(3)), IBV_WC_SUCCESS);
        EXPECT_EQ(a.bytes(50005, size), data);
        EXPECT_EQ(send_checked(pair, size), IBV_WC_SUCCESS);
    }
}

// The initiator may be hostile although the target is not.
TEST_F(DataOrder, HoldsForAReaderThatLooksWhileWritesLand) {
    constexpr size_t kSize = 4096;
    use_device("in_order = yes\n[device routed]\nadaptive_routing = yes");
    Pair pair({.device = 1}, {});
    ASSERT_TRUE(promises_order(pair.b));
    std::atomic<unsigned> out_of_order = 0;
    const std::jthread reader([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
            uint8_t newest = 0;
            for (size_t end = kSize; end != 0; end -= 8) {
                const uint8_t round = std::atomic_ref(pair.b.memory[end - 1]).load();
                out_of_order += round < newest;
                newest = round;
            }
            std::this_thread::yield();
        }
    });
    for (uint8_t round = 1; round < 200; ++round) {
        softhca_set_hostile(round % 2);
        pair.a.fill(0, Bytes(kSize, round));
        ASSERT_EQ(pair.a.run(IBV_WR_RDMA_WRITE, {pair.a.range(0, kSize)}, pair.b.remote()),
                  IBV_WC_SUCCESS);
    }
    EXPECT_EQ(out_of_order, 0);
}

}  // namespace
}  // namespace verbs_test
