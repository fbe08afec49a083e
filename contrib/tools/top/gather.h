// One openib_top on each host of a job, started by mpirun or srun, makes one report.
#pragma once

#include <functional>

#include "contrib/tools/top/json.h"

namespace openib::top {

bool has_launcher();

// One process of each host calls `look`. Rank 0 gets an array of the results, and the others null.
Json gather(const std::function<Json()>& look);

}  // namespace openib::top
