// Finds a path that works, for a peer's first link and for its extra rails. Used under the data
// lock.
#pragma once

#include "btl_openib/engine/worker.h"

namespace openib {

// It has work that datagrams cannot carry or a failed link to settle, or it may be dead.
bool needs_a_link(const Worker& worker, const Peer& peer);
bool should_start_dialling(const Worker& worker, const Peer& peer);
// The delay is ours, or the peer has said that it is busy.
bool wait_is_excused(const Worker& worker, const Peer& peer, Time now);

// Starts, ends and replaces the peer's dials. Gives the time for the next call.
Time mind_dials(Worker& worker, Peer& peer, Time now);
// Gives free slots to the peers that wait for one.
void serve_slot_queue(Worker& worker, Time now);
// `failure` is null for a dial that has become a link. The reference is then invalid.
void end_dial(Worker& worker, Peer& peer, const OpenDial& dial, const Failure* failure);
void hang_up(Worker& worker, Peer& peer);
// Notes what a failure says about its path. `since` is when the link or dial began.
void note_path_failure(Worker& worker, Peer& peer, const Path& path, const Failure& failure,
                       Time since);
void on_link_ready(Worker& worker, Link& link);

// The local adapters that may carry a transfer with the peer: those of its rails, present or to
// come, and a second one to fail over to. All of them while it has no link.
DeviceSet adapters_for(Worker& worker, const Peer& peer);

}  // namespace openib
