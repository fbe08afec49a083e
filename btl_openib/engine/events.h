// Tells the embedder's account of link health what has happened. Used under the data lock.
#pragma once

#include "btl_openib/engine/worker.h"

namespace openib {

// The caller adds the cause and the pause. `path` may be null.
health::Event event_between(const Worker& worker, health::Kind kind, const Peer& peer,
                            const Path* path);
void record(const Worker& worker, health::Event event);

// For a link that worked and has failed, and then for when its traffic flows again.
void record_outage(const Worker& worker, const Peer& peer, const Link& link, Time now);
void record_recovery(const Worker& worker, const Peer& peer, const Link& link, Time now);

void record_port_event(const Worker& worker, health::Kind kind, const Port& port, std::string cause,
                       Duration pause = {});

}  // namespace openib
