// Mistakes that some hardware forgives, and softhca does not.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <future>

#include "tests/verbs/softhca_rig.h"

namespace verbs_test {
namespace {

using Strict = Softhca;

void unsignalled(ibv_send_wr& request) { request.send_flags = 0; }

TEST_F(Strict, SendSlotsAreFreedOnlyByPollingACompletion) {
    auto [a, b] = Pair({.depth = 4});
    for (int i = 0; i < 3; ++i) ASSERT_EQ(a.post(IBV_WR_RDMA_WRITE, {}, {}, unsignalled), 0);
    ASSERT_EQ(a.post(IBV_WR_RDMA_WRITE, {}), 0);
    EXPECT_EQ(a.post(IBV_WR_RDMA_WRITE, {}), ENOMEM);
    EXPECT_EQ(a.completion().status, IBV_WC_SUCCESS);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(a.post(IBV_WR_RDMA_WRITE, {}, {}, unsignalled), 0);
    EXPECT_EQ(a.post(IBV_WR_RDMA_WRITE, {}), ENOMEM);
}

TEST_F(Strict, ReceiveQueuesHoldWhatWasAskedFor) {
    for (const bool srq : {false, true}) {
        auto [a, b] = Pair({.srq = srq, .depth = 3});
        for (int i = 0; i < 3; ++i) ASSERT_EQ(b.receive({}), 0);
        ASSERT_EQ(a.run(IBV_WR_SEND, {}), IBV_WC_SUCCESS);
        EXPECT_EQ(b.receive({}), ENOMEM);
        b.completion();
        EXPECT_EQ(b.receive({}), 0);
    }
}

TEST_F(Strict, PostsAreChecked) {
    Host idle;
    EXPECT_EQ(idle.post(IBV_WR_SEND, {}), EINVAL);
    EXPECT_EQ(idle.receive({}), EINVAL);
    auto [a, b] = Pair();
    EXPECT_EQ(a.post(IBV_WR_SEND, std::vector(4, a.range(0, 1))), EINVAL);
    EXPECT_EQ(a.receive(std::vector(4, a.range(0, 1))), EINVAL);
    EXPECT_EQ(a.post(IBV_WR_ATOMIC_FETCH_AND_ADD, {a.range(0, 4)}, b.remote()), EINVAL);
    EXPECT_EQ(a.post(IBV_WR_SEND, {a.range(0, 49)}, {},
                     [](ibv_send_wr& request) { request.send_flags = IBV_SEND_INLINE; }),
              EINVAL);
    EXPECT_EQ(a.run(IBV_WR_ATOMIC_FETCH_AND_ADD, {a.range(0, 8)}, b.remote(4)),
              IBV_WC_REM_INV_REQ_ERR);
}

TEST_F(Strict, AnOverrunBreaksTheCompletionQueue) {
    auto [a, b] = Pair({.cq_entries = 2});
    testing::internal::CaptureStderr();
    for (int i = 0; i < 3; ++i) EXPECT_EQ(a.post(IBV_WR_RDMA_WRITE, {}), 0);
    EXPECT_NE(testing::internal::GetCapturedStderr().find("2 entries overran"), std::string::npos);
    EXPECT_EQ(a.async_event().event_type, IBV_EVENT_CQ_ERR);
    std::array<ibv_wc, 3> completions{};
    EXPECT_EQ(ibv_poll_cq(a.cq.get(), 3, completions.data()), 2);
    EXPECT_LT(ibv_poll_cq(a.cq.get(), 3, completions.data()), 0);
}

TEST_F(Strict, KeysBelongToOneRoleDomainAndRegistration) {
    const auto write_with = [](const std::function<uint32_t(Host&, Owned<ibv_pd>&)>& key_of) {
        auto [a, b] = Pair();
        Owned<ibv_pd> other(ibv_alloc_pd(b.context.get()));
        const ibv_wc_status status =
            a.run(IBV_WR_RDMA_WRITE, {a.range(0, 8)}, {b.remote().address, key_of(b, other)});
        b.mr.reset();
        return status;
    };
    const auto register_again = [](Host& host, ibv_pd* pd) {
        host.mr.reset();
        host.mr.reset(ibv_reg_mr(pd, host.memory.data(), 8, kAllRights));
        return host.mr->rkey;
    };
    EXPECT_EQ(write_with([&](Host& b, auto&) { return register_again(b, b.pd.get()); }),
              IBV_WC_SUCCESS);
    EXPECT_EQ(write_with([](Host& b, auto&) { return b.mr->lkey; }), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(write_with([&](Host& b, auto& other) { return register_again(b, other.get()); }),
              IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(write_with([&](Host& b, auto&) {
                  const uint32_t old = b.mr->rkey;
                  register_again(b, b.pd.get());
                  return old;
              }),
              IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Strict, AQueuePairGivesOnlyItsRights) {
    auto [a, b] = Pair({}, {.qp_rights = IBV_ACCESS_REMOTE_WRITE});
    EXPECT_EQ(a.run(IBV_WR_RDMA_READ, {a.range(0, 8)}, b.remote()), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(b.async_event().event_type, IBV_EVENT_QP_ACCESS_ERR);
}

TEST_F(Strict, EndsThatDisagreeTimeOut) {
    const auto status = [](const std::function<void(Options&, Address&, Address&)>& spoil) {
        Host a(kImpatient);
        Host b(kImpatient);
        Address of_a = a.address();
        Address of_b = b.address();
        spoil(b.options, of_a, of_b);
        a.connect(of_b);
        b.connect(of_a);
        return a.run(IBV_WR_RDMA_WRITE, {a.range(0, 2000)}, b.remote());
    };
    constexpr ibv_wc_status kTimedOut = IBV_WC_RETRY_EXC_ERR;
    EXPECT_EQ(status([](auto&, auto&, auto&) {}), IBV_WC_SUCCESS);
    EXPECT_EQ(status([](auto& options, auto&, auto&) { options.receive_psn = 1; }), kTimedOut);
    EXPECT_EQ(status([](auto& options, auto&, auto&) { options.mtu = IBV_MTU_512; }), kTimedOut);
    EXPECT_EQ(status([](auto& options, auto&, auto&) { options.pkey_index = 1; }), kTimedOut);
    EXPECT_EQ(status([](auto&, auto& of_a, auto&) { of_a.qp_number += 7; }), kTimedOut);
    EXPECT_EQ(status([](auto&, auto& of_a, auto&) { ++of_a.lid; }), kTimedOut);
    EXPECT_EQ(status([](auto&, auto&, auto& of_b) { of_b.qp_number += 7; }), kTimedOut);
    EXPECT_EQ(status([](auto&, auto&, auto& of_b) { ++of_b.lid; }), kTimedOut);
}

TEST_F(Strict, NothingLandsAfterAFence) {
    for (const bool by_deregistering : {false, true}) {
        Pair pair(kImpatient);
        const Remote target = pair.b.remote();
        pair.a.fill(0, pattern(Host::kMemory, 1));
        const int64_t before = total("writes");
        auto writer = std::async(std::launch::async, [&] {
            while (pair.a.run(IBV_WR_RDMA_WRITE, {pair.a.range(0, Host::kMemory)}, target) == 0)
                continue;
        });
        EXPECT_TRUE(eventually([&] { return total("writes") > before + 10; }));
        by_deregistering ? pair.b.mr.reset() : pair.b.move_to(IBV_QPS_ERR);
        std::ranges::fill(pair.b.memory, 0);
        writer.get();
        EXPECT_EQ(std::ranges::count(pair.b.memory, 0), Host::kMemory);
    }
}

TEST_F(Strict, AQueuePairOnAnSrqReportsItsLastReceive) {
    auto [a, b] = Pair({.srq = true});
    ASSERT_EQ(b.receive({}), 0);
    b.move_to(IBV_QPS_ERR);
    EXPECT_EQ(b.async_event().event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
    EXPECT_FALSE(b.poll(0ms));
}

TEST_F(Strict, DestructionWaitsForAcknowledgedEventsAndDropsUnreadOnes) {
    Pair pair;
    ASSERT_EQ(softhca_fail_queue_pairs(nullptr), 2);
    pair.a.qp.reset();
    ASSERT_EQ(fcntl(pair.a.context->async_fd, F_SETFL, O_NONBLOCK), 0);
    ibv_async_event event{};
    EXPECT_EQ(ibv_get_async_event(pair.a.context.get(), &event), -1);
    EXPECT_EQ(errno, EAGAIN);

    ASSERT_EQ(ibv_get_async_event(pair.b.context.get(), &event), 0);
    auto destroyed = std::async(std::launch::async, [&] { pair.b.qp.reset(); });
    EXPECT_EQ(destroyed.wait_for(30ms), std::future_status::timeout);
    ibv_ack_async_event(&event);
}

TEST_F(Strict, RegistrationFaultsPagesInAndIsChargedInFull) {
    use_device("memlock_binds_root = yes");
    const Host host;
    const size_t page = getpagesize();
    void* pages =
        mmap(nullptr, 4 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    rlimit usual{};
    ASSERT_EQ(getrlimit(RLIMIT_MEMLOCK, &usual), 0);
    const rlimit tight{total("registered_bytes") + 7 * page, usual.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &tight), 0);
    const auto pin = [&] {
        return Owned<ibv_mr>(ibv_reg_mr(host.pd.get(), pages, 4 * page, kAllRights));
    };
    Owned<ibv_mr> first = pin();
    EXPECT_TRUE(first);
    std::array<unsigned char, 4> resident{};
    EXPECT_EQ(mincore(pages, 4 * page, resident.data()), 0);
    EXPECT_EQ(std::ranges::count(resident, 1), 4);
    EXPECT_FALSE(pin());
    EXPECT_EQ(errno, ENOMEM);
    first.reset();
    EXPECT_TRUE(pin());
    setrlimit(RLIMIT_MEMLOCK, &usual);
    munmap(pages, 4 * page);
}

TEST_F(Strict, AtomicsFromManyThreadsAndContextsLoseNothing) {
    softhca_set_hostile(5);
    uint64_t sum = 0;
    const auto add = [&] {
        auto [a, b] = Pair();
        const Owned<ibv_mr> mr(ibv_reg_mr(b.pd.get(), &sum, sizeof sum, kAllRights));
        for (int i = 0; i < 500; ++i) {
            ASSERT_EQ(a.run(IBV_WR_ATOMIC_FETCH_AND_ADD, {a.range(0, 8)},
                            {reinterpret_cast<uintptr_t>(&sum), mr->rkey}),
                      IBV_WC_SUCCESS);
        }
    };
    std::array<std::future<void>, 4> adders;
    for (auto& adder : adders) adder = std::async(std::launch::async, add);
    for (auto& adder : adders) adder.get();
    EXPECT_EQ(sum, 2000);
}

TEST_F(Strict, CountersFollowTrafficAndObjects) {
    const int64_t doorbells = total("doorbells");
    const int64_t completions = total("completions");
    const int64_t bytes = softhca_counter("bytes", "soft0", 1);
    {
        Pair pair;
        ASSERT_EQ(send_checked(pair, 100), IBV_WC_SUCCESS);
        EXPECT_EQ(total("doorbells"), doorbells + 1);
        EXPECT_EQ(total("completions"), completions + 2);
        EXPECT_EQ(softhca_counter("bytes", "soft0", 1), bytes + 100);
        EXPECT_EQ(total("live_qps"), 2);
        EXPECT_GE(total("registered_bytes"), 2 * Host::kMemory);
    }
    for (const char* name : {"live_qps", "live_cqs", "live_mrs", "registered_bytes"}) {
        EXPECT_EQ(total(name), 0) << name;
    }
    EXPECT_GE(total("peak_registered_bytes"), 2 * Host::kMemory);
    EXPECT_EQ(total("no such counter"), -1);
}

}  // namespace
}  // namespace verbs_test
