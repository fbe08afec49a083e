// What openib_top shows of the engine: its ports, its peers and their links.
#pragma once

#include "btl_openib/status/board.h"

namespace openib {

class Engine;

struct EngineTables {
    static status::Entries of(const Engine& engine);

private:
    static status::Entries peer_entries();
    static status::Entries link_entries();
};

}  // namespace openib
