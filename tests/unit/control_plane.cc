// Which threads make the slow calls.
#include "btl_openib/base/control_plane.h"

#include <gtest/gtest.h>

#include <future>
#include <set>

#include "btl_openib/base/report_list.h"

namespace openib {
namespace {

using namespace std::chrono_literals;

pid_t thread_of_a_call(ControlPlane& control) {
    const auto thread = std::make_shared<std::promise<pid_t>>();
    std::future<pid_t> answer = thread->get_future();
    control.offload({CallQueue::Kind::kCommands}, [thread] { thread->set_value(gettid()); });
    return answer.get();
}

TEST(ControlPlane, StartsNoThreadWhileFinalizing) {
    ReportList log;
    std::mutex mutex;
    std::set<pid_t> threads;
    unsigned calls = 0;
    ControlPlane control(log, [] { return true; });
    control.start();
    const std::set resident{thread_of_a_call(control)};
    control.post([&] {
        for (uint8_t port = 0; port < 4; ++port) {
            control.offload({CallQueue::Kind::kDestroy, port}, [&] {
                std::this_thread::sleep_for(1ms);
                const std::lock_guard hold(mutex);
                threads.insert(gettid());
                ++calls;
            });
        }
    });
    control.stop();
    EXPECT_EQ(calls, 4U);
    EXPECT_EQ(threads, resident);
}

TEST(ControlPlane, AStuckCallHoldsUpOnlyItsOwnQueue) {
    for (const bool finalizing : {false, true}) {
        ReportList log;
        std::promise<void> other_port_served;
        const std::future<void> served = other_port_served.get_future();
        std::vector<int> order;
        ControlPlane control(log, [finalizing] { return finalizing; });
        control.start();
        control.offload({CallQueue::Kind::kFlush, 0}, [&] {
            EXPECT_EQ(served.wait_for(30s), std::future_status::ready);
            order.push_back(1);
        });
        control.offload({CallQueue::Kind::kFlush, 0}, [&] { order.push_back(2); });
        control.offload({CallQueue::Kind::kFlush, 1}, [&] { other_port_served.set_value(); });
        control.stop();
        EXPECT_EQ(order, (std::vector{1, 2}));
    }
}

// While it lasts no thread can be made, because none gets its stack.
class ThreadShortage {
public:
    ThreadShortage() {
        pthread_getattr_default_np(&usual_);
        pthread_attr_t impossible;
        pthread_attr_init(&impossible);
        pthread_attr_setstacksize(&impossible, size_t{1} << 60);
        EXPECT_EQ(pthread_setattr_default_np(&impossible), 0);
        pthread_attr_destroy(&impossible);
    }
    ThreadShortage(const ThreadShortage&) = delete;
    ThreadShortage& operator=(const ThreadShortage&) = delete;
    ~ThreadShortage() {
        pthread_setattr_default_np(&usual_);
        pthread_attr_destroy(&usual_);
    }

private:
    pthread_attr_t usual_{};
};

TEST(ControlPlane, ItGoesOnWithoutASpareHelperAndTriesAgain) {
    ReportList log;
    std::promise<void> other_port_served;
    const std::future<void> served = other_port_served.get_future();
    ControlPlane control(log, {});
    control.start();
    thread_of_a_call(control);
    {
        const ThreadShortage shortage;
        control.offload({CallQueue::Kind::kFlush, 0},
                        [&] { EXPECT_EQ(served.wait_for(30s), std::future_status::ready); });
        control.offload({CallQueue::Kind::kFlush, 1}, [&] { other_port_served.set_value(); });
        // A whole round of the control thread lies between these two tasks.
        std::promise<void> round_ended;
        control.post([&] { control.post([&] { round_ended.set_value(); }); });
        round_ended.get_future().wait();
        EXPECT_EQ(served.wait_for(0s), std::future_status::timeout);
    }
    control.stop();
}

}  // namespace
}  // namespace openib
