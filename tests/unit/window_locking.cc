// In which order a window's locks are granted, and what they send.
#include "tests/unit/window_rig.h"

namespace openib::engine_test {
namespace {

using window::Hold;

void lock_and_flush(WindowRank& origin, uint32_t target, bool exclusive) {
    ASSERT_EQ(origin.epochs().lock(target, exclusive, true), Status::kOk);
    ASSERT_EQ(origin.epochs().flush(target, false), Status::kOk);
}

void lock_and_unlock(WindowRank& origin, uint32_t target, bool exclusive) {
    lock_and_flush(origin, target, exclusive);
    ASSERT_EQ(origin.epochs().unlock(target), Status::kOk);
}

// Sends the lock and an addition, and returns once the target has them. A writer must have its
// pass.
void queue_up(WindowCluster& all, uint32_t origin, uint32_t target, bool exclusive,
              uint64_t* old = nullptr) {
    all.restart_counts();
    ASSERT_EQ(all[origin].epochs().lock(target, exclusive, true), Status::kOk);
    ASSERT_EQ(all[origin].add(all[target], origin, old), Status::kOk);
    all[origin].epochs().advance_deferred_lock();
    ASSERT_TRUE(all.cluster.run_until([&] { return all[target].messages == 1; }));
}

// A reader does not overtake a waiting writer, and neither sends anything while it waits.
TEST(WindowLocks, AreGrantedInOrder) {
    WindowCluster all({.nodes = 4});
    lock_and_unlock(all[2], 0, true);
    lock_and_flush(all[1], 0, false);
    std::array<uint64_t, 4> seen{};
    for (const unsigned rank : {2, 3}) queue_up(all, rank, 0, rank == 2, &seen[rank]);
    all.cluster.run_for(20ms);
    EXPECT_EQ(all[0].messages, 1U);
    EXPECT_EQ(all[2].messages + all[3].messages, 0U);

    ASSERT_EQ(all[1].epochs().unlock(0), Status::kOk);
    ASSERT_EQ(all[2].epochs().flush(0, false), Status::kOk);
    all.cluster.run_for(5ms);
    EXPECT_EQ(all[3].messages, 0U);
    ASSERT_EQ(all[2].epochs().unlock(0), Status::kOk);
    ASSERT_EQ(all[3].epochs().unlock(0), Status::kOk);
    EXPECT_EQ(seen[2], 0U);
    EXPECT_EQ(seen[3], 2U);
}

// Each of two readers holds the lock that the other's next request wants, behind a writer.
TEST(WindowLocks, WaitingWritersDoNotDeadlockReaders) {
    WindowCluster all({.nodes = 4});
    for (const unsigned reader : {0, 1}) {
        lock_and_unlock(all[reader + 2], reader, true);
        lock_and_flush(all[reader], reader, false);
        queue_up(all, reader + 2, reader, true);
    }
    for (const unsigned reader : {0, 1}) lock_and_flush(all[reader], 1 - reader, false);
    for (const unsigned target : {0, 1}) ASSERT_EQ(all[0].epochs().unlock(target), Status::kOk);
    all.cluster.run_for(5ms);
    EXPECT_EQ(all[0].words[0] + all[1].words[0], 0U) << "a writer joined the other reader";
    for (const unsigned target : {0, 1}) ASSERT_EQ(all[1].epochs().unlock(target), Status::kOk);
    for (const unsigned reader : {0, 1}) {
        ASSERT_EQ(all[reader + 2].epochs().unlock(reader), Status::kOk);
        lock_and_unlock(all[reader], reader, true);
        EXPECT_EQ(all[reader].words[0], reader + 2);
    }
}

TEST(WindowLocks, ReadersPassAWriterOnlyWhileOneOverstays) {
    WindowCluster all({.nodes = 5});
    lock_and_unlock(all[2], 0, true);
    lock_and_flush(all[1], 0, false);
    queue_up(all, 2, 0, true);
    lock_and_unlock(all[3], 0, false);

    // This one never says that it is overdue.
    uint64_t seen = 99;
    queue_up(all, 3, 0, false, &seen);
    ASSERT_TRUE(all.cluster.run_until([&] { return all[3].messages == 1; }));
    EXPECT_EQ(seen, 0U);

    ASSERT_EQ(all[1].epochs().unlock(0), Status::kOk);
    queue_up(all, 4, 0, false, &seen);
    for (const unsigned rank : {3, 2, 4}) ASSERT_EQ(all[rank].epochs().unlock(0), Status::kOk);
    EXPECT_EQ(seen, 3U + 2U);
}

TEST(WindowLocks, ReadersWaitLongerEachTimeThatTheyPassOneWriter) {
    window::TicketLock lock;
    Hold staying = lock.try_enter(lock.take_ticket(), false);
    const uint32_t writer = lock.take_ticket();
    for (uint64_t periods = 1; periods <= 3; ++periods) {
        ASSERT_EQ(lock.try_overtake(periods - 1), Hold::kNone);
        const Hold overdue = lock.try_overtake(periods);
        const Hold prompt = lock.try_overtake(0);
        ASSERT_TRUE(overdue != Hold::kNone && prompt != Hold::kNone);
        lock.leave(overdue);
        lock.leave(std::exchange(staying, prompt));
        ASSERT_EQ(lock.try_enter(writer, true), Hold::kNone);
    }
    lock.leave(staying);
    EXPECT_EQ(lock.try_enter(writer, true), Hold::kExclusive);
    EXPECT_EQ(lock.try_overtake(9), Hold::kNone);
    lock.leave(Hold::kExclusive);
    ASSERT_NE(lock.try_enter(lock.take_ticket(), false), Hold::kNone);
    EXPECT_NE(lock.try_overtake(1), Hold::kNone);
}

TEST(WindowLocks, EachExtensionOfAPassTurnTakesLonger) {
    using window::Pass;
    std::vector<uint32_t> granted;
    window::PassKeeper keeper([&](uint32_t rank, window::Notice notice, uint64_t /*value*/) {
        if (notice == window::Notice::kGrantPass) granted.push_back(rank);
    });
    keeper.ask(0, Pass::kAll);
    keeper.ask(9, Pass::kWriter);
    for (uint32_t rank = 1; rank <= 3; ++rank) {
        keeper.ask(rank, Pass::kAll);
        for (uint32_t period = 0; period < rank; ++period) {
            ASSERT_NE(granted.back(), rank);
            keeper.note_overdue(rank, Pass::kAll);
        }
        keeper.ask(8, Pass::kAll);
        keeper.give_back(8);
        keeper.give_back(rank - 1);
    }
    keeper.ask(4, Pass::kAll);
    keeper.give_back(3);
    keeper.give_back(9);
    EXPECT_EQ(granted, (std::vector<uint32_t>{0, 1, 8, 2, 8, 3, 8, 9, 4}));
}

TEST(WindowLocks, APassIsAskedForOnceAndNeverForOneMessage) {
    WindowCluster all({.nodes = 3});
    const auto one_message = [&] {
        ASSERT_EQ(all[1].epochs().lock(2, true, true), Status::kOk);
        ASSERT_EQ(all[1].add(all[2], 1), Status::kOk);
        ASSERT_EQ(all[1].epochs().unlock(2), Status::kOk);
    };
    one_message();
    EXPECT_EQ(all[0].messages, 0U);
    for (int round = 0; round < 3; ++round) {
        ASSERT_EQ(all[2].epochs().lock_all(true), Status::kOk);
        ASSERT_EQ(all[2].epochs().unlock_all(), Status::kOk);
        one_message();
    }
    EXPECT_EQ(all[1].messages, 4U);
    EXPECT_EQ(all[2].words[0], 4U);

    all.restart_counts();
    lock_and_unlock(all[1], 2, true);
    all.restart_counts();
    lock_and_unlock(all[1], 2, true);
    EXPECT_EQ(all[0].messages, 0U);
}

// Rank 0 and the holder of the other pass are outside MPI.
TEST(WindowLocks, APassIsRecalledFromARankThatComputes) {
    WindowCluster all({.nodes = 4});
    lock_and_unlock(all[1], 3, true);
    all.cluster[0].in_mpi = all.cluster[1].in_mpi = false;
    ASSERT_EQ(all[2].epochs().lock_all(true), Status::kOk);
    ASSERT_EQ(all[2].epochs().unlock_all(), Status::kOk);
    all.cluster[1].in_mpi = true;
    all.cluster[2].in_mpi = false;
    lock_and_unlock(all[1], 3, true);
}

// The writer waits for a reader, which may be waiting for the rank that locks all.
TEST(WindowLocks, AWriterWithNoLockYetStepsAsideForLockAll) {
    WindowCluster all({.nodes = 5});
    lock_and_unlock(all[2], 4, true);
    lock_and_flush(all[1], 4, false);
    queue_up(all, 2, 4, true);
    all.cluster[2].in_mpi = false;
    ASSERT_EQ(all[3].epochs().lock_all(true), Status::kOk);
    ASSERT_EQ(all[1].epochs().unlock(4), Status::kOk);
    all.cluster.run_for(5ms);
    uint64_t seen = 99;
    ASSERT_EQ(all[3].add(all[4], 1, &seen), Status::kOk);
    ASSERT_EQ(all[3].epochs().unlock_all(), Status::kOk);
    EXPECT_EQ(seen, 0U);
    all.cluster[2].in_mpi = true;
    ASSERT_EQ(all[2].epochs().unlock(4), Status::kOk);
    EXPECT_EQ(all[4].words[0], 3U);
}

}  // namespace
}  // namespace openib::engine_test
