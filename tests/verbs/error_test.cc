// How every device fails.
#include "tests/verbs/rig.h"

namespace verbs_test {
namespace {

TEST(Errors, ABadRemoteKeyFailsBothEnds) {
    Pair pair;
    auto& [a, b] = pair;
    EXPECT_EQ(
        a.run(IBV_WR_RDMA_WRITE, {a.range(0, 8)}, {b.remote().address, b.mr->rkey ^ 0x10001U}),
        IBV_WC_REM_ACCESS_ERR);
    EXPECT_TRUE(
        eventually([&] { return pair.a.state() == IBV_QPS_ERR && pair.b.state() == IBV_QPS_ERR; }));
}

TEST(Errors, AWriteCannotPassTheEndOfItsRegion) {
    auto [a, b] = Pair();
    a.fill(0, pattern(8, 1));
    EXPECT_EQ(a.run(IBV_WR_RDMA_WRITE, {a.range(0, 8)}, b.remote(Host::kMemory - 7)),
              IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(b.bytes(Host::kMemory - 7, 7), Bytes(7));
}

TEST(Errors, ARegionGivesOnlyItsRights) {
    for (const ibv_wr_opcode opcode :
         {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
        auto [a, b] = Pair({}, {.region_rights = IBV_ACCESS_LOCAL_WRITE});
        EXPECT_EQ(a.run(opcode, {a.range(0, 8)}, b.remote()), IBV_WC_REM_ACCESS_ERR) << opcode;
    }
}

TEST(Errors, ADeregisteredKeyIsDead) {
    auto [a, b] = Pair();
    const Remote old = b.remote();
    b.mr.reset();
    EXPECT_EQ(a.run(IBV_WR_RDMA_READ, {a.range(0, 8)}, old), IBV_WC_REM_ACCESS_ERR);
}

TEST(Errors, ABadLocalKeyIsAProtectionError) {
    auto [a, b] = Pair();
    ibv_sge entry = a.range(0, 100);
    entry.lkey ^= 0x10001U;
    b.fill(0, pattern(100, 1));
    const ibv_wc_status status = a.run(IBV_WR_RDMA_WRITE, {entry}, b.remote());
    // Linux 6.12's Soft-RoCE loses the cause, and reports the request as flushed.
    const bool soft_roce = std::string_view(a.context->device->name).starts_with("rxe");
    if (!soft_roce || status != IBV_WC_WR_FLUSH_ERR) {
        EXPECT_EQ(status, IBV_WC_LOC_PROT_ERR);
    }
    EXPECT_EQ(a.state(), IBV_QPS_ERR);
    EXPECT_EQ(b.bytes(0, 100), pattern(100, 1));
}

TEST(Errors, AShortReceiveFailsBothEnds) {
    auto [a, b] = Pair();
    ASSERT_EQ(b.receive({b.range(0, 99)}), 0);
    EXPECT_NE(a.run(IBV_WR_SEND, {a.range(0, 100)}), IBV_WC_SUCCESS);
    EXPECT_NE(b.completion().status, IBV_WC_SUCCESS);
}

TEST(Errors, NoReceiveAndNoRnrRetryFails) {
    auto [a, b] = Pair({.rnr_retries = 0});
    EXPECT_EQ(a.run(IBV_WR_SEND, {a.range(0, 8)}), IBV_WC_RNR_RETRY_EXC_ERR);
}

TEST(Errors, AQueuePairInErrorTakesNothingAndTheSenderFlushes) {
    auto [a, b] = Pair(kImpatient);
    a.fill(0, pattern(8, 1));
    b.move_to(IBV_QPS_ERR);
    for (uint64_t id = 0; id < 3; ++id) {
        ASSERT_EQ(a.post(IBV_WR_RDMA_WRITE, {a.range(0, 8)}, b.remote(),
                         [id](ibv_send_wr& request) {
                             request.wr_id = id;
                             request.send_flags = 0;
                         }),
                  0);
    }
    for (uint64_t id = 0; id < 3; ++id) {
        const ibv_wc wc = a.completion();
        EXPECT_EQ(wc.wr_id, id);
        EXPECT_EQ(wc.status, id == 0 ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR);
    }
    EXPECT_EQ(b.bytes(0, 8), Bytes(8));
}

TEST(Errors, TheErrorStateFlushesReceivesOldAndNew) {
    auto [a, b] = Pair();
    ASSERT_EQ(b.receive({b.range(0, 8)}, 1), 0);
    // Soft-RoCE's kernel half is not told of a new receive, so it flushes only those that it finds.
    const bool soft_roce = std::string_view(b.context->device->name).starts_with("rxe");
    if (!soft_roce) b.move_to(IBV_QPS_ERR);
    ASSERT_EQ(b.receive({b.range(0, 8)}, 2), 0);
    if (soft_roce) b.move_to(IBV_QPS_ERR);
    for (const uint64_t id : {1, 2}) {
        const ibv_wc wc = b.completion();
        EXPECT_EQ(wc.wr_id, id);
        EXPECT_EQ(wc.status, IBV_WC_WR_FLUSH_ERR);
    }
}

TEST(Errors, AResetQueuePairConnectsAgain) {
    Pair pair;
    ASSERT_EQ(send_checked(pair), IBV_WC_SUCCESS);
    for (Host* host : {&pair.a, &pair.b}) {
        host->move_to(IBV_QPS_ERR);
        host->move_to(IBV_QPS_RESET);
    }
    pair.a.connect(pair.b.address());
    pair.b.connect(pair.a.address());
    EXPECT_EQ(send_checked(pair), IBV_WC_SUCCESS);
}

TEST(Errors, StatesCannotBeSkipped) {
    Host host;
    ibv_qp_attr attr{};
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        attr.qp_state = state;
        EXPECT_EQ(ibv_modify_qp(host.qp.get(), &attr, IBV_QP_STATE), EINVAL) << state;
    }
}

TEST(Errors, ObjectsInUseCannotBeDestroyed) {
    const Host host({.srq = true});
    EXPECT_EQ(ibv_destroy_cq(host.cq.get()), EBUSY);
    EXPECT_EQ(ibv_destroy_srq(host.srq.get()), EBUSY);
    EXPECT_EQ(ibv_dealloc_pd(host.pd.get()), EBUSY);
    EXPECT_EQ(ibv_destroy_comp_channel(host.channel.get()), EBUSY);
}

TEST(Errors, RegistrationChecksPagesAndRights) {
    Host host;
    static const char kReadOnly = 1;
    EXPECT_FALSE(ibv_reg_mr(host.pd.get(), const_cast<char*>(&kReadOnly), 1, kAllRights));
    EXPECT_EQ(errno, EFAULT);
    EXPECT_TRUE(Owned<ibv_mr>(ibv_reg_mr(host.pd.get(), const_cast<char*>(&kReadOnly), 1, 0)));
    EXPECT_FALSE(ibv_reg_mr(host.pd.get(), host.memory.data(), 8, IBV_ACCESS_REMOTE_WRITE));
    EXPECT_EQ(errno, EINVAL);
}

}  // namespace
}  // namespace verbs_test
