// The hostile mode, and each kind of fault.
#include <algorithm>
#include <thread>

#include "tests/verbs/softhca_rig.h"

namespace verbs_test {
namespace {

using Faults = Softhca;

// How many of 200 writes could be seen with their last byte in place, and not an earlier one.
int writes_seen_out_of_order() {
    auto [a, b] = Pair();
    const Bytes data = pattern(64, 1);
    a.fill(0, data);
    int seen = 0;
    for (int i = 0; i < 200; ++i) {
        b.fill(0, Bytes(64));
        EXPECT_EQ(a.post(IBV_WR_RDMA_WRITE, {a.range(0, 64)}, b.remote()), 0);
        const bool ended = b.bytes(63, 1)[0] != 0;
        seen += static_cast<int>(ended && b.bytes(0, 64) != data);
        EXPECT_EQ(a.completion().status, IBV_WC_SUCCESS);
        EXPECT_EQ(b.bytes(0, 64), data);
    }
    return seen;
}

TEST_F(Faults, HostileWritesLandOutOfOrderUnlessTheDevicePromisesOtherwise) {
    softhca_set_hostile(1);
    EXPECT_GT(writes_seen_out_of_order(), 0);
    use_device("in_order = yes");
    EXPECT_EQ(writes_seen_out_of_order(), 0);
}

TEST_F(Faults, HostileRequestsRunWithNoFurtherVerb) {
    softhca_set_hostile(2);
    Pair pair;
    pair.a.fill(0, pattern(3000, 1));
    for (size_t i = 0; i < 3000; i += 100) {
        ASSERT_EQ(pair.a.post(IBV_WR_RDMA_WRITE, {pair.a.range(i, 100)}, pair.b.remote(i)), 0);
    }
    EXPECT_TRUE(eventually([&] { return pair.b.bytes(0, 3000) == pattern(3000, 1); }));
}

TEST_F(Faults, ADroppedPacketIsRetried) {
    Pair pair(kImpatient);
    const int64_t retries = total("retries");
    arm("drop");
    EXPECT_EQ(send_checked(pair), IBV_WC_SUCCESS);
    EXPECT_EQ(total("retries"), retries + 1);
}

TEST_F(Faults, ALostAcknowledgementFailsAMessageThatArrivedOnce) {
    Pair pair(kImpatient);
    arm("lost_ack after=1");
    EXPECT_EQ(send_checked(pair), IBV_WC_SUCCESS);
    ASSERT_EQ(pair.b.receive({pair.b.range(0, 64)}), 0);
    EXPECT_EQ(send_checked(pair), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(pair.b.completion().status, IBV_WC_SUCCESS);
    EXPECT_FALSE(pair.b.poll(0ms));
}

TEST_F(Faults, AHalfWrittenRequestLeavesHalf) {
    Pair pair(kImpatient);
    arm("half_write");
    EXPECT_EQ(send_checked(pair, 100), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(pair.b.bytes(0, 50), pair.a.bytes(0, 50));
    EXPECT_EQ(pair.b.bytes(50, 50), Bytes(50));
    EXPECT_FALSE(pair.b.poll(0ms));
}

TEST_F(Faults, ADelayedWriteOutlivesItsQueuePairAndOnlyAFenceStopsIt) {
    for (const bool fenced : {false, true}) {
        Pair pair;
        auto& [a, b] = pair;
        a.fill(0, pattern(8, 1));
        arm("delayed_write ms=200");
        EXPECT_EQ(a.run(IBV_WR_RDMA_WRITE, {a.range(0, 8)}, b.remote()), IBV_WC_RETRY_EXC_ERR);
        a.qp.reset();
        if (fenced) b.move_to(IBV_QPS_ERR);
        EXPECT_EQ(b.bytes(0, 8), Bytes(8));
        EXPECT_EQ(
            eventually([&] { return pair.b.bytes(0, 8) == pattern(8, 1); }, fenced ? 300ms : 10s),
            !fenced);
    }
}

TEST_F(Faults, AQueuePairErrorFlushesAndRaisesAnEvent) {
    Pair spared;
    Pair pair;
    ASSERT_EQ(softhca_arm_context_faults(pair.a.context.get(), "qp_error"), 0);
    EXPECT_EQ(send_checked(spared), IBV_WC_SUCCESS);
    EXPECT_EQ(send_checked(pair), IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(pair.a.async_event().event_type, IBV_EVENT_QP_FATAL);
    EXPECT_EQ(softhca_fail_queue_pairs(pair.b.context.get()), 1);
    EXPECT_EQ(pair.b.completion().status, IBV_WC_WR_FLUSH_ERR);
}

TEST_F(Faults, AShortOutageIsRiddenOutAndALongOneIsNot) {
    Pair pair;
    arm("port_down ms=20");
    EXPECT_EQ(send_checked(pair), IBV_WC_SUCCESS);
    EXPECT_EQ(pair.a.async_event().event_type, IBV_EVENT_PORT_ERR);
    EXPECT_EQ(pair.a.async_event().event_type, IBV_EVENT_PORT_ACTIVE);
    Pair impatient(kImpatient);
    arm("port_silent ms=0");
    EXPECT_EQ(send_checked(impatient), IBV_WC_RETRY_EXC_ERR);
    EXPECT_FALSE(is_readable(impatient.a.context->async_fd, 0ms));
}

TEST_F(Faults, PortChangesReachOpenAndLaterContexts) {
    Pair pair(kImpatient);
    Host& a = pair.a;
    ASSERT_EQ(softhca_set_lid("soft0", 1, 77), 0);
    EXPECT_EQ(a.async_event().event_type, IBV_EVENT_LID_CHANGE);
    EXPECT_EQ(Host().address().lid, 77);
    EXPECT_EQ(send_checked(pair), IBV_WC_RETRY_EXC_ERR);

    ASSERT_EQ(softhca_set_pkey(nullptr, 0, 3, 0x8001), 0);
    EXPECT_EQ(a.async_event().event_type, IBV_EVENT_PKEY_CHANGE);
    EXPECT_EQ(ibv_get_pkey_index(a.context.get(), 1, htobe16(0x8001)), 3);
    const ibv_gid gid{.raw = {0xfe, 0x80, 9}};
    ASSERT_EQ(softhca_set_gid(nullptr, 0, 0, &gid), 0);
    EXPECT_EQ(a.async_event().event_type, IBV_EVENT_GID_CHANGE);
    EXPECT_EQ(a.address().gid.raw[2], 9);

    ASSERT_EQ(softhca_set_context_link(a.context.get(), 1, SOFTHCA_LINK_DOWN_QUIET), 0);
    ibv_port_attr port{};
    ASSERT_EQ(ibv_query_port(a.context.get(), 1, &port), 0);
    EXPECT_EQ(port.state, IBV_PORT_DOWN);
    ASSERT_EQ(softhca_set_link("soft0", 1, SOFTHCA_LINK_UP), 0);
    EXPECT_EQ(a.async_event().event_type, IBV_EVENT_PORT_ACTIVE);
}

TEST_F(Faults, ADeadDeviceFlushesAndMakesNothingNew) {
    Pair pair;
    arm("device_fatal");
    EXPECT_EQ(send_checked(pair), IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(pair.a.async_event().event_type, IBV_EVENT_DEVICE_FATAL);
    EXPECT_FALSE(ibv_alloc_pd(pair.a.context.get()));
    EXPECT_EQ(errno, EIO);
    ASSERT_EQ(softhca_kill_device("soft0"), 0);
    EXPECT_EQ(pair.b.async_event().event_type, IBV_EVENT_DEVICE_FATAL);
}

TEST_F(Faults, AFailedPostReturnsItsCodeAndLeavesErrno) {
    auto [a, b] = Pair();
    arm("fail_post op=read errno=EINVAL count=always; fail_post op=write errno=ENOMEM count=3");
    errno = 0;
    for (int i = 0; i < 5; ++i) {
        EXPECT_EQ(a.post(IBV_WR_RDMA_READ, {}), EINVAL);
        EXPECT_EQ(a.post(IBV_WR_RDMA_WRITE, {}), i < 3 ? ENOMEM : 0);
    }
    EXPECT_EQ(errno, 0);
}

TEST_F(Faults, RegistrationAndCreationFailOnce) {
    for (const char* fault : {"fail_register", "fail_create_cq", "fail_create_srq",
                              "fail_create_qp", "fail_modify_qp"}) {
        arm(fault);
        EXPECT_THROW(Pair({.srq = true}), std::system_error) << fault;
        EXPECT_NO_THROW(Pair({.srq = true})) << fault;
    }
}

std::vector<uint32_t> datagrams_received(const char* schedule) {
    softhca_clear_faults();
    EXPECT_EQ(softhca_arm_faults(schedule), 0);
    Pair pair({.type = IBV_QPT_UD, .depth = 100});
    auto& [a, b] = pair;
    ibv_ah_attr route = a.route_to(b.address());
    const Owned<ibv_ah> ah(ibv_create_ah(a.pd.get(), &route));
    for (int i = 0; i < 100; ++i) EXPECT_EQ(b.receive({b.range(0, 40)}), 0);
    for (uint32_t i = 0; i < 50; ++i) {
        const auto address = [&](ibv_send_wr& request) {
            request.imm_data = i;
            request.wr.ud = {ah.get(), pair.b.qp->qp_num, kQkey};
        };
        EXPECT_EQ(a.run(IBV_WR_SEND_WITH_IMM, {}, {}, address), IBV_WC_SUCCESS);
    }
    std::this_thread::sleep_for(10ms);
    a.poll(0ms);  // runs what is overdue
    std::vector<uint32_t> received;
    while (const std::optional<ibv_wc> wc = b.poll(50ms)) received.push_back(wc->imm_data);
    return received;
}

TEST_F(Faults, DatagramsAreLostRepeatedAndReorderedFromASeed) {
    const std::vector<uint32_t> survivors = datagrams_received("seed=1; datagram_loss rate=0.5");
    EXPECT_NEAR(survivors.size(), 25, 12);
    EXPECT_EQ(datagrams_received(" Seed = 1 ;DATAGRAM_LOSS, rate = 50%;"), survivors);
    EXPECT_NE(datagrams_received("seed=2; datagram_loss rate=0.5"), survivors);
    EXPECT_EQ(datagrams_received("datagram_repeat rate=1").size(), 100);
    const std::vector<uint32_t> shuffled = datagrams_received("datagram_reorder rate=0.3");
    EXPECT_EQ(shuffled.size(), 50);
    EXPECT_FALSE(std::ranges::is_sorted(shuffled));
    EXPECT_EQ(datagrams_received("datagram_loss rate=1 rank=9").size(), 50);
}

TEST_F(Faults, ABadScheduleIsRefusedWhole) {
    for (const auto& [schedule, complaint] :
         {std::pair{"qp_error; lost_hack", "\"lost_hack\" is not one of"},
          {"drop rate=2", "\"2\" is not a rate"},
          {"drop qp_error", "goes between faults"},
          {"fail_post errno=EWHAT", "\"EWHAT\" is not an errno"}}) {
        testing::internal::CaptureStderr();
        EXPECT_EQ(softhca_arm_faults(schedule), EINVAL);
        EXPECT_PRED_FORMAT2(testing::IsSubstring, complaint,
                            testing::internal::GetCapturedStderr());
    }
    Pair pair;
    EXPECT_EQ(send_checked(pair), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace verbs_test
