// All that the progress thread does for one peer. Used under the data lock.
#pragma once

#include "btl_openib/engine/worker.h"

namespace openib {

// Sets the peer's next deadline, and may free it. `soon` is for work that only waits for the
// adapter. True if some of the peer's work has ended since the last call.
bool supervise(Worker& worker, Peer& peer, Time now, Time soon);

}  // namespace openib
