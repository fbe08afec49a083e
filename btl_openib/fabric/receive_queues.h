#pragma once

#include <string_view>

#include "btl_openib/base/config.h"

namespace openib {

// Reads a `receive_queues` value such as "P,128,256:S,65536,1024". Every entry is checked, but the
// engine has one receive size, so the last entry decides. Throws Error naming the entry and its
// bad field; the caller adds where the value came from.
ReceiveLayout parse_receive_queues(std::string_view text);

}  // namespace openib
