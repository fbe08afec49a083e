// Who a peer is: its card, and the secret that tells one engine of a process from its next. Used
// under the data lock.
#pragma once

#include "btl_openib/engine/worker.h"

namespace openib {

// Sends for the card if it is missing. The peer is served again when the look-up ends.
bool has_card(Worker& worker, Peer& peer, Time now);
// For a peer that is silent or has gone, and may have started another engine.
void look_for_new_card(Worker& worker, Peer& peer, Time now);
// `newest` says that the card did not come from a cache.
void learn_card(Worker& worker, Peer& peer, Card card, bool newest);
// True if the secret is that of the engine that we are talking to. A new one ends the old
// connection, and is recognised once that is done.
bool recognise(Worker& worker, Peer& peer, uint64_t secret);
// Tells the peer of our ports that differ from the published card.
void announce_changed_ports(Worker& worker, Peer& peer);

}  // namespace openib
