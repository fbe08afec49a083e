// The parts of the data path whose speed depends on how they use an adapter.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "btl_openib/memory/budget.h"
#include "btl_openib/path/retransmit_timer.h"
#include "btl_openib/verbs/mlx5/receive_ring.h"

namespace openib {
namespace {

// An mlx5 shared receive queue as libmlx5 leaves it, with the adapter's side played by the test.
class SharedReceiveList : public testing::Test {
protected:
    static constexpr uint32_t kEntries = 256;

    struct Entry {
        mlx5_wqe_srq_next_seg link;
        mlx5_wqe_data_seg room;
    };

    mlx5dv_srq linked_in_order() {
        for (uint32_t index = 0; index + 1 < kEntries; ++index)
            entries_[index].link.next_wqe_index = htobe16(index + 1);
        mlx5dv_srq queue{};
        queue.buf = entries_.data();
        queue.dbrec = &record_;
        queue.stride = sizeof(Entry);
        queue.tail = kEntries - 1;
        return queue;
    }

    // The adapter takes the entry at once, and keeps it until complete_any().
    bool post() {
        if (!ring_.add({++posted_, {nullptr, posted_, 0}})) return false;
        const uint16_t index = next_;
        EXPECT_EQ(be32toh(entries_.at(index).room.byte_count), posted_);
        EXPECT_EQ(std::ranges::count(taken_, index, &Taken::index), 0);
        taken_.push_back({index, posted_});
        next_ = be16toh(entries_[index].link.next_wqe_index);
        jumps_ += next_ != index + 1;
        return true;
    }

    // Messages of several senders end in another order than they began.
    void complete_one_of_oldest(size_t count) {
        const auto done = taken_.begin() + static_cast<ptrdiff_t>(random_() % count);
        EXPECT_EQ(ring_.complete(done->index).id, done->id);
        taken_.erase(done);
    }

    unsigned jumps_ = 0;

private:
    struct Taken {
        uint16_t index;
        uint32_t id;
    };

    std::array<Entry, kEntries> entries_{};
    uint32_t record_ = 0;
    mlx5::ReceiveRing ring_{linked_in_order()};
    std::vector<Taken> taken_;
    uint32_t posted_ = 0;
    uint16_t next_ = 0;
    std::mt19937_64 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
};

TEST_F(SharedReceiveList, ItStaysInRunsWhenReceivesCompleteOutOfOrder) {
    constexpr unsigned kMessages = 10'000;
    for (unsigned count = 0; count < kEntries / 2; ++count) ASSERT_TRUE(post());
    for (unsigned count = 0; count < kMessages; ++count) {
        complete_one_of_oldest(8);
        ASSERT_TRUE(post());
    }
    EXPECT_LT(jumps_, kMessages / 64);
}

TEST_F(SharedReceiveList, EveryEntryButOneCanBeInUse) {
    for (unsigned count = 0; count < kEntries - 1; ++count) ASSERT_TRUE(post());
    for (unsigned count = 0; count < 2000; ++count) {
        ASSERT_FALSE(post());
        complete_one_of_oldest(kEntries - 1);
        ASSERT_TRUE(post());
    }
}

TEST(RetransmitTimer, ABurstOfLossesLengthensItOnce) {
    const Timeouts timeouts(Config{});
    RetransmitTimer timer(timeouts, 1);
    const Time sent = Clock::now();
    for (unsigned peer = 0; peer < 64; ++peer) timer.note_late(sent + timer.timeout(0, 0));
    EXPECT_GT(timer.timeout(0, 0), timeouts.retransmit);
    EXPECT_LE(timer.timeout(0, 0), timeouts.retransmit * 5 / 4);
}

TEST(RetransmitTimer, ItFollowsTheShareOfLateAnswers) {
    const Timeouts timeouts(Config{});
    RetransmitTimer timer(timeouts, 1);
    Time now = Clock::now();
    const auto run_rounds = [&](unsigned late, unsigned timely) {
        for (unsigned round = 0; round < 100; ++round) {
            now += timer.timeout(0, 0);
            for (unsigned count = 0; count < late; ++count) timer.note_late(now);
            for (unsigned count = 0; count < timely; ++count) timer.note_timely();
        }
        return timer.timeout(0, 0);
    };
    EXPECT_EQ(run_rounds(50, 50), timeouts.attempt);
    EXPECT_EQ(run_rounds(5, 95), timeouts.retransmit);
}

TEST(RetransmitTimer, WaitsDifferByUpToAQuarter) {
    const Timeouts timeouts(Config{});
    std::set<Duration> waits;
    for (uint64_t process = 1; process <= 64; ++process) {
        RetransmitTimer timer(timeouts, process);
        waits.insert(timer.timeout(0, timer.draw_jitter()));
    }
    EXPECT_GT(waits.size(), 32U);
    EXPECT_GE(*waits.begin(), timeouts.retransmit);
    EXPECT_LE(*waits.rbegin(), timeouts.retransmit * 5 / 4);
}

Circumstances job_of(uint32_t ranks) {
    return {.job_size = ranks,
            .max_queue_pairs = 1U << 17,
            .max_regions = 1U << 20,
            .max_inline = 256,
            .mtu_bytes = 4096,
            .datagrams = true,
            .shared_receives = true,
            .receives = {}};
}

TEST(DatagramBudget, ALargeJobPostsFourThousandReceivesWhereThereIsMemory) {
    EXPECT_EQ(plan_memory({}, job_of(100'000)).datagram_receives, 4096U);
    EXPECT_LE(plan_memory({}, job_of(200)).datagram_receives, 400U);

    Circumstances limited = job_of(100'000);
    limited.pinnable = size_t{64} << 20;
    const MemoryBudget budget = plan_memory({}, limited);
    EXPECT_LE(budget.datagram_receives * budget.datagram_size, limited.pinnable / 16);

    Circumstances crowded = job_of(100'000);
    crowded.local_size = 50'000;
    EXPECT_EQ(plan_memory({}, crowded).datagram_receives, 1024U);
}

}  // namespace
}  // namespace openib
