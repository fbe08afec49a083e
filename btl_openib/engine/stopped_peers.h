// Tells a peer that is stopped, as in a debugger, from one that runs and that no path reaches.
//
// The fabric cannot, so the peer is called through the job's name service, which does not use the
// fabric. We call ourselves each time too: silence means something only if that call comes back.
// Where there is no name service, the peer is pinged, and so are its neighbours on its host: if
// they answer on the same ports, the fabric is not what keeps it silent.
// Used under the data lock.
#pragma once

#include "btl_openib/engine/worker.h"

namespace openib {

// For a peer that is out of reach. True once it is time to give it up.
bool has_run_out_of_time(Worker& worker, Peer& peer, Time now);
// `is_echo`: it was our call to ourselves, or to a neighbour.
void on_roll_call_answer(Peer& peer, bool is_echo);
void note_pong_in_roll_calls(Worker& worker, Peer& from, bool is_closing);

// For each look at a peer with a working link. Its adapter answers for a stopped process, so it is
// waited for anyway, and this only says so.
void note_unacknowledged_wait(Worker& worker, Peer& peer, bool moved);

}  // namespace openib
