#pragma once

#include <infiniband/verbs.h>

namespace openib {

// The kernel's soft iWARP writes to its TCP socket inside ibv_post_send. If the connection has just
// broken, that raises SIGPIPE in the caller's thread. From now on this context's posts swallow it.
void swallow_sigpipe_in_posts(ibv_context& context);

}  // namespace openib
