#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/lockstep.h"

namespace openib::perftest {

// Seconds per repetition at the leader: the median of five batches that together take about
// `seconds`. Both ends call `batch(repetitions)`, which returns the time that it measured.
template <typename Batch>
double seconds_per_repetition(const Partner& partner, double seconds, Batch batch) {
    std::array<double, 5> times{};
    const double batch_seconds = seconds / times.size();

    // The first repetition connects and registers. One that takes seconds is timed only once more.
    const double first = leaders_value(partner, batch(1));
    if (first > std::max(1.0, seconds)) return leaders_value(partner, batch(1));

    // Finding the batch's length is also the warm-up.
    constexpr int kGrowth = 4;
    int64_t repetitions = 1;
    double elapsed = 0;
    while ((elapsed = leaders_value(partner, batch(repetitions))) < batch_seconds / kGrowth) {
        repetitions *= kGrowth;
    }
    repetitions = std::max<int64_t>(1, int64_t(double(repetitions) * batch_seconds / elapsed));

    for (double& time : times) {
        if (partner.lockstep) partner.lockstep->await_turn();
        time = batch(repetitions) / double(repetitions);
    }
    std::sort(times.begin(), times.end());
    return leaders_value(partner, times[times.size() / 2]);
}

}  // namespace openib::perftest
