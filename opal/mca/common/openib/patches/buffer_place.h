// Open MPI asks the GPU's driver about the address passed to a call. With MPI_BOTTOM, or any
// datatype with a displacement, the data can lie in another kind of memory than that address.
#pragma once

namespace openib::patches {

// From now on it asks about the data. False if that could not be arranged for every caller.
bool judge_buffers_by_their_data(bool (*is_on_gpu)(const void* address));

}  // namespace openib::patches
