// A GPU through CUDA's driver, which is loaded by name so that the tests build without it.
#include <dlfcn.h>

#include "tests/mpi/gpu_calls.h"
#include "tests/mpi/harness.h"

enum { kAttachGlobal = 1 };

static void* driver;
static void* context;

static void* find_call(const char* name) {
    void* call = dlsym(driver, name);
    CHECK(call != NULL, "CUDA's driver lacks %s", name);
    return call;
}

#define CUDA(name, ...) ((int (*)(__VA_ARGS__))find_call(#name))

// Only once for each thread, as in a program that uses the driver itself.
static void enter_context(void) {
    static _Thread_local bool entered;
    CHECK(entered || CUDA(cuCtxSetCurrent, void*)(context) == 0, "cannot enter the GPU's context");
    entered = true;
    void* current = NULL;
    CHECK(CUDA(cuCtxGetCurrent, void**)(&current) == 0 && current == context,
          "MPI has taken this thread's context away");
}

static void* allocate_on_device(size_t bytes) {
    void* memory = NULL;
    enter_context();
    return CUDA(cuMemAlloc_v2, void**, size_t)(&memory, bytes) == 0 ? memory : NULL;
}

static void* allocate_from_pool(size_t bytes) {
    void* memory = NULL;
    enter_context();
    const bool done = CUDA(cuMemAllocAsync, void**, size_t, void*)(&memory, bytes, NULL) == 0 &&
                      CUDA(cuStreamSynchronize, void*)(NULL) == 0;
    return done ? memory : NULL;
}

static void* allocate_managed(size_t bytes) {
    void* memory = NULL;
    enter_context();
    const int status =
        CUDA(cuMemAllocManaged, void**, size_t, unsigned)(&memory, bytes, kAttachGlobal);
    return status == 0 ? memory : NULL;
}

static int release(void* address) {
    enter_context();
    return CUDA(cuMemFree_v2, void*)(address);
}

// A copy from pageable memory may return before its bytes have reached the GPU.
static int copy(void* to, const void* from, size_t bytes) {
    enter_context();
    const int status = CUDA(cuMemcpy, void*, const void*, size_t)(to, from, bytes);
    return status != 0 ? status : CUDA(cuStreamSynchronize, void*)(NULL);
}

GpuCalls open_cuda(void) {
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(driver != NULL, "%s", dlerror());
    CHECK(CUDA(cuInit, unsigned)(0) == 0 &&
              CUDA(cuDevicePrimaryCtxRetain, void**, int)(&context, 0) == 0,
          "CUDA finds no GPU");
    return (GpuCalls){job.gpu == kGpuPooled ? allocate_from_pool : allocate_on_device,
                      allocate_managed, release, copy, NULL};
}
