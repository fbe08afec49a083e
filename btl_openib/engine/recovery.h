// The end of a link. What it carried is sent again only after both ends have flushed or destroyed
// their queue pairs, so that nothing late can land on top of the replay. Used under the data lock.
#pragma once

#include "btl_openib/engine/worker.h"

namespace openib {

// Takes the peer's failed and parked links towards their end. Gives the time for the next call.
Time tear_down_links(Worker& worker, Peer& peer, Time now);
// The peer's end of this link is fenced. With `asks`, it waits to hear the same of ours.
void on_fence(Peer& peer, uint64_t link_id, bool asks);
// A question or its answer may have gone down with a link.
void repeat_questions(Peer& peer);

}  // namespace openib
