// What works on every device.
#include <cstring>
#include <thread>

#include "tests/verbs/rig.h"

namespace verbs_test {
namespace {

TEST(Transfer, SendsOfManySizesArriveWhole) {
    Pair pair;
    for (const size_t size : {1, 8, 1023, 1024, 1025, 65536, 200001}) {
        EXPECT_EQ(send_checked(pair, size), IBV_WC_SUCCESS) << size;
    }
}

TEST(Transfer, ASendGathersAndScatters) {
    auto [a, b] = Pair();
    const Bytes data = pattern(3000, 1);
    a.fill(0, data);
    ASSERT_EQ(b.receive({b.range(5000, 7), b.range(0, 4000)}, 42), 0);
    ASSERT_EQ(a.run(IBV_WR_SEND_WITH_IMM, {a.range(0, 1), a.range(1, 1999), a.range(2000, 1000)},
                    {}, [](ibv_send_wr& request) { request.imm_data = 77; }),
              IBV_WC_SUCCESS);
    const ibv_wc wc = b.completion();
    EXPECT_EQ(wc.opcode, IBV_WC_RECV);
    EXPECT_EQ(wc.wr_id, 42);
    EXPECT_EQ(wc.byte_len, 3000);
    EXPECT_EQ(wc.qp_num, b.qp->qp_num);
    EXPECT_NE(wc.wc_flags & IBV_WC_WITH_IMM, 0);
    EXPECT_EQ(wc.imm_data, 77);
    EXPECT_EQ(b.bytes(5000, 7), a.bytes(0, 7));
    EXPECT_EQ(b.bytes(0, 2993), a.bytes(7, 2993));
    EXPECT_EQ(b.memory[2993], 0);
}

TEST(Transfer, AnEmptySendCompletesAReceive) {
    auto [a, b] = Pair();
    ASSERT_EQ(b.receive({}, 5), 0);
    ASSERT_EQ(a.run(IBV_WR_SEND, {}), IBV_WC_SUCCESS);
    const ibv_wc wc = b.completion();
    EXPECT_EQ(wc.wr_id, 5);
    EXPECT_EQ(wc.byte_len, 0);
}

TEST(Transfer, InlineDataIsCopiedWhenPosted) {
    auto [a, b] = Pair();
    Bytes unregistered = pattern(48, 2);
    ASSERT_EQ(a.post(IBV_WR_SEND, {{reinterpret_cast<uintptr_t>(unregistered.data()), 48, 0}}, {},
                     [](ibv_send_wr& request) { request.send_flags |= IBV_SEND_INLINE; }),
              0);
    unregistered.assign(48, 0);
    ASSERT_EQ(b.receive({b.range(0, 48)}), 0);
    EXPECT_EQ(b.completion().status, IBV_WC_SUCCESS);
    EXPECT_EQ(b.bytes(0, 48), pattern(48, 2));
}

TEST(Transfer, AReadSeesTheWritesBeforeIt) {
    auto [a, b] = Pair();
    a.fill(0, pattern(50000, 3));
    ASSERT_EQ(a.post(IBV_WR_RDMA_WRITE, {a.range(0, 50000)}, b.remote(3),
                     [](ibv_send_wr& request) { request.send_flags = 0; }),
              0);
    ASSERT_EQ(a.post(IBV_WR_RDMA_READ, {a.range(100000, 50000)}, b.remote(3)), 0);
    const ibv_wc wc = a.completion();
    EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
    EXPECT_EQ(wc.opcode, IBV_WC_RDMA_READ);
    EXPECT_EQ(a.bytes(100000, 50000), pattern(50000, 3));
    EXPECT_FALSE(b.poll(5ms));
}

TEST(Transfer, AWriteWithImmediateTakesAReceiveButNotItsBuffer) {
    auto [a, b] = Pair();
    a.fill(0, pattern(100, 4));
    ASSERT_EQ(b.receive({b.range(1000, 100)}), 0);
    ASSERT_EQ(a.run(IBV_WR_RDMA_WRITE_WITH_IMM, {a.range(0, 100)}, b.remote()), IBV_WC_SUCCESS);
    const ibv_wc wc = b.completion();
    EXPECT_EQ(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
    EXPECT_EQ(wc.byte_len, 100);
    EXPECT_EQ(b.bytes(0, 100), pattern(100, 4));
    EXPECT_EQ(b.bytes(1000, 100), Bytes(100));
}

TEST(Transfer, AtomicsReturnTheOldValue) {
    Pair pair;
    const auto atomic = [&](ibv_wr_opcode opcode, uint64_t operand, uint64_t swap) {
        EXPECT_EQ(pair.a.run(opcode, {pair.a.range(0, 8)}, pair.b.remote(),
                             [&](ibv_send_wr& request) {
                                 request.wr.atomic.compare_add = operand;
                                 request.wr.atomic.swap = swap;
                             }),
                  IBV_WC_SUCCESS);
        uint64_t old = 0;
        std::memcpy(&old, pair.a.memory.data(), sizeof old);
        return old;
    };
    EXPECT_EQ(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 5, 0), 0);
    EXPECT_EQ(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 4, 100), 5);
    EXPECT_EQ(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 5, 9), 5);
    EXPECT_EQ(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0), 9);
}

TEST(Transfer, SendsKeepTheirOrderAndWaitForReceives) {
    auto [a, b] = Pair();
    a.fill(0, pattern(20, 5));
    for (size_t i = 0; i < 20; ++i) ASSERT_EQ(a.post(IBV_WR_SEND, {a.range(i, 1)}), 0);
    std::this_thread::sleep_for(20ms);
    // From here on the sender calls no verb.
    for (size_t i = 0; i < 20; ++i) ASSERT_EQ(b.receive({b.range(i, 1)}, i), 0);
    for (size_t i = 0; i < 20; ++i) EXPECT_EQ(b.completion().wr_id, i);
    EXPECT_EQ(b.bytes(0, 20), pattern(20, 5));
}

TEST(Transfer, ASendWaitsForThePeerToBeReady) {
    Host a;
    Host b;
    a.connect(b.address());
    ASSERT_EQ(a.post(IBV_WR_RDMA_WRITE, {a.range(0, 8)}, b.remote()), 0);
    EXPECT_FALSE(a.poll(10ms));
    b.connect(a.address());
    EXPECT_EQ(a.completion().status, IBV_WC_SUCCESS);
}

TEST(Transfer, ADatagramCanBeAnsweredFromItsCompletion) {
    auto [a, b] = Pair({.type = IBV_QPT_UD});
    const auto to = [](ibv_ah* ah, uint32_t qp_number, uint32_t qkey) {
        return [=](ibv_send_wr& request) { request.wr.ud = {ah, qp_number, qkey}; };
    };
    ibv_ah_attr route = a.route_to(b.address());
    const Owned<ibv_ah> there(ibv_create_ah(a.pd.get(), &route));
    ASSERT_TRUE(there);
    a.fill(0, pattern(100, 6));
    ASSERT_EQ(b.receive({b.range(0, 140)}), 0);
    EXPECT_EQ(a.run(IBV_WR_SEND, {a.range(0, 9)}, {}, to(there.get(), b.qp->qp_num, kQkey + 1)),
              IBV_WC_SUCCESS);
    EXPECT_EQ(a.run(IBV_WR_SEND, {a.range(0, 100)}, {}, to(there.get(), b.qp->qp_num, kQkey)),
              IBV_WC_SUCCESS);
    ibv_wc wc = b.completion();
    EXPECT_EQ(wc.byte_len, 140);
    EXPECT_EQ(wc.src_qp, a.qp->qp_num);
    EXPECT_EQ(b.bytes(40, 100), pattern(100, 6));

    const Owned<ibv_ah> back(
        ibv_create_ah_from_wc(b.pd.get(), &wc, reinterpret_cast<ibv_grh*>(b.memory.data()), 1));
    ASSERT_TRUE(back);
    ASSERT_EQ(a.receive({a.range(1000, 140)}), 0);
    EXPECT_EQ(b.run(IBV_WR_SEND, {b.range(40, 100)}, {}, to(back.get(), wc.src_qp, kQkey)),
              IBV_WC_SUCCESS);
    EXPECT_EQ(a.completion().status, IBV_WC_SUCCESS);
    EXPECT_EQ(a.bytes(1040, 100), pattern(100, 6));
}

TEST(Events, AnArmedQueueWakesItsChannelOnce) {
    Pair pair;
    Host& b = pair.b;
    ASSERT_EQ(ibv_req_notify_cq(b.cq.get(), 0), 0);
    EXPECT_FALSE(is_readable(b.channel->fd, 5ms));
    ASSERT_EQ(send_checked(pair), IBV_WC_SUCCESS);
    ASSERT_TRUE(is_readable(b.channel->fd, 10s));
    ibv_cq* cq = nullptr;
    void* user = nullptr;
    ASSERT_EQ(ibv_get_cq_event(b.channel.get(), &cq, &user), 0);
    ibv_ack_cq_events(cq, 1);
    EXPECT_EQ(cq, b.cq.get());
    EXPECT_EQ(user, &b);
    ASSERT_EQ(send_checked(pair), IBV_WC_SUCCESS);
    EXPECT_FALSE(is_readable(b.channel->fd, 5ms));
}

TEST(Events, ArmingForSolicitedIgnoresOtherMessages) {
    Pair pair;
    auto& [a, b] = pair;
    ASSERT_EQ(ibv_req_notify_cq(b.cq.get(), 1), 0);
    ASSERT_EQ(send_checked(pair), IBV_WC_SUCCESS);
    EXPECT_FALSE(is_readable(b.channel->fd, 5ms));
    ASSERT_EQ(b.receive({}), 0);
    ASSERT_EQ(a.run(IBV_WR_SEND, {}, {},
                    [](ibv_send_wr& request) { request.send_flags |= IBV_SEND_SOLICITED; }),
              IBV_WC_SUCCESS);
    EXPECT_TRUE(is_readable(b.channel->fd, 10s));
}

TEST(Events, AnSrqReportsItsLimit) {
    Pair pair({.srq = true});
    auto& [a, b] = pair;
    for (int i = 0; i < 3; ++i) ASSERT_EQ(b.receive({b.range(0, 64)}), 0);
    ibv_srq_attr attr{0, 0, 2};
    ASSERT_EQ(ibv_modify_srq(b.srq.get(), &attr, IBV_SRQ_LIMIT), 0);
    ASSERT_EQ(a.run(IBV_WR_SEND, {a.range(0, 8)}), IBV_WC_SUCCESS);
    EXPECT_FALSE(is_readable(b.context->async_fd, 5ms));
    ASSERT_EQ(a.run(IBV_WR_SEND, {a.range(0, 8)}), IBV_WC_SUCCESS);
    const ibv_async_event event = b.async_event();
    EXPECT_EQ(event.event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
    EXPECT_EQ(event.element.srq, b.srq.get());
}

TEST(Queues, ResizingKeepsCompletions) {
    auto [a, b] = Pair({.cq_entries = 4});
    for (int i = 0; i < 9; ++i) {
        if (i == 3) {
            ASSERT_EQ(ibv_resize_cq(b.cq.get(), 100), 0);
        }
        ASSERT_EQ(b.receive({}, i), 0);
        ASSERT_EQ(a.run(IBV_WR_SEND, {}), IBV_WC_SUCCESS);
    }
    for (int i = 0; i < 9; ++i) EXPECT_EQ(b.completion().wr_id, i);
}

}  // namespace
}  // namespace verbs_test
