#pragma once

#include "btl_openib/status/board.h"

namespace openib::window {

class Dispatcher;

// What openib_top shows of windows: the locks that this process holds and wants.
struct StatusTables {
    static status::Entries of(const Dispatcher& dispatcher);
};

}  // namespace openib::window
