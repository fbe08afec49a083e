// Finds the processes of this host that use openib, and reads them.
#pragma once

#include <sys/types.h>

#include <set>

#include "contrib/tools/top/json.h"

namespace openib::top {

struct Selection {
    std::set<pid_t> ancestors;  // if there are any: only these processes and their descendants
    size_t most_rows = 256;
};

// Null if it is not a rank.
Json read_rank(pid_t process, size_t most_rows);

// An array, in order of job and rank. One that cannot be read has the key "error".
Json read_ranks(const Selection& selection);

}  // namespace openib::top
