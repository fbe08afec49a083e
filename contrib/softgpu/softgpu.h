// The pretend GPU's own calls, for programs that run under `openib_run --soft-gpu`. Look them up
// with dlsym(RTLD_DEFAULT, ...) after MPI_Init. docs/gpu.md describes them.
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

// Memory that faults when the processor touches it. Null if there is no room.
void* softgpu_malloc(size_t bytes);
// Memory that counts as the GPU's but that the processor can use too. It cannot be registered.
void* softgpu_malloc_managed(size_t bytes);
// Like the first, but softgpu_remap puts new pages behind it, as hipMemMap can.
void* softgpu_malloc_mapped(size_t bytes);
// These give 0, or -1 for an address or length outside any allocation.
int softgpu_free(void* address);
int softgpu_remap(void* address);
int softgpu_memcpy(void* to, const void* from, size_t bytes);
// Bytes that Open MPI and its components have copied from or to the GPU.
unsigned long long softgpu_copied_bytes(void);

#ifdef __cplusplus
}
#endif
