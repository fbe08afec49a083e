// What the tests ask of a GPU, pretend or real. Those that give an int give 0 for success.
#pragma once

#include <stddef.h>

typedef struct {
    void* (*allocate)(size_t bytes);
    void* (*allocate_managed)(size_t bytes);
    int (*release)(void* address);
    int (*copy)(void* to, const void* from, size_t bytes);
    unsigned long long (*copied_bytes)(void);  // by MPI; null if the GPU does not count them
} GpuCalls;

// On the first GPU of whichever libcuda.so.1 the loader finds.
GpuCalls open_cuda(void);
