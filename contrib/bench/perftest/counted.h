#pragma once

#include <functional>
#include <span>

#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/results.h"

// Work for callgrind to count. The two ranks share a host and take turns outside MPI, so a receive
// starts after its message has arrived and nothing spins.
//
// callgrind finds the parts by name. It collects inside `counted_calls`, and dumps on leaving
// `end_counted_part`.
extern "C" void counted_calls(const std::function<void()>& calls);
extern "C" void end_counted_part();

namespace openib::perftest {

// Each part is recorded, with its size and its number of messages, after its dump: MPI_Send and
// MPI_Recv at each size, and at the first size wildcards, persistent requests and the stream.
// Last come the turns of the stream that ended in idle polling, which is counted too.
void run_counted(const Partner& partner, std::span<const size_t> sizes, const Record& record);

}  // namespace openib::perftest
