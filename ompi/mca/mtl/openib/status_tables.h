#pragma once

#include "btl_openib/match/protocol.h"
#include "btl_openib/status/board.h"

namespace openib::match {

// What openib_top shows of the MTL: posted receives, unexpected messages and waiting sends.
struct StatusTables {
    static status::Entries of(const Protocol& protocol);
};

}  // namespace openib::match
