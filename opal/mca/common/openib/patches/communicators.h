// A BTL is not told of communicators, so these follow the PML's add_comm and del_comm.
#pragma once

#include "btl_openib/api/engine.h"

namespace openib::patches {

// The PML must have been selected. Later calls do nothing.
void follow_communicators(Engine& engine);
void stop_following_communicators();

}  // namespace openib::patches
