// libmlx5's own verbs on the ConnectX model.
#include <fcntl.h>
#include <sys/mman.h>

#include "tests/verbs/connectx_rig.h"
#include "tests/verbs/softhca_child.h"

namespace verbs_test {
namespace {

TEST_F(Connectx, DevicesComeInTheProfilesOrderWithItsTables) {
    use_device(
        "[device far]\ntransport = iwarp\n[device b]\n[port 2]\npkeys = 0xffff 0x8123\n[device a]");
    EXPECT_STREQ(open_device(0)->device->name, "soft0");
    EXPECT_STREQ(open_device(2)->device->name, "a");
    EXPECT_THROW(open_device(3), std::system_error);
    EXPECT_EQ(ibv_get_pkey_index(open_device(1).get(), 2, htobe16(0x8123)), 1);
}

TEST_F(Connectx, TheProviderLearnsFromTheFirmwareWhetherDataIsInOrder) {
    EXPECT_FALSE(promises_order(Pair().b));
    use_device("in_order = yes");
    Pair pair;
    EXPECT_EQ(promises_order(pair.b), kCanPromiseOrder);
    EXPECT_EQ(send_checked(pair, 10000), IBV_WC_SUCCESS);
    MODEL(softhca_set_hostile)(1);
    EXPECT_FALSE(promises_order(pair.b));
    MODEL(softhca_set_hostile)(0);
}

TEST_F(Connectx, ExtendedVerbsWorkInAThreadDomain) {
    Host a;
    Host b;
    ibv_td_init_attr thread{};
    ibv_parent_domain_init_attr domain{};
    domain.pd = a.pd.get();
    domain.td = ibv_alloc_td(a.context.get(), &thread);
    ASSERT_TRUE(domain.td);
    Owned<ibv_pd> parent(ibv_alloc_parent_domain(a.context.get(), &domain));
    ibv_cq_init_attr_ex queue{};
    queue.cqe = 15;
    queue.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS;
    queue.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
    ibv_cq_ex* cq = ibv_create_cq_ex(a.context.get(), &queue);
    ASSERT_TRUE(parent && cq);
    const Owned<ibv_cq> owned(ibv_cq_ex_to_cq(cq));
    ibv_qp_init_attr_ex init{};
    init.send_cq = init.recv_cq = owned.get();
    init.cap = {8, 0, 1, 0, 200};
    init.qp_type = IBV_QPT_RC;
    init.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    init.pd = parent.get();
    init.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
    a.qp.reset(ibv_create_qp_ex(a.context.get(), &init));
    ASSERT_TRUE(a.qp);
    a.connect(b.address());
    b.connect(a.address());

    // Entries of every size wrap round both queues many times.
    ibv_qp_ex* qp = ibv_qp_to_qp_ex(a.qp.get());
    for (size_t size = 1; size <= 200; ++size) {
        Bytes data = pattern(size, size);
        ibv_wr_start(qp);
        qp->wr_id = size;
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_write(qp, b.remote().key, b.remote().address);
        ibv_wr_set_inline_data(qp, data.data(), size);
        EXPECT_EQ(ibv_wr_complete(qp), 0);
        settle();
        ibv_poll_cq_attr none{};
        if (ibv_start_poll(cq, &none) != 0) {
            ADD_FAILURE() << "settling left no completion";
            break;
        }
        EXPECT_EQ(cq->wr_id, size);
        EXPECT_EQ(cq->status, IBV_WC_SUCCESS);
        ibv_end_poll(cq);
        EXPECT_EQ(b.bytes(0, size), data);
    }
    a.qp.reset();
    parent.reset();
    EXPECT_EQ(ibv_dealloc_td(domain.td), 0);
}

TEST_F(Connectx, CountersWrapAtSixteenBits) {
    constexpr uint32_t kDepth = 1024;
    Pair pair({.cq_entries = kDepth, .depth = kDepth},
              {.srq = true, .cq_entries = kDepth, .depth = kDepth});
    auto& [a, b] = pair;
    for (uint64_t sent = 0; sent < 66000; sent += kDepth) {
        for (uint64_t i = 0; i < kDepth; ++i) {
            ASSERT_EQ(b.receive({}, sent + i), 0);
            ASSERT_EQ(a.post(IBV_WR_SEND, {}, {},
                             [&](ibv_send_wr& request) {
                                 request.send_flags = i == kDepth - 1 ? IBV_SEND_SIGNALED : 0;
                             }),
                      0);
        }
        ASSERT_EQ(a.completion().status, IBV_WC_SUCCESS);
        for (uint64_t i = 0; i < kDepth; ++i) ASSERT_EQ(b.completion().wr_id, sent + i);
    }
    EXPECT_EQ(send_checked(pair), IBV_WC_SUCCESS);
}

// The receiver's model has been idle, and so looks at its doorbell records only rarely.
TEST_F(Connectx, AReceiveCountsAsSoonAsItIsPosted) {
    constexpr int kRounds = 20;
    for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UD}) {
        const Options options{.type = type, .rnr_retries = 0};
        Child child([&](Child& parent) {
            Host host(options);
            parent.meet(host);
            parent.exchange(host.address());
            for (int round = 0; round < kRounds; ++round) {
                usleep(10000);
                parent.exchange(host.receive({host.range(0, 48)}));
                parent.exchange(host.completion().status);
            }
        });
        Host host(options);
        child.meet(host);
        const Address peer = child.exchange(host.address());
        ibv_ah_attr route = host.route_to(peer);
        const Owned<ibv_ah> ah(ibv_create_ah(host.pd.get(), &route));
        for (int round = 0; round < kRounds; ++round) {
            ASSERT_EQ(child.exchange(0), 0);
            ASSERT_EQ(host.post(IBV_WR_SEND, {host.range(0, 8)}, {},
                                [&](ibv_send_wr& request) {
                                    request.wr.ud = {ah.get(), peer.qp_number, kQkey};
                                }),
                      0);
            settle();
            ASSERT_EQ(host.completion().status, IBV_WC_SUCCESS);
            ASSERT_EQ(child.exchange(IBV_WC_SUCCESS), IBV_WC_SUCCESS);
        }
    }
}

TEST_F(Connectx, DestroyingAQueuePairFreesItsEntriesOfAnSrq) {
    Host a;
    Host b({.srq = true, .depth = 3});
    for (int round = 0; round < 12; ++round) {
        a.connect(b.address());
        b.connect(a.address());
        ASSERT_EQ(b.receive({}), 0) << round;
        ASSERT_EQ(a.run(IBV_WR_SEND, {}), IBV_WC_SUCCESS);
        ibv_qp_init_attr init = b.qp_settings();
        b.qp.reset(ibv_create_qp(b.pd.get(), &init));
        a.move_to(IBV_QPS_RESET);
    }
    EXPECT_FALSE(b.poll(0ms));
}

TEST_F(Connectx, EventsOutnumberTheSocketAndGoWithTheirObject) {
    Host host({.srq = true});
    std::vector<Owned<ibv_qp>> qps(600);
    ibv_qp_attr error{};
    error.qp_state = IBV_QPS_ERR;
    for (Owned<ibv_qp>& qp : qps) {
        ibv_qp_init_attr init = host.qp_settings();
        init.cap = {1, 0, 1, 0, 0};
        qp.reset(ibv_create_qp(host.pd.get(), &init));
        ASSERT_TRUE(qp && ibv_modify_qp(qp.get(), &error, IBV_QP_STATE) == 0);
    }
    for (size_t i = 0; i < qps.size(); i += 10) qps[i].reset();
    std::erase(qps, nullptr);
    for (const Owned<ibv_qp>& qp : qps) {
        const ibv_async_event event = host.async_event();
        EXPECT_EQ(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
        ASSERT_EQ(event.element.qp, qp.get());
    }
    EXPECT_FALSE(is_readable(host.context->async_fd, 0ms));
}

TEST_F(Connectx, AnOverrunBreaksTheQueue) {
    auto [a, b] = Pair({.cq_entries = 3}, {});
    testing::internal::CaptureStderr();
    for (int i = 0; i < 5; ++i) EXPECT_EQ(a.post(IBV_WR_RDMA_WRITE, {}), 0);
    EXPECT_EQ(a.async_event().event_type, IBV_EVENT_CQ_ERR);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "4 entries overran",
                        testing::internal::GetCapturedStderr());
}

TEST_F(Connectx, FaultsAndControlsTakeTheProvidersContext) {
    Pair pair(kImpatient);
    auto& [a, b] = pair;
    ASSERT_EQ(MODEL(softhca_arm_context_faults)(a.context.get(), "lost_ack"), 0);
    EXPECT_EQ(b.run(IBV_WR_RDMA_WRITE, {}), IBV_WC_SUCCESS);
    EXPECT_EQ(a.run(IBV_WR_RDMA_WRITE, {}), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(MODEL(softhca_fail_queue_pairs)(b.context.get()), 1);
    EXPECT_EQ(b.async_event().element.qp, b.qp.get());
    ASSERT_EQ(MODEL(softhca_set_context_link)(b.context.get(), 1, SOFTHCA_LINK_DOWN), 0);
    const ibv_async_event event = b.async_event();
    EXPECT_EQ(event.event_type, IBV_EVENT_PORT_ERR);
    EXPECT_EQ(event.element.port_num, 1);
}

TEST_F(Connectx, RegionsCanBeRelaxedOrADmabuf) {
    use_device("dmabuf = yes");
    const int64_t relaxed = total("relaxed_registrations");
    auto [a, b] = Pair({.region_rights = kAllRights | IBV_ACCESS_RELAXED_ORDERING}, {});
    EXPECT_EQ(total("relaxed_registrations") - relaxed, 1);
    EXPECT_FALSE(ibv_reg_dmabuf_mr(b.pd.get(), 0, 100, 0, -1, kAllRights));
    EXPECT_EQ(errno, EBADF);
    const int fd = memfd_create("device", MFD_CLOEXEC);
    ASSERT_EQ(ftruncate(fd, 100), 0);
    const Owned<ibv_mr> mr(ibv_reg_dmabuf_mr(b.pd.get(), 0, 100, 1U << 20U, fd, kAllRights));
    ASSERT_TRUE(mr);
    a.fill(0, pattern(100, 1));
    ASSERT_EQ(a.run(IBV_WR_RDMA_WRITE, {a.range(0, 100)}, {1U << 20U, mr->rkey}), IBV_WC_SUCCESS);
    Bytes on_device(100);
    EXPECT_EQ(read(fd, on_device.data(), 100), 100);
    EXPECT_EQ(on_device, pattern(100, 1));
    close(fd);
}

// The case connectx/counted has callgrind collect inside this function.
[[gnu::noinline]] int counted_verbs(ibv_qp* qp, ibv_send_wr* request, ibv_cq* cq) {
    ibv_send_wr* bad = nullptr;
    ibv_wc wc{};
    return ibv_poll_cq(cq, 1, &wc) == 1 && ibv_post_send(qp, request, &bad) == 0 ? 1 : 0;
}

TEST_F(Connectx, AfterSettlingNoPollIsIdle) {
    auto [a, b] = Pair();
    ibv_send_wr request{};
    ASSERT_EQ(
        a.post(IBV_WR_RDMA_WRITE, {}, b.remote(), [&](ibv_send_wr& first) { request = first; }), 0);
    for (int i = 0; i < 100; ++i) {
        settle();
        ASSERT_EQ(counted_verbs(a.qp.get(), &request, a.cq.get()), 1);
    }
}

// The same sizes as `queue_memory = mlx5` gives without the provider.
TEST_F(Connectx, TheProvidersBuffersArePinnedUntilTheDeviceIsClosed) {
    const int64_t before = total("pinned_queue_bytes");
    Owned<ibv_context> context = open_device();
    ibv_pd* pd = ibv_alloc_pd(context.get());
    ibv_cq* cq = ibv_create_cq(context.get(), 8192, nullptr, nullptr, 0);
    ibv_srq_init_attr shared{nullptr, {512, 1, 0}};
    ibv_qp_init_attr init{nullptr,    cq, cq, ibv_create_srq(pd, &shared), {256, 0, 1, 0, 256},
                          IBV_QPT_RC, 0};
    ASSERT_TRUE(ibv_create_qp(pd, &init));
    EXPECT_EQ(total("pinned_queue_bytes") - before, (1024 + 64 + 128) << 10);
    context.reset();
    EXPECT_EQ(total("pinned_queue_bytes"), before);
    EXPECT_EQ(total("live_qps"), 0);
}

}  // namespace
}  // namespace verbs_test
