#pragma once

#include <functional>

#include "contrib/bench/perftest/job.h"

// Work for callgrind to count. The two ranks share a host and take turns outside MPI, so a receive
// starts after its message has arrived and nothing spins.
//
// callgrind finds the parts by name. It collects inside `counted_calls`, and dumps the
// blocking part on leaving `end_blocking_part`; what follows is the stream.
extern "C" void counted_calls(const std::function<void()>& calls);
extern "C" void end_blocking_part();

namespace openib::perftest {

struct CountedWork {
    int blocking;
    int stream;
    int stalls;  // turns of the stream that ended in idle polling, which is counted too
};

CountedWork run_counted(const Partner& partner);

}  // namespace openib::perftest
