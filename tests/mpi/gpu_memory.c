// The tests' message buffers, which --gpu puts on a GPU.
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "contrib/softgpu/softgpu.h"
#include "tests/mpi/gpu_calls.h"
#include "tests/mpi/harness.h"

static void* find_call(const char* name) {
    void* call = dlsym(RTLD_DEFAULT, name);
    CHECK(call != NULL, "--gpu needs `openib_run --soft-gpu`");
    return call;
}

#define SOFTGPU(name) ((__typeof__(softgpu_##name)*)find_call("softgpu_" #name))

static GpuCalls calls;

static void open_gpu(void) {
    const char* cuda = getenv("TEST_CUDA");
    calls = job.gpu == kGpuPooled || (cuda != NULL && strcmp(cuda, "real") == 0)
                ? open_cuda()
                : (GpuCalls){SOFTGPU(malloc), SOFTGPU(malloc_managed), SOFTGPU(free),
                             SOFTGPU(memcpy), SOFTGPU(copied_bytes)};
}

static const GpuCalls* gpu(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_gpu);
    return &calls;
}

bool buffers_are_on_gpu(void) {
    return job.gpu == kGpuAll || job.gpu == kGpuManaged || job.gpu == kGpuPooled ||
           job.gpu == (leads_pair() ? kGpuLeaders : kGpuFollowers);
}

void* allocate_buffer(size_t bytes) {
    if (!buffers_are_on_gpu()) return allocate(bytes);
    if (bytes == 0) bytes = 1;
    void* memory = job.gpu == kGpuManaged ? gpu()->allocate_managed(bytes) : gpu()->allocate(bytes);
    CHECK(memory != NULL, "cannot allocate %zu bytes on the GPU", bytes);
    return memory;
}

void free_buffer(void* buffer) {
    if (buffers_are_on_gpu()) {
        CHECK(gpu()->release(buffer) == 0, "%p is not the GPU's", buffer);
    } else {
        free(buffer);
    }
}

void copy_buffer(void* to, const void* from, size_t bytes) {
    if (buffers_are_on_gpu()) {
        CHECK(gpu()->copy(to, from, bytes) == 0, "%zu bytes overrun a GPU buffer", bytes);
    } else {
        memcpy(to, from, bytes);
    }
}

void* open_view(const void* buffer, size_t bytes) {
    if (!buffers_are_on_gpu()) return (void*)buffer;
    void* view = allocate(bytes);
    copy_buffer(view, buffer, bytes);
    return view;
}

void close_view(void* view, void* changed_buffer, size_t bytes) {
    if (!buffers_are_on_gpu()) return;
    if (changed_buffer != NULL) copy_buffer(changed_buffer, view, bytes);
    free(view);
}

bool gpu_is_real(void) { return buffers_are_on_gpu() && gpu()->copied_bytes == NULL; }

unsigned long long bytes_copied_by_gpu(void) {
    return buffers_are_on_gpu() && !gpu_is_real() ? gpu()->copied_bytes() : 0;
}
