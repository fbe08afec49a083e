// Peers in other processes, which sleep and die.
#include <sys/epoll.h>

#include <fstream>
#include <thread>

#include "tests/verbs/cm_rig.h"
#include "tests/verbs/softhca_child.h"
#include "tests/verbs/softhca_rig.h"

namespace verbs_test {
namespace {

using Processes = Softhca;

TEST_F(Processes, ASleepingTargetIsWrittenReadAndWoken) {
    Child child([](Child& parent) {
        Host host;
        parent.meet(host);
        must(host.receive({}) == 0 && ibv_req_notify_cq(host.cq.get(), 0) == 0, "arming");
        const int epoll = epoll_create1(0);
        epoll_event event{EPOLLIN, {}};
        for (const int fd : {host.channel->fd, host.context->async_fd}) {
            event.data.fd = fd;
            epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event);
            const bool woken = epoll_wait(epoll, &event, 1, 10000) == 1 && event.data.fd == fd;
            epoll_ctl(epoll, EPOLL_CTL_DEL, fd, nullptr);
            parent.exchange(woken && host.bytes(0, 100) == pattern(100, 1));
        }
    });
    Host host;
    const Remote target = child.meet(host);
    host.fill(0, pattern(100, 1));
    ASSERT_EQ(host.run(IBV_WR_RDMA_WRITE, {host.range(0, 100)}, target), IBV_WC_SUCCESS);
    ASSERT_EQ(host.run(IBV_WR_RDMA_READ, {host.range(100, 100)}, target), IBV_WC_SUCCESS);
    EXPECT_EQ(host.bytes(100, 100), pattern(100, 1));
    std::this_thread::sleep_for(20ms);
    ASSERT_EQ(host.run(IBV_WR_SEND, {}), IBV_WC_SUCCESS);
    EXPECT_TRUE(child.exchange(true));
    ASSERT_EQ(host.run(IBV_WR_RDMA_WRITE, {host.range(0, 1)}, {}), IBV_WC_REM_ACCESS_ERR);
    EXPECT_TRUE(child.exchange(true));
}

// The peer spends nearly all its time holding our lock.
TEST_F(Processes, APeerKilledAtAnyMomentLeavesNoLockHeld) {
    for (int round = 0; round < 20; ++round) {
        Child child([](Child& parent) {
            Host host;
            const Remote target = parent.meet(host);
            while (host.run(IBV_WR_RDMA_WRITE, {host.range(0, Host::kMemory)}, target) == 0)
                continue;
        });
        Host host(kImpatient);
        const Remote target = child.meet(host);
        std::this_thread::sleep_for(round * 137us);
        child.kill();
        EXPECT_EQ(host.run(IBV_WR_RDMA_WRITE, {host.range(0, round)}, target),
                  IBV_WC_RETRY_EXC_ERR);
    }
}

TEST_F(Processes, AKilledPeersConnectionEnds) {
    use_device("transport = roce");
    Child child([](Child& parent) {
        const Host host;
        CmSide server;
        parent.exchange(server.listen(host));
        server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
        parent.exchange(true);
        pause();
    });
    const Host host;
    CmSide client;
    rdma_conn_param request = parameters(*host.qp, {});
    ASSERT_EQ(rdma_connect(client.resolve(child.exchange(sockaddr_in{})), &request), 0);
    child.exchange(true);
    child.kill();
    EXPECT_EQ(client.next().type, RDMA_CM_EVENT_REJECTED);
}

int segments_made_by(pid_t pid) {
    std::ifstream table("/proc/sysvipc/shm");
    int count = 0;
    for (std::string line; std::getline(table, line);) {
        std::istringstream fields(line);
        std::string creator;
        for (int column = 0; column < 5; ++column) fields >> creator;
        count += static_cast<int>(creator == std::to_string(pid));
    }
    return count;
}

TEST_F(Processes, TheSegmentGoesWithItsLastUser) {
    Child child([](Child& parent) {
        const Host host;
        parent.exchange(getpid());
        pause();
    });
    const pid_t pid = child.exchange(getpid());
    EXPECT_EQ(segments_made_by(pid), 1);
    child.kill();
    EXPECT_TRUE(eventually([&] { return segments_made_by(pid) == 0; }));
}

TEST_F(Processes, FabricsAreApart) {
    Host a(kImpatient);
    softhca_use_fabric(nullptr);
    const Host padding;  // so that the two queue pairs' numbers differ
    Host b(kImpatient);
    a.connect(b.address());
    b.connect(a.address());
    EXPECT_EQ(a.run(IBV_WR_RDMA_WRITE, {}), IBV_WC_RETRY_EXC_ERR);
}

}  // namespace
}  // namespace verbs_test
