// The end of a connection: goodbyes, a peer that comes back with a new engine, and forgetting the
// peers of a job that has disconnected. Used under the data lock.
#pragma once

#include "btl_openib/engine/worker.h"

namespace openib {

// For a peer that is not open, or any peer of a worker that is closing. Gives the time for the next
// call.
Time part(Worker& worker, Peer& peer, Time now);

// Something that the peer may be waiting for has not been acknowledged.
bool lacks_last_messages(const Worker& worker, const Peer& peer);

// It waits for our acknowledgements in order to finalize.
void on_peer_closing(Peer& peer);
// For where no link or datagram stream can carry one.
void send_handshake_goodbye(Worker& worker, ProcessName process, uint64_t secret, const Path& path,
                            uint64_t link_id);
// All our messages before the number `received` have reached it.
void on_goodbye(Worker& worker, Peer& peer, uint32_t received);
void on_restart(Worker& worker, Peer& peer, uint64_t secret);

// When a peer at rest may be freed; kNever if it must stay.
Time time_to_forget(const Worker& worker, const Peer& peer, Time now);

}  // namespace openib
