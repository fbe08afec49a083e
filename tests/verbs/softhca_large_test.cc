// What large jobs and large messages need: many devices, relaxed ordering and dma-buf regions.
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <deque>
#include <set>

#include "tests/verbs/softhca_child.h"
#include "tests/verbs/softhca_rig.h"

namespace verbs_test {
namespace {

using Large = Softhca;

std::string many_devices(int count, const char* lines = "") {
    std::string text = "version = 1\n";
    for (int i = 0; i < count; ++i) text += "[device d" + std::to_string(i) + "]\n" + lines;
    return text;
}

void send_datagram(Host& from, const Address& to, size_t size) {
    ibv_ah_attr route = from.route_to(to);
    const Owned<ibv_ah> handle(ibv_create_ah(from.pd.get(), &route));
    const auto aim = [&](ibv_send_wr& wr) { wr.wr.ud = {handle.get(), to.qp_number, kQkey}; };
    must(handle && from.run(IBV_WR_SEND, {from.range(0, size)}, {}, aim) == IBV_WC_SUCCESS, "send");
}

TEST_F(Large, AThousandDevicesHaveAddressesOfTheirOwn) {
    ASSERT_EQ(softhca_load_profile(
                  many_devices(1024, "transport = roce\n[port 1]\narp_timeout_ms = 1\n").c_str()),
              0);
    Pair pair({.device = 1023}, {.device = 255});
    EXPECT_NE(pair.a.address().gid.global.interface_id, pair.b.address().gid.global.interface_id);
    EXPECT_EQ(send_checked(pair), IBV_WC_SUCCESS);
}

// As a thousand ranks would, each within a memlock limit that could not hold them all.
TEST_F(Large, OneProcessHoldsAThousandEndsThatAllTalk) {
    constexpr int kEnds = 1024;
    constexpr rlim_t kDescriptors = 3 * kEnds;
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    if (files.rlim_max < kDescriptors) GTEST_SKIP() << "needs " << kDescriptors << " descriptors";
    ASSERT_EQ(
        softhca_load_profile(
            many_devices(kEnds, "memlock_binds_root = yes\nmemlock_per_context = yes\n").c_str()),
        0);
    Child child([&](Child& parent) {
        files.rlim_cur = kDescriptors;
        const rlimit memlock{Host::kMemory * 3 / 2, Host::kMemory * 3 / 2};
        must(setrlimit(RLIMIT_NOFILE, &files) == 0 && setrlimit(RLIMIT_MEMLOCK, &memlock) == 0,
             "setrlimit");
        std::deque<Host> ends;
        for (int i = 0; i < kEnds; ++i)
            ends.emplace_back(Options{.device = i, .type = IBV_QPT_UD}).connect({});
        int intact = 0;
        for (int i = 0; i < kEnds; ++i) {
            Host& to = ends[(i + 1) % kEnds];
            to.receive({to.range(1024, 1024)});
            ends[i].fill(0, pattern(64, i));
            send_datagram(ends[i], to.address(), 64);
            intact += static_cast<int>(to.completion().src_qp == ends[i].qp->qp_num &&
                                       to.bytes(1024 + sizeof(ibv_grh), 64) == pattern(64, i));
        }
        parent.exchange(intact);
        parent.exchange(!ibv_reg_mr(ends[0].pd.get(), ends[0].memory.data(), Host::kMemory, 0));
    });
    EXPECT_EQ(child.exchange(0), kEnds);
    EXPECT_TRUE(child.exchange(true)) << "a context went past its own memlock limit";
}

TEST_F(Large, HundredsOfProcessesShareAnAdapter) {
    constexpr int kProcesses = 256;
    Host hub({.type = IBV_QPT_UD, .cq_entries = kProcesses, .depth = kProcesses});
    hub.connect({});
    for (size_t i = 0; i < kProcesses; ++i) ASSERT_EQ(hub.receive({hub.range(i * 128, 128)}), 0);
    std::deque<Child> children;
    for (int i = 0; i < kProcesses; ++i) {
        children.emplace_back([to = hub.address()](Child& parent) {
            Host host({.type = IBV_QPT_UD});
            host.connect({});
            send_datagram(host, to, 8);
            parent.exchange(host.qp->qp_num);
            pause();
        });
    }
    std::set<uint32_t> senders;
    std::set<uint32_t> heard;
    for (Child& child : children) {
        senders.insert(child.exchange(0U));
        heard.insert(hub.completion().src_qp);
    }
    EXPECT_EQ(senders.size(), kProcesses);
    EXPECT_EQ(heard, senders);
}

TEST_F(Large, AProfilePastItsLimitsIsRefusedBriefly) {
    for (const auto& [text, complaint] :
         {std::pair{many_devices(4097), "at most 4096 devices"},
          {many_devices(1) + std::string(4 << 20, '\n'), "at most 4 MiB"},
          {many_devices(1) + std::string(100000, 'x'), "is neither"}}) {
        testing::internal::CaptureStderr();
        EXPECT_NE(softhca_load_profile(text.c_str()), 0);
        const std::string message = testing::internal::GetCapturedStderr();
        EXPECT_PRED_FORMAT2(testing::IsSubstring, complaint, message);
        EXPECT_LT(message.size(), 400);
    }
}

// How often, of 200 times, two writes to one place leave some of the first one's bytes.
int overtakings(int rights) {
    Pair pair({.region_rights = rights});
    auto& [a, b] = pair;
    a.fill(0, Bytes(64, 1));
    a.fill(64, Bytes(64, 2));
    int count = 0;
    for (int round = 0; round < 200; ++round) {
        ibv_sge later = a.range(64, 64);
        ibv_send_wr second{};
        const auto chain = [&](ibv_send_wr& first) {
            second = first;
            second.sg_list = &later;
            first.send_flags = 0;
            first.next = &second;
        };
        EXPECT_EQ(a.run(IBV_WR_RDMA_WRITE, {a.range(0, 64)}, b.remote(), chain), IBV_WC_SUCCESS);
        count += static_cast<int>(b.bytes(0, 64) != Bytes(64, 2));
    }
    return count;
}

TEST_F(Large, OnlyRelaxedWritesPassEachOtherAndOnlyInTheHostileMode) {
    const int64_t before = total("relaxed_registrations");
    EXPECT_EQ(overtakings(kAllRights | IBV_ACCESS_RELAXED_ORDERING), 0);
    softhca_set_hostile(1);
    EXPECT_EQ(overtakings(kAllRights), 0);
    EXPECT_EQ(total("relaxed_registrations") - before, 2);
    EXPECT_GT(overtakings(kAllRights | IBV_ACCESS_RELAXED_ORDERING), 0);
}

TEST_F(Large, ADmabufIsReachedAtAnAddressThatTheHostCannotTouch) {
    use_device("dmabuf = yes\n[device plain]");
    auto [a, b] = Pair();
    const size_t page = getpagesize();
    const int fd = memfd_create("device", MFD_CLOEXEC);
    ASSERT_EQ(ftruncate(fd, static_cast<off_t>(4 * page)), 0);
    void* window = mmap(nullptr, 4 * page, PROT_NONE, MAP_SHARED, fd, 0);
    const uint64_t offset = page + 100;
    const uint64_t iova = reinterpret_cast<uintptr_t>(window) + offset;
    const auto error_of = [&](const Host& host, int descriptor, uint64_t start, size_t length) {
        const Owned<ibv_mr> mr(
            ibv_reg_dmabuf_mr(host.pd.get(), start, length, iova, descriptor, 0));
        return mr ? 0 : errno;
    };
    EXPECT_EQ(error_of(b, -1, offset, page), EBADF);
    EXPECT_EQ(error_of(Host({.device = 1}), -1, offset, page), EOPNOTSUPP);
    EXPECT_EQ(error_of(b, fd, offset, 3 * page), EINVAL);
    EXPECT_EQ(error_of(b, fd, offset + 1, page), EINVAL);

    const int64_t before = total("dmabuf_registrations");
    const int64_t pinned = total("registered_bytes");
    const int lent = dup(fd);
    const Owned<ibv_mr> mr(ibv_reg_dmabuf_mr(b.pd.get(), offset, page, iova, lent, kAllRights));
    close(lent);
    ASSERT_TRUE(mr);
    EXPECT_EQ(total("dmabuf_registrations") - before, 1);
    EXPECT_EQ(total("registered_bytes"), pinned);
    a.fill(0, pattern(page, 1));
    ASSERT_EQ(a.run(IBV_WR_RDMA_WRITE, {a.range(0, page)}, {iova, mr->rkey}), IBV_WC_SUCCESS);
    Bytes on_device(page);
    EXPECT_EQ(pread(fd, on_device.data(), page, static_cast<off_t>(offset)), page);
    EXPECT_EQ(on_device, pattern(page, 1));
    a.fill(0, Bytes(page));
    const ibv_sge all{iova, static_cast<uint32_t>(page), mr->lkey};
    ASSERT_EQ(b.run(IBV_WR_RDMA_WRITE, {all}, a.remote()), IBV_WC_SUCCESS);
    EXPECT_EQ(a.bytes(0, page), pattern(page, 1));
    munmap(window, 4 * page);
    close(fd);
}

}  // namespace
}  // namespace verbs_test
