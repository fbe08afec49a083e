// Follows the directions on a process's board. Nothing that the process holds is trusted: it runs
// on meanwhile, and root may be reading any user's.
#pragma once

#include "contrib/tools/top/json.h"
#include "contrib/tools/top/remote_memory.h"

namespace openib::top {

// Adds the board's entries to `into`. A table keeps `most_rows` rows, and as many notable ones; if
// any are left out, NAME_omitted counts them. Throws for a malformed board.
void read_board(const Json& board, RemoteMemory& memory, size_t most_rows, Json& into);

}  // namespace openib::top
