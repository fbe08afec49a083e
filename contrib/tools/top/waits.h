// Works out who waits for whom.
#pragma once

#include "contrib/tools/top/json.h"

namespace openib::top {

// Objects with job, rank, kind, peer (a rank, or null) and a sentence, the most telling first.
// A healthy job has passing waits too.
Json find_waits(const Json& hosts);

}  // namespace openib::top
