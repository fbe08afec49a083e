// What hardware charges for, and software devices do not. Times are checked only from below.
#include <sched.h>
#include <sys/resource.h>

#include <fstream>
#include <thread>

#include "tests/verbs/cm_rig.h"
#include "tests/verbs/softhca_child.h"
#include "tests/verbs/softhca_rig.h"

namespace verbs_test {
namespace {

using Costs = Softhca;

std::chrono::nanoseconds time_of(const std::function<void()>& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::steady_clock::now() - start;
}

Owned<ibv_qp> another_qp(Host& host, std::optional<ibv_qp_cap> cap = {}) {
    ibv_qp_init_attr init = host.qp_settings();
    init.cap = cap.value_or(init.cap);
    return Owned<ibv_qp>(ibv_create_qp(host.pd.get(), &init));
}

void limit_memlock(rlim_t bytes) {
    rlimit limit{};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    limit.rlim_cur = bytes;
    must(setrlimit(RLIMIT_MEMLOCK, &limit) == 0, "setrlimit");
}

TEST_F(Costs, CommandsAreCountedForTheDeviceThatRunsThem) {
    use_device("[device counted]");
    const int64_t before = total("commands");
    { const Pair made_and_destroyed({.device = 1}, {}); }
    EXPECT_EQ(total("commands") - before, 10);
    EXPECT_EQ(softhca_counter("commands", "counted", 0), 5);
    EXPECT_EQ(softhca_counter("created_qps", "counted", 0), 1);
}

TEST_F(Costs, ARegistrationTakesTimeByThePage) {
    use_device("register_us = 10000\nregister_page_ns = 20000");
    const Host host;
    std::vector<std::byte> memory(size_t{1000} * getpagesize());
    Owned<ibv_mr> region;
    const auto pin = [&] {
        region.reset(ibv_reg_mr(host.pd.get(), memory.data(), memory.size(), 0));
    };
    EXPECT_GE(time_of(pin), 30ms);
    EXPECT_TRUE(region);
}

TEST_F(Costs, TheConnectionManagersCommandsCount) {
    use_device("transport = iwarp");
    const int64_t before = total("commands");
    const CmPair pair;
    EXPECT_GE(total("commands") - before, 4);
}

TEST_F(Costs, ProcessesTakeTurnsAtTheirAdapter) {
    use_device("command_us = 20000");
    const auto work = [](Child& other) {
        Host host;
        const auto start = std::chrono::steady_clock::now();
        const auto first = std::min(start, other.exchange(start));
        for (int i = 0; i < 3; ++i) another_qp(host);
        other.exchange(true);
        return std::chrono::steady_clock::now() - first;
    };
    Child child(work);
    EXPECT_GE(work(child), 12 * 20ms);
}

TEST_F(Costs, ACommandHoldsUpNeitherTrafficNorAnotherAdapter) {
    use_device("command_us = 1\n[device other]\ncommand_us = 1");
    Child child([](Child& parent) {
        Pair pair;
        use_device("command_us = 1000000000");
        const int64_t before = total("commands");
        std::thread([] { const Host stuck; }).detach();
        must(eventually([&] { return total("commands") == before + 1; }), "the long command");
        std::this_thread::sleep_for(20ms);
        std::thread([&] { another_qp(pair.a); }).detach();
        must(eventually([&] { return total("commands") == before + 2; }), "the queued command");
        parent.exchange(send_checked(pair));
        pause();
    });
    EXPECT_EQ(child.exchange(IBV_WC_SUCCESS), IBV_WC_SUCCESS);
    Pair elsewhere({.device = 1});
    EXPECT_EQ(send_checked(elsewhere), IBV_WC_SUCCESS);
}

TEST_F(Costs, QueuesArePinnedAtTheirFamilysSizes) {
    if (getpagesize() != 4096) GTEST_SKIP() << "the sizes are for pages of 4 KiB";
    struct Sizes {
        const char* lines;
        int64_t qp_kib, cq_kib, srq_kib;
    };
    for (const Sizes& sizes : {Sizes{"queue_memory = none", 0, 0, 0},
                               {"queue_memory = mlx5", 128, 1024, 64},
                               {"queue_memory = mlx4", 256, 1024, 32},
                               {"queue_memory = irdma", 128, 516, 32},
                               {"queue_memory = bnxt_re", 72, 512, 128},
                               {"wqe_bytes = 64\ncqe_bytes = 16", 16, 256, 32}}) {
        SCOPED_TRACE(sizes.lines);
        use_device(sizes.lines);
        Host host;
        const int64_t before = total("pinned_queue_bytes");
        const auto kib_with = [&](const auto& queue) {
            return queue ? (total("pinned_queue_bytes") - before) / 1024 : -1;
        };
        ibv_srq_init_attr srq{nullptr, {512, 1, 0}};
        EXPECT_EQ(kib_with(another_qp(host, {{256, 0, 1, 0, 256}})), sizes.qp_kib);
        EXPECT_EQ(kib_with(Owned<ibv_cq>(ibv_create_cq(host.context.get(), 8192, {}, {}, 0))),
                  sizes.cq_kib);
        EXPECT_EQ(kib_with(Owned<ibv_srq>(ibv_create_srq(host.pd.get(), &srq))), sizes.srq_kib);
        EXPECT_EQ(total("pinned_queue_bytes"), before);
    }
}

TEST_F(Costs, QueuesAndRegionsShareTheMemlockLimit) {
    use_device("queue_memory = mlx5\nmemlock_binds_root = yes");
    Child child([](Child& parent) {
        Host host;
        const int64_t pinned = total("registered_bytes") + total("pinned_queue_bytes");
        limit_memlock(pinned + (128 << 10));
        const ibv_qp_cap cap{256, 0, 1, 0, 256};
        Owned<ibv_qp> last = another_qp(host, cap);
        parent.exchange(last && total("peak_pinned_bytes") == pinned + (128 << 10));
        parent.exchange(!another_qp(host, cap) && errno == ENOMEM);
        parent.exchange(!ibv_create_cq(host.context.get(), 1, {}, {}, 0) && errno == ENOMEM);
        parent.exchange(!ibv_reg_mr(host.pd.get(), host.memory.data(), 1, 0) && errno == ENOMEM);
        last.reset();
        parent.exchange(another_qp(host, cap) != nullptr);
    });
    for (int step = 0; step < 5; ++step) EXPECT_TRUE(child.exchange(true)) << step;
}

TEST_F(Costs, TheMemlockLimitBindsTheRootOfAUserNamespace) {
    Child child([](Child& parent) {
        const uid_t user = geteuid();
        if (!parent.exchange(unshare(CLONE_NEWUSER) == 0)) return;
        std::ofstream("/proc/self/uid_map") << "0 " + std::to_string(user) + " 1";
        limit_memlock(Host::kMemory * 3 / 2);
        const Host host;
        parent.exchange(!ibv_reg_mr(host.pd.get(), host.mr->addr, Host::kMemory, 0) &&
                        errno == ENOMEM);
    });
    if (!child.exchange(true)) GTEST_SKIP() << "needs user namespaces";
    EXPECT_EQ(child.exchange(true),
              std::getenv("SOFTHCA_TRUST_ROOT") == nullptr);  // NOLINT(*-mt-unsafe)
}

TEST_F(Costs, TheAdaptersQueuePairsAreSharedAndOutliveNoProcess) {
    use_device("adapter_qps = 3\n[device other]\nadapter_qps = 1");
    Child child([](Child& parent) {
        const Pair pair;
        parent.exchange(total("peak_qps"));
        pause();
    });
    EXPECT_EQ(child.exchange(int64_t{}), 2);
    Host host;
    EXPECT_FALSE(another_qp(host));
    EXPECT_EQ(errno, ENOMEM);
    EXPECT_NO_THROW(Host({.device = 1}));
    child.kill();
    const std::array more{another_qp(host), another_qp(host)};
    EXPECT_TRUE(more[0] && more[1]);
    EXPECT_FALSE(another_qp(host));
    host.qp.reset();
    EXPECT_TRUE(another_qp(host));
}

TEST_F(Costs, ANeighbourThatDoesNotAnswerBlocksAndFails) {
    use_device("transport = roce\n[port 1]\narp_timeout_ms = 30\n[port 2]\n[port 3]\nwire = other");
    Host host;
    const Host near({.port = 2});
    const Host far({.port = 3});
    const auto error_for = [&](const Host& peer) {
        ibv_ah_attr route = host.route_to(peer.address());
        return Owned<ibv_ah>(ibv_create_ah(host.pd.get(), &route)) ? 0 : errno;
    };
    const int64_t before = total("address_handles");
    EXPECT_EQ(error_for(near), 0);
    EXPECT_GE(time_of([&] { EXPECT_EQ(error_for(far), ETIMEDOUT); }), 30ms);
    softhca_set_link(nullptr, 2, SOFTHCA_LINK_SILENT);
    EXPECT_EQ(error_for(near), ETIMEDOUT);
    EXPECT_EQ(total("address_handles") - before, 3);
    EXPECT_THROW(host.connect(near.address()), std::system_error);
    EXPECT_EQ(host.state(), IBV_QPS_INIT);
    softhca_set_link(nullptr, 2, SOFTHCA_LINK_UP);
    EXPECT_NO_THROW(host.connect(near.address()));
    arm("slow_create_ah ms=40");
    EXPECT_GE(time_of([&] { EXPECT_EQ(error_for(near), 0); }), 40ms);
}

TEST_F(Costs, IgnoredInlineDataIsFetchedByItsKey) {
    use_device("inline = ignored");
    auto [a, b] = Pair();
    const auto inlined = [](ibv_send_wr& request) { request.send_flags |= IBV_SEND_INLINE; };
    ibv_sge range = a.range(0, 8);
    EXPECT_EQ(a.run(IBV_WR_RDMA_WRITE, {range}, b.remote(), inlined), IBV_WC_SUCCESS);
    range.lkey = 0;
    EXPECT_EQ(a.run(IBV_WR_RDMA_WRITE, {range}, b.remote(), inlined), IBV_WC_LOC_PROT_ERR);
}

TEST_F(Costs, PkeyQueriesAndCompletionVectorsShow) {
    use_device("[device tables]\ncomp_vectors = 4\n[port 1]\npkey_tbl_len = 128");
    const Owned<ibv_context> context = open_device(1);
    EXPECT_EQ(ibv_get_pkey_index(context.get(), 1, 0x1234), -1);
    EXPECT_EQ(softhca_counter("pkey_queries", "tables", 0), 129);
    for (const int vector : {1, 3, 4}) {
        const Owned<ibv_cq> cq(ibv_create_cq(context.get(), 1, {}, {}, vector));
        EXPECT_EQ(cq != nullptr, vector < 4);
    }
    EXPECT_EQ(softhca_counter("comp_vector_mask", "tables", 0), 0b1010);
}

TEST_F(Costs, XdrReadsAsNdrInTheOldField) {
    use_device("[port 1]\nspeed = 256");
    ibv_port_attr port{};
    ASSERT_EQ(ibv_query_port(open_device().get(), 1, &port), 0);
    EXPECT_EQ(port.active_speed, 128);
    [](const auto& attr) {
        if constexpr (requires { attr.active_speed_ex; }) {
            EXPECT_EQ(attr.active_speed_ex, 256);
        }
    }(port);
}

TEST_F(Costs, AQueuePairsRateCanBeCapped) {
    use_device("[port 1]\nbytes_per_second_per_qp = 1000000");
    Pair pair;
    EXPECT_GE(time_of([&] { EXPECT_EQ(send_checked(pair, 30000), IBV_WC_SUCCESS); }), 30ms);
}

TEST_F(Costs, ProcessesShareTheirPortsRate) {
    use_device("[port 1]\nbytes_per_second = 1000000");
    const auto work = [](Child& other) {
        Pair pair;
        const auto start = std::chrono::steady_clock::now();
        const auto first = std::min(start, other.exchange(start));
        must(send_checked(pair, 40000) == IBV_WC_SUCCESS, "the send");
        other.exchange(true);
        return std::chrono::steady_clock::now() - first;
    };
    Child child(work);
    EXPECT_GE(work(child), 2 * 40ms);
}

// The backlog would take minutes.
TEST_F(Costs, ABacklogStarvesNoOtherContext) {
    use_device("[port 1]\nbytes_per_second = 1000");
    Pair pair;
    ASSERT_EQ(pair.a.post(IBV_WR_RDMA_WRITE, {pair.a.range(0, 200000)}, pair.b.remote()), 0);
    EXPECT_EQ(pair.b.run(IBV_WR_RDMA_WRITE, {pair.b.range(0, 8)}, pair.a.remote()), IBV_WC_SUCCESS);
    EXPECT_FALSE(pair.a.poll(0ms));
}

TEST_F(Costs, AReadOrAnAtomicPaysTheLatencyOfBothPorts) {
    use_device("[port 1]\nlatency_us = 10000\n[device far]\n[port 1]\nlatency_us = 30000");
    Pair pair({}, {.device = 1});
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
        const auto fetch = [&] {
            EXPECT_EQ(pair.a.run(opcode, {pair.a.range(0, 8)}, pair.b.remote()), IBV_WC_SUCCESS);
        };
        EXPECT_GE(time_of(fetch), 40ms);
    }
}

}  // namespace
}  // namespace verbs_test
