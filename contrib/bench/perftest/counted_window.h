#pragma once

#include <array>

#include "contrib/bench/perftest/job.h"

// One-sided work for callgrind to count, in the manner of counted.h. The leader starts an
// operation, the target makes one call of MPI_Iprobe, and the leader flushes. Whenever Open MPI
// then finds nothing to do and yields, the target gets another turn.
//
// callgrind dumps four parts: no operation, which shows what an idle turn costs, then put, get and
// fetch-and-op. It does not collect inside `uncounted_calls`.
namespace openib::perftest {

struct CountedWindowWork {
    int operations;            // in each part
    std::array<int, 4> turns;  // of the target
};

CountedWindowWork run_counted_window(const Partner& partner);

}  // namespace openib::perftest
