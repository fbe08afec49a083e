// CUDA's memory from cuMemAllocAsync or cuMemMap belongs to no context. An accelerator/cuda that
// was built without support for it takes the thread's own context away whenever it is shown some.
#pragma once

namespace openib::patches {

// Wraps the accelerator's check_addr, after which a thread then has a context for the address.
// Does nothing unless accelerator/cuda is selected.
void keep_cuda_context();

bool belongs_to_no_cuda_context(const void* address);

}  // namespace openib::patches
