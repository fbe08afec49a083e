#pragma once

#include <list>

#include "btl_openib/match/route.h"

namespace openib::match {

// The receiving end of a rendezvous. A first part of the message is read, and the rest is pulled.
struct Inflow : Hook {
    Inflow* next = nullptr;  // among those that the route pulls
    Route* route = nullptr;
    Ticket ticket = 0;
    size_t size = 0;
    Receive* receive = nullptr;  // null until it is matched

    size_t offered = 0;      // the extents so far reach up to here
    std::list<Read> reads;   // one for each extent
    size_t reads_tried = 0;  // the first so many
    size_t reads_under_way = 0;
    bool may_read = true;

    size_t covered = 0;  // all before here has been stored, or is being read
    size_t asked = 0;    // all before here has been pulled
    bool pulling = false;
};

}  // namespace openib::match
