// librdmacm on every RoCE and iWARP device.
#include "tests/verbs/cm_rig.h"

namespace verbs_test {
namespace {

Bytes first(Bytes bytes, size_t count) {
    bytes.resize(count);
    return bytes;
}

TEST(Cm, ConnectsQueuePairsThatTheCallerMade) {
    CmPair pair;
    Host& a = pair.a;
    Host& b = pair.b;
    EXPECT_EQ(pair.request_data, first(pattern(20, 1), is_iwarp(a) ? 20 : 56));
    EXPECT_EQ(pair.reply_data, first(pattern(30, 2), is_iwarp(a) ? 30 : 196));
    EXPECT_EQ(pair.passive->context, &pair.server);
    a.fill(0, pattern(5000, 3));
    ASSERT_EQ(b.receive({b.range(0, 5000)}), 0);
    ASSERT_EQ(a.run(IBV_WR_SEND, {a.range(0, 5000)}), IBV_WC_SUCCESS);
    ASSERT_EQ(b.completion().status, IBV_WC_SUCCESS);
    ASSERT_EQ(b.run(IBV_WR_RDMA_READ, {b.range(5000, 5000)}, a.remote()), IBV_WC_SUCCESS);
    EXPECT_EQ(b.bytes(0, 5000), pattern(5000, 3));
    EXPECT_EQ(b.bytes(5000, 5000), pattern(5000, 3));
}

class ManagedQp {
public:
    explicit ManagedQp(rdma_cm_id* id)
        : id_(id),
          pd_(ibv_alloc_pd(id->verbs)),
          cq_(ibv_create_cq(id->verbs, 8, nullptr, nullptr, 0)) {
        ibv_qp_init_attr init{nullptr,         cq_.get(),  cq_.get(), nullptr,
                              {2, 2, 1, 1, 0}, IBV_QPT_RC, 1};
        must(rdma_create_qp(id, pd_.get(), &init) == 0, "rdma_create_qp");
    }
    ~ManagedQp() { rdma_destroy_qp(id_); }
    ManagedQp(const ManagedQp&) = delete;
    ManagedQp& operator=(const ManagedQp&) = delete;

    ibv_sge room() { return {reinterpret_cast<uintptr_t>(&word_), sizeof word_, mr_->lkey}; }

    ibv_wc_status next_status() {
        ibv_wc wc{};
        must(eventually([&] { return ibv_poll_cq(cq_.get(), 1, &wc) == 1; }), "no completion came");
        return wc.status;
    }

private:
    rdma_cm_id* id_;
    Owned<ibv_pd> pd_;
    Owned<ibv_cq> cq_;
    uint64_t word_ = 0;
    Owned<ibv_mr> mr_{ibv_reg_mr(pd_.get(), &word_, sizeof word_, IBV_ACCESS_LOCAL_WRITE)};
};

TEST(Cm, RunsItsOwnQueuePairsFromConnectionToFlush) {
    CmSide client;
    CmSide server;
    rdma_cm_id* active = client.resolve(server.listen(Host()));
    ManagedQp sender(active);
    ASSERT_EQ(rdma_connect(active, nullptr), 0);
    rdma_cm_id* passive = server.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
    ManagedQp receiver(passive);
    ibv_sge room = receiver.room();
    ibv_recv_wr second{0, nullptr, &room, 1};
    ibv_recv_wr receives{0, &second, &room, 1};
    ibv_recv_wr* bad_receive = nullptr;
    ASSERT_EQ(ibv_post_recv(passive->qp, &receives, &bad_receive), 0);
    ASSERT_EQ(rdma_accept(passive, nullptr), 0);
    client.expect(RDMA_CM_EVENT_ESTABLISHED);
    server.expect(RDMA_CM_EVENT_ESTABLISHED);

    ibv_send_wr send{};
    send.opcode = IBV_WR_SEND;
    ibv_send_wr* bad_send = nullptr;
    ASSERT_EQ(ibv_post_send(active->qp, &send, &bad_send), 0);
    EXPECT_EQ(sender.next_status(), IBV_WC_SUCCESS);
    EXPECT_EQ(receiver.next_status(), IBV_WC_SUCCESS);

    ASSERT_EQ(rdma_disconnect(active), 0);
    server.expect(RDMA_CM_EVENT_DISCONNECTED);
    rdma_disconnect(passive);  // an iWARP connection is over already, and may say so
    client.expect(RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(receiver.next_status(), IBV_WC_WR_FLUSH_ERR);
}

TEST(Cm, ARejectionCarriesPrivateData) {
    const Host host;
    CmSide client;
    CmSide server;
    rdma_cm_id* active = client.resolve(server.listen(host));
    rdma_conn_param request = parameters(*host.qp, {});
    ASSERT_EQ(rdma_connect(active, &request), 0);
    ASSERT_EQ(rdma_reject(server.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id, pattern(9, 4).data(), 9),
              0);
    const CmEvent event = client.expect(RDMA_CM_EVENT_REJECTED);
    EXPECT_EQ(event.status, is_iwarp(host) ? -ECONNRESET : 28);
    EXPECT_EQ(first(event.data, 9), pattern(9, 4));
}

TEST(Cm, DestroyingAnIdentifierDisconnectsItsPeer) {
    CmPair pair;
    pair.client.destroy(pair.active);
    EXPECT_EQ(pair.server.next().type, RDMA_CM_EVENT_DISCONNECTED);
}

TEST(Cm, APortIsBoundOnce) {
    CmSide side;
    sockaddr_in taken = side.listen(Host());
    EXPECT_EQ(rdma_bind_addr(side.make_id(), reinterpret_cast<sockaddr*>(&taken)), -1);
    EXPECT_TRUE(errno == EADDRINUSE || errno == EADDRNOTAVAIL);
}

}  // namespace
}  // namespace verbs_test
