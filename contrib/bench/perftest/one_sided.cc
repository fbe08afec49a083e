#include "contrib/bench/perftest/one_sided.h"

#include <chrono>
#include <span>
#include <vector>

#include "contrib/bench/perftest/exposed.h"
#include "contrib/bench/perftest/timing.h"

namespace openib::perftest {
namespace {

// Times the leader's operations. The target's first word always holds `value`, which both keep.
class TimedWindow : public Exposed {
public:
    TimedWindow(const Partner& partner, size_t size, double seconds)
        : Exposed(partner, size), partner_(partner), seconds_(seconds) {}

    // Each operation adds `step` to the word.
    template <class Operation>
    double microseconds(uint64_t step, Operation operation) {
        return 1e6 * seconds_per_repetition(partner_, seconds_, [&](int64_t count) {
                   meet(partner_);
                   const double start = MPI_Wtime();
                   for (int64_t i = 0; i < count; ++i, value += step) {
                       if (partner_.i_lead) operation();
                   }
                   const double elapsed = MPI_Wtime() - start;
                   meet(partner_);
                   if (!partner_.i_lead) memory.check_stamp(0, value);
                   return elapsed;
               });
    }

    double time_puts() {
        return microseconds(1, [this] {
            local.stamp(0, value + 1);
            put();
            flush();
        });
    }

    double time_gets() {
        return microseconds(0, [this] {
            local.stamp(0, ~value);
            get();
            flush();
            local.check_stamp(0, value);
        });
    }

    uint64_t value = 0;

private:
    const Partner& partner_;
    double seconds_;
};

class LockedAll {
public:
    explicit LockedAll(const Exposed& exposed) : window_(exposed.window) {
        MPI_Win_lock_all(0, window_);
    }
    LockedAll(const LockedAll&) = delete;
    LockedAll& operator=(const LockedAll&) = delete;
    ~LockedAll() { MPI_Win_unlock_all(window_); }

private:
    MPI_Win window_;
};

std::span<int> ints_of(const Payload& payload) {
    return {reinterpret_cast<int*>(payload.message(0)), payload.size() / sizeof(int)};
}

}  // namespace

OneSidedLatency measure_one_sided(const Partner& partner, double seconds) {
    TimedWindow timed(partner, sizeof(uint64_t), seconds);
    const LockedAll locked(timed);
    return {timed.time_puts(), timed.time_gets(), timed.microseconds(1, [&] {
                timed.fetch_and_increment();
                timed.flush();
                timed.local.check_stamp(0, timed.value);
            })};
}

double measure_locked_put(const Partner& partner, double seconds) {
    TimedWindow timed(partner, sizeof(uint64_t), seconds);
    return timed.microseconds(1, [&] {
        timed.local.stamp(0, timed.value + 1);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, partner.rank, 0, timed.window);
        timed.put();
        MPI_Win_unlock(partner.rank, timed.window);
    });
}

double measure_strided_accumulate(const Partner& partner, double seconds) {
    constexpr int kBlock = 16;
    TimedWindow timed(partner, sizeof(int) * kAccumulatedBlocks * 2 * kBlock, seconds);
    std::ranges::fill(ints_of(timed.memory), 0);
    std::ranges::fill(ints_of(timed.local), 1);
    MPI_Datatype blocks = MPI_DATATYPE_NULL;
    MPI_Type_vector(kAccumulatedBlocks, kBlock, 2 * kBlock, MPI_INT, &blocks);
    MPI_Type_commit(&blocks);
    const LockedAll locked(timed);
    constexpr uint64_t kOneInBothHalves = 0x1'0000'0001;
    const double time = timed.microseconds(kOneInBothHalves, [&] {
        MPI_Accumulate(timed.local.message(0), kAccumulatedBlocks * kBlock, MPI_INT, partner.rank,
                       0, 1, blocks, MPI_SUM, timed.window);
        timed.flush();
    });
    MPI_Type_free(&blocks);
    const std::span sums = ints_of(timed.memory);
    for (size_t index = 0; index < sums.size(); ++index) {
        if (sums[index] != (index / kBlock % 2 == 0 ? sums[0] : 0))
            fail("a strided accumulate left wrong data");
    }
    return time;
}

OneSidedBandwidth measure_one_sided_bandwidth(const Partner& partner, size_t size, double seconds) {
    TimedWindow timed(partner, size, seconds);
    const LockedAll locked(timed);
    timed.local.fill(1);
    const double put = timed.time_puts();
    if (!partner.i_lead) timed.memory.check_fill(1);
    timed.local.fill(2);
    const double get = timed.time_gets();
    if (partner.i_lead) timed.local.check_fill(1);
    return {double(size) / put, double(size) / get};
}

double measure_computing_target(const Partner& partner, bool by_adapter, double seconds) {
    using Clock = std::chrono::steady_clock;
    MPI_Info info = MPI_INFO_NULL;
    MPI_Info_create(&info);
    for (const char* key : {"openib_adapter_atomics", "acc_single_intrinsic"})
        MPI_Info_set(info, key, by_adapter ? "true" : "false");
    const Exposed exposed(partner, sizeof(uint64_t), info);
    MPI_Info_free(&info);
    const LockedAll locked(exposed);
    exposed.get();
    exposed.flush();
    if (partner.lockstep) partner.lockstep->await_turn();
    meet(partner);

    // The leader keeps to the middle of the target's absence.
    const Clock::time_point start = Clock::now();
    const auto reached = [&](double part) {
        return std::chrono::duration<double>(Clock::now() - start).count() >= part * seconds;
    };
    while (!reached(partner.i_lead ? 0.1 : 1)) continue;
    std::vector<double> times;
    while (partner.i_lead && (times.empty() || !reached(0.9))) {
        const double before = MPI_Wtime();
        exposed.fetch_and_increment();
        exposed.flush();
        times.push_back(MPI_Wtime() - before);
        exposed.local.check_stamp(0, times.size() - 1);
    }
    std::ranges::sort(times);
    return leaders_value(partner, times.empty() ? 0 : 1e6 * times[times.size() / 2]);
}

}  // namespace openib::perftest
