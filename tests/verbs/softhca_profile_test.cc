// Profiles, and the connection manager's knobs.
#include <fcntl.h>

#include "tests/verbs/cm_rig.h"
#include "tests/verbs/softhca_rig.h"

namespace verbs_test {
namespace {

using Profiles = Softhca;
using Clock = std::chrono::steady_clock;

Options impatient(const std::function<void(Options&)>& adjust) {
    Options options = kImpatient;
    adjust(options);
    return options;
}

ibv_wc_status send_between(const Options& from, const Options& to, size_t size = 64) {
    Pair pair(from, to);
    return send_checked(pair, size);
}

TEST_F(Profiles, TextIsReadAsPeopleTypeIt) {
    ASSERT_EQ(softhca_load_profile("\xef\xbb\xbfVersion=1\r\n\r\n [ Device  Big_0 ] ; ours\r\n"
                                   "\tMAX_QP_WR = 2K # deep\r\n  vendor: \"0x02C9\"\r\n"
                                   "[PORT 2]\r\nState = Down"),
              0);
    const Owned<ibv_context> context = open_device();
    ibv_device_attr device{};
    ibv_port_attr port{};
    ASSERT_EQ(ibv_query_device(context.get(), &device), 0);
    ASSERT_EQ(ibv_query_port(context.get(), 2, &port), 0);
    EXPECT_STREQ(context->device->name, "Big_0");
    EXPECT_EQ(device.max_qp_wr, 2048);
    EXPECT_EQ(device.vendor_id, 0x2c9);
    EXPECT_EQ(port.state, IBV_PORT_DOWN);
}

TEST_F(Profiles, ABadOneNamesTheLineAndTheField) {
    for (const auto& [text, complaint] :
         {std::pair{"[device a]", "starts with \"version = 1\""},
          {"version = 2", "profile:1: version: \"2\" is not 1"},
          {"version = 1\n[port 1]", "profile:2: \"port 1\" is not [device NAME]"},
          {"version = 1\n[device a]\n\nmax_sge = -1", "profile:4: max_sge: \"-1\" is not"},
          {"version = 1\n[device a]\nlid = 1", "profile:3: unknown key \"lid\""},
          {"version = 1\n[device a]\nud = no\nud = yes", "profile:4: \"ud\" is set twice"},
          {"version = 1\n[device a]\n[device a]", "profile:3: there is already"},
          {"version = 1\n[device a]\n[port 5]", "profile:3: a device has ports 1 to 4"},
          {"version = 1\n[device a]\n[port 1]\ngid.0 = 1.2.3", "profile:4: gid.0: \"1.2.3\""},
          {"version = 1\nhello", "profile:2: \"hello\" is neither"}}) {
        testing::internal::CaptureStderr();
        EXPECT_EQ(softhca_load_profile(text), EINVAL);
        EXPECT_PRED_FORMAT2(testing::IsSubstring, complaint,
                            testing::internal::GetCapturedStderr());
    }
}

TEST_F(Profiles, LimitsAndMissingFeaturesRefuseCreation) {
    const Options srq{.srq = true};
    const Options ud{.type = IBV_QPT_UD};
    for (const auto& [lines, options] : {std::pair{"max_inline = 47", Options{}},
                                         {"max_sge = 2", {}},
                                         {"max_qp_wr = 31", {}},
                                         {"max_cqe = 255", {}},
                                         {"max_mr = 0", {}},
                                         {"max_registered_bytes = 128K", {}},
                                         {"open_error = EACCES", {}},
                                         {"max_srq_wr = 31", srq},
                                         {"srq = no", srq},
                                         {"srq = fails", srq},
                                         {"ud = no", ud},
                                         {"ud = fails", ud},
                                         {"transport = iwarp", ud}}) {
        use_device(lines);
        EXPECT_THROW(Host{options}, std::system_error) << lines;
    }
    use_device("max_inline = 48\nmax_sge = 3\nmax_qp_wr = 32\nmax_cqe = 256\nmax_mr = 1");
    EXPECT_NO_THROW(Host{srq});
}

TEST_F(Profiles, LimitsAndMissingFeaturesRefuseRequests) {
    use_device("atomics = no\nmax_sge_rd = 1\nmax_msg_sz = 1000");
    Pair pair;
    auto& [a, b] = pair;
    EXPECT_EQ(a.post(IBV_WR_ATOMIC_FETCH_AND_ADD, {a.range(0, 8)}, b.remote()), EINVAL);
    EXPECT_EQ(a.post(IBV_WR_RDMA_READ, {a.range(0, 8), a.range(8, 8)}, b.remote()), EINVAL);
    EXPECT_EQ(send_checked(pair, 1000), IBV_WC_SUCCESS);
    EXPECT_EQ(send_checked(pair, 1001), IBV_WC_LOC_LEN_ERR);
    use_device("atomics = fails");
    auto [c, d] = Pair();
    EXPECT_EQ(c.run(IBV_WR_ATOMIC_FETCH_AND_ADD, {c.range(0, 8)}, d.remote()),
              IBV_WC_LOC_QP_OP_ERR);
}

TEST_F(Profiles, WiresKeepEqualLidsApart) {
    use_device(
        "[port 1]\nlid = 5\nwire = left\n[port 2]\nlid = 5\nwire = right\n[port 3]\nwire = left");
    const auto port = [](uint8_t number) {
        return impatient([=](Options& o) { o.port = number; });
    };
    EXPECT_EQ(send_between(port(3), port(1)), IBV_WC_SUCCESS);
    EXPECT_EQ(send_between(port(3), port(2)), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Profiles, PartitionKeysMatchByValueAndNeedOneFullMember) {
    use_device("[port 1]\npkeys = 0x7fff, 0x8001, 0x0001");
    const auto key = [](uint16_t index) {
        return impatient([=](Options& o) { o.pkey_index = index; });
    };
    EXPECT_EQ(send_between(key(2), key(1)), IBV_WC_SUCCESS);
    EXPECT_EQ(send_between(key(0), key(0)), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Profiles, RoceNeedsMatchingGidsAndRoutesOnlyVersion2) {
    const std::string table =
        "gid.0 = link-local\ngid.2 = ipv4 v1\ngid.3 = ipv4 v2 ifindex=7\ngid.4 = ipv6\n";
    use_device("transport = roce\n[port 1]\ndrop_link_local = yes\ngid.5 = error\n" + table +
               "[port 2]\nsegment = far\n" + table);
    const auto gid = [](int index, uint8_t port = 1) {
        return impatient([=](Options& o) { o.gid_index = index, o.port = port; });
    };
    EXPECT_EQ(send_between(gid(2), gid(2)), IBV_WC_SUCCESS);
    EXPECT_EQ(send_between(gid(3), gid(3, 2)), IBV_WC_SUCCESS);
    EXPECT_EQ(send_between(gid(2), gid(2, 2)), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(send_between(gid(0), gid(0)), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(send_between(gid(3), gid(4)), IBV_WC_RETRY_EXC_ERR);
    EXPECT_THROW(Pair{gid(1)}, std::system_error);

    const Owned<ibv_context> context = open_device();
    ibv_gid_entry entry{};
    EXPECT_EQ(ibv_query_gid_ex(context.get(), 1, 1, &entry, 0), ENODATA);
    EXPECT_EQ(ibv_query_gid_ex(context.get(), 1, 5, &entry, 0), EIO);
    ASSERT_EQ(ibv_query_gid_ex(context.get(), 1, 3, &entry, 0), 0);
    EXPECT_EQ(entry.gid_type, IBV_GID_TYPE_ROCE_V2);
    EXPECT_EQ(entry.ndev_ifindex, 7);
}

TEST_F(Profiles, ASlowedLinkTakesItsTime) {
    use_device("[port 1]\nlatency_us = 20000\nbytes_per_second = 1000000");
    Pair pair;
    const auto start = Clock::now();
    EXPECT_EQ(send_checked(pair, 30000), IBV_WC_SUCCESS);
    EXPECT_GE(Clock::now() - start, 50ms);
}

TEST_F(Profiles, OnIwarpTheInitiatorSpeaksFirstAndAMissingReceiveIsFatal) {
    use_device("transport = iwarp");
    CmPair pair;
    Host& a = pair.a;
    Host& b = pair.b;
    EXPECT_EQ(a.post(IBV_WR_SEND_WITH_IMM, {}), EINVAL);
    ASSERT_EQ(b.post(IBV_WR_RDMA_WRITE, {}), 0);
    EXPECT_FALSE(b.poll(20ms));
    EXPECT_EQ(a.run(IBV_WR_RDMA_WRITE, {}), IBV_WC_SUCCESS);
    EXPECT_EQ(b.completion().status, IBV_WC_SUCCESS);
    EXPECT_NE(a.run(IBV_WR_SEND, {}), IBV_WC_SUCCESS);
    EXPECT_EQ(b.state(), IBV_QPS_ERR);
    EXPECT_EQ(pair.server.next().type, RDMA_CM_EVENT_DISCONNECTED);
}

TEST_F(Profiles, OnIwarpAReadsSinkNeedsRemoteWriteAccess) {
    use_device("transport = iwarp");
    CmPair pair;
    Host& a = pair.a;
    a.mr.reset(ibv_reg_mr(a.pd.get(), a.memory.data(), 8, IBV_ACCESS_LOCAL_WRITE));
    EXPECT_EQ(a.run(IBV_WR_RDMA_READ, {a.range(0, 8)}, pair.b.remote()), IBV_WC_LOC_PROT_ERR);
}

TEST_F(Profiles, OnHostileIwarpAWriteCompletesBeforeItLands) {
    use_device("transport = iwarp\n[port 1]\nlatency_us = 200000");
    softhca_set_hostile(1);
    CmPair pair;
    pair.a.fill(0, pattern(8, 1));
    ASSERT_EQ(pair.a.run(IBV_WR_RDMA_WRITE, {pair.a.range(0, 8)}, pair.b.remote()), IBV_WC_SUCCESS);
    EXPECT_EQ(pair.b.bytes(0, 8), Bytes(8));
    pair.a.fill(0, Bytes(8));
    ASSERT_EQ(pair.a.run(IBV_WR_RDMA_READ, {pair.a.range(0, 8)}, pair.b.remote()), IBV_WC_SUCCESS);
    EXPECT_EQ(pair.a.bytes(0, 8), pattern(8, 1));
}

TEST_F(Profiles, TheConnectionManagerCanBeAbsentOrFailLookUps) {
    EXPECT_FALSE(rdma_create_event_channel());
    EXPECT_EQ(errno, ENODEV);
    use_device("transport = roce\ncm = no");
    EXPECT_FALSE(rdma_create_event_channel());

    use_device("transport = roce\ncm_lookup_failures = 0.5");
    CmSide side;
    sockaddr_in target = ip_of(Host());
    const auto resolves = [&] {
        EXPECT_EQ(
            rdma_resolve_addr(side.make_id(), nullptr, reinterpret_cast<sockaddr*>(&target), 1), 0);
        return side.next().type == RDMA_CM_EVENT_ADDR_RESOLVED;
    };
    int resolved = 0;
    for (int i = 0; i < 100; ++i) resolved += static_cast<int>(resolves());
    EXPECT_NEAR(resolved, 50, 20);
    target.sin_addr.s_addr = ~target.sin_addr.s_addr;
    for (int i = 0; i < 10; ++i) EXPECT_FALSE(resolves());
}

TEST_F(Profiles, ARequestIsRefusedWithNoListenerAndTimesOutWithNoAnswer) {
    use_device("transport = roce\ncm_timeout_ms = 20");
    const Host host;
    CmSide client;
    CmSide server;
    sockaddr_in target = server.listen(host);
    rdma_conn_param request = parameters(*host.qp, {});
    ASSERT_EQ(rdma_connect(client.resolve(target), &request), 0);
    EXPECT_EQ(client.expect(RDMA_CM_EVENT_UNREACHABLE).status, -ETIMEDOUT);
    target.sin_port = htobe16(9);
    ASSERT_EQ(rdma_connect(client.resolve(target), &request), 0);
    EXPECT_EQ(client.expect(RDMA_CM_EVENT_REJECTED).status, 8);
}

TEST_F(Profiles, AcceptsCanBeDelayed) {
    use_device("transport = roce\ncm_accept_delay_ms = 50");
    const auto start = Clock::now();
    const CmPair pair;
    EXPECT_GE(Clock::now() - start, 50ms);
}

TEST_F(Profiles, TheDisconnectEventComesEarlyLateOrNever) {
    const auto disconnected = [](const std::string& timing) {
        use_device("transport = roce\ncm_late_disconnect_ms = 50\ncm_disconnect_event = " + timing);
        softhca_use_fabric(nullptr);
        auto pair = std::make_unique<CmPair>();
        EXPECT_EQ(rdma_disconnect(pair->active), 0);
        return pair;
    };
    EXPECT_FALSE(is_readable(disconnected("normal")->client.channel->fd, 20ms));
    EXPECT_EQ(disconnected("early")->client.next().type, RDMA_CM_EVENT_DISCONNECTED);
    const auto start = Clock::now();
    EXPECT_EQ(disconnected("late")->server.next().type, RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_GE(Clock::now() - start, 50ms);

    const auto never = disconnected("never");
    ASSERT_EQ(fcntl(never->server.channel->fd, F_SETFL, O_NONBLOCK), 0);
    rdma_cm_event* event = nullptr;
    EXPECT_FALSE(
        eventually([&] { return rdma_get_cm_event(never->server.channel, &event) == 0; }, 100ms));
}

}  // namespace
}  // namespace verbs_test
