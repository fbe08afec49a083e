#include "btl_openib/verbs/self_test.h"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/error.h"

namespace openib {
namespace {

constexpr auto kSelfTestPatience = std::chrono::seconds(2);
constexpr uint32_t kTestCompletions = 15;

class SelfTest {
public:
    SelfTest(Device& device, Backend backend, const LoopbackRoute& route)
        : route_(route),
          driver_(device, backend, lock_),
          channel_(
              created(ibv_create_comp_channel(device.context.get()), "ibv_create_comp_channel")),
          completions_(driver_,
                       CqHandle(created(driver_.create_cq(kTestCompletions, channel_.get(), 0),
                                        "ibv_create_cq"))) {
        const int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                           IBV_ACCESS_REMOTE_WRITE |
                           (device.limits.atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
        region_.reset(created(ibv_reg_mr(device.domain.get(), &memory_, sizeof memory_, rights),
                              "ibv_reg_mr"));
        if (device.limits.max_srq_depth >= Loopback::kDepth)
            shared_.emplace(driver_, SrqHandle(created(driver_.create_srq(Loopback::kDepth),
                                                       "ibv_create_srq")));
    }

    void run() {
        Loopback connection(driver_, completions_, shared_ ? &*shared_ : nullptr, IBV_QPT_RC,
                            route_);
        // Twice, which takes the short queues round their ends.
        for (int lap = 0; lap < 2; ++lap) {
            for (const uint32_t size :
                 {16U, 60U, std::clamp(connection.max_inline, 1U, kRoom), kRoom}) {
                check_send(connection, size);
                check_write_and_read(connection, size);
            }
            check_event(connection);
        }
        if (driver_.device.limits.atomics) check_atomics(connection);
        if (driver_.device.limits.datagrams) {
            Loopback datagrams(driver_, completions_, nullptr, IBV_QPT_UD, route_);
            check_datagram(datagrams);
        }
    }

private:
    static constexpr uint32_t kRoom = 1024;

    struct Memory {
        std::array<uint8_t, kRoom> source;
        std::array<uint8_t, kRoom> target;
        uint64_t word;
        uint64_t fetched;
    };

    void expect(bool holds, const char* fault) const {
        if (!holds) throw Error(fmt::format("{} {}", step_, fault));
    }

    void begin(const char* step) {
        step_ = step;
        std::iota(memory_.source.begin(), memory_.source.end(), static_cast<uint8_t>(last_id_));
        memory_.target.fill(0);
    }

    Segment local(const void* address, uint32_t size) const {
        return {address, size, region_->lkey};
    }
    RemoteAddress remote(const void* address) const {
        return {reinterpret_cast<uintptr_t>(address), region_->rkey};
    }
    RequestTag signalled(unsigned flags = 0) { return {++last_id_, IBV_SEND_SIGNALED | flags}; }

    void post_receive(Loopback& loopback) {
        expect(loopback.receives.post({++last_id_, local(memory_.target.data(), kRoom)}) == 0,
               "found no room for its receive");
    }

    // Waits for the last `count` requests, and gives the completion of the first.
    ibv_wc finish(int code, const Loopback& loopback, unsigned count = 1) {
        expect(code == 0, "was refused");
        std::array<ibv_wc, 2> done{};
        const Time deadline = Clock::now() + kSelfTestPatience;
        for (unsigned have = 0; have < count;) {
            const bool late = Clock::now() > deadline;
            const int more = completions_.poll(&done[have], 1);
            expect(more > 0 || (more == 0 && !late), "did not complete");
            if (more == 0) {
                std::this_thread::yield();
            } else if (const ibv_wc_status status = done[have++].status) {
                throw Error(fmt::format("{} failed: {}", step_, ibv_wc_status_str(status)));
            }
        }
        if (count == 2 && done[0].wr_id > done[1].wr_id) std::swap(done[0], done[1]);
        for (unsigned at = 0; at < count; ++at) {
            expect(done[at].wr_id == last_id_ - count + 1 + at &&
                       done[at].qp_num == loopback.queues.qp()->qp_num,
                   "got another's completion");
        }
        return done[0];
    }

    void expect_data(uint32_t size, uint32_t offset = 0) const {
        const auto* arrived = memory_.target.begin() + offset;
        expect(std::equal(arrived, arrived + size, memory_.source.begin()) &&
                   std::all_of(arrived + size, memory_.target.cend(), std::logical_not()),
               "delivered wrong data");
    }

    void check_send(Loopback& loopback, uint32_t size, unsigned flags = 0) {
        begin("a send");
        post_receive(loopback);
        const ibv_wc receive = finish(
            loopback.sends.send(local(memory_.source.data(), size), signalled(flags)), loopback, 2);
        expect(receive.byte_len == size, "had a wrong length");
        expect_data(size);
    }

    // The write is unsignalled, as in a ring.
    void check_write_and_read(Loopback& loopback, uint32_t size) {
        begin("a write");
        SendQueue& sends = loopback.sends;
        sends.prepare_writes(region_->lkey, region_->rkey, 0);
        expect(sends.write_prepared(memory_.source.data(), size,
                                    remote(memory_.target.data()).address) == 0,
               "was refused");
        finish(sends.read_in_order(local(&memory_.fetched, sizeof(uint64_t)), remote(&memory_.word),
                                   signalled()),
               loopback);
        expect_data(size);
        begin("a read");
        finish(sends.read(local(memory_.target.data(), size), remote(memory_.source.data()),
                          signalled()),
               loopback);
        expect_data(size);
    }

    void check_event(Loopback& loopback) {
        succeeded(completions_.arm(), "ibv_req_notify_cq");
        check_send(loopback, 1, IBV_SEND_SOLICITED);
        pollfd channel{channel_->fd, POLLIN, 0};
        const auto patience = std::chrono::milliseconds(kSelfTestPatience).count();
        expect(TEMP_FAILURE_RETRY(poll(&channel, 1, patience)) == 1 &&
                   CompletionQueue::take_event(*channel_),
               "raised no event");
    }

    void check_atomics(Loopback& loopback) {
        begin("an atomic");
        const Segment result = local(&memory_.fetched, sizeof(uint64_t));
        memory_.word = 5;
        finish(loopback.sends.fetch_add(result, remote(&memory_.word), 2, signalled()), loopback);
        expect(memory_.fetched == 5, "fetched a wrong value");
        finish(loopback.sends.compare_swap(result, remote(&memory_.word), 7, 11, signalled()),
               loopback);
        expect(memory_.fetched == 7 && memory_.word == 11, "left a wrong value");
    }

    void check_datagram(Loopback& loopback) {
        constexpr uint32_t kSize = 100;
        begin("a datagram");
        post_receive(loopback);
        const ibv_wc receive =
            finish(loopback.sends.send_datagram(local(memory_.source.data(), kSize),
                                                loopback.self(), signalled()),
                   loopback, 2);
        expect(receive.byte_len == sizeof(ibv_grh) + kSize && receive.src_qp == loopback.self().qpn,
               "had a wrong length or sender");
        expect_data(kSize, sizeof(ibv_grh));
    }

    const LoopbackRoute route_;
    const char* step_ = "";
    uint64_t last_id_ = 0;
    DataLock lock_;
    Driver driver_;
    CompletionChannelHandle channel_;
    CompletionQueue completions_;
    // In pages of its own, which registering may withhold from a child process.
    const Handle<Memory, free> pages_{
        static_cast<Memory*>(std::aligned_alloc(getpagesize(), getpagesize()))};
    Memory& memory_ = *new (created(pages_.get(), "aligned_alloc")) Memory{};
    RegionHandle region_;
    std::optional<ReceiveQueue> shared_;
};

}  // namespace

void test_backend(Device& device, Backend backend, const LoopbackRoute& route) {
    std::make_unique<SelfTest>(device, backend, route)->run();
}

}  // namespace openib
