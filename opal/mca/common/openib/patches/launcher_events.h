// Open MPI 5.0's launcher, up to PRRTE 3.0.8, never forgets a look-up that it has answered. When
// the key is published again, it gives the value to whichever request has taken that one's place,
// such as those of MPI_Comm_spawn. So there, what we post travels as PMIx events.
#pragma once

#include <functional>
#include <vector>

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {

// The functions exist only if this is true.
inline constexpr bool kPostsAsEvents = OMPI_MAJOR_VERSION == 5;

// Once for each engine, when PMIx has a launcher. Values are kept from now on, until they are
// awaited.
void receive_events();
// As Directory's post and await, with one key for each process.
void post_event(ProcessName to, ByteView value);
void await_events(std::function<void(std::vector<Bytes>)> arrived);

}  // namespace openib::patches
