// A BTL is not told of communicators, so these follow the PML's add_comm and del_comm.
#pragma once

#include "btl_openib/engine/engine.h"

namespace openib::patches {

// Thread safe, and may be repeated. The PML must have been selected.
void follow_communicators(Engine& engine);
void stop_following_communicators();

}  // namespace openib::patches
