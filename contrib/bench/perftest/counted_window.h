#pragma once

#include <array>

#include "contrib/bench/perftest/job.h"

// One-sided work for callgrind to count, in the manner of counted.h. The leader starts an
// operation, the target makes one call of MPI_Iprobe, and the leader flushes. Whenever Open MPI
// then finds nothing to do and yields, the target gets another turn.
//
// callgrind dumps six parts: no operation, which shows what an idle turn costs; put, get and
// fetch-and-op; and put and get again, with each flush's first yield ignored, which shows what a
// round of waiting costs. It does not collect inside `uncounted_calls`.
namespace openib::perftest {

struct CountedWindowWork {
    int operations;             // in each part
    std::array<int, 6> turns;   // of the target
    std::array<int, 6> yields;  // of the leader
};

CountedWindowWork run_counted_window(const Partner& partner);

}  // namespace openib::perftest
