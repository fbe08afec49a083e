#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "contrib/bench/perftest/job.h"

// Both ends call each of these, and both get the result. `seconds` is the time to spend.
namespace openib::perftest {

// Messages in flight in a stream.
constexpr int kWindow = 64;

// Half a round trip, in microseconds.
double measure_latency(const Partner& partner, size_t size, double seconds);

// From the leader, in MB/s.
double measure_bandwidth(const Partner& partner, size_t size, double seconds);

// MB/s from the leader in short bursts, for each of several `ways` in turn: `select` sets one up.
// The rounds are cut short, to no fewer than two, once they have taken `most_seconds`.
std::vector<std::vector<double>> measure_bursts_in_turn(const Partner& partner, size_t size,
                                                        size_t ways, int rounds,
                                                        double most_seconds,
                                                        const std::function<void(size_t)>& select);

// 8-byte messages from the leader per microsecond.
double measure_rate(const Partner& partner, double seconds);

// The same in total, with a stream and a communicator for each thread. Collective over the
// partner's communicator, which holds these two ranks only.
double measure_thread_rate(const Partner& partner, int threads, double seconds);

// Nanoseconds per message when `depth` posted receives are matched from last to first.
double measure_matching(const Partner& partner, int depth, double seconds);

}  // namespace openib::perftest
