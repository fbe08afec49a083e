// The tests' message buffers, which --gpu puts on the pretend GPU.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "contrib/softgpu/softgpu.h"
#include "tests/mpi/harness.h"

static void* find_call(const char* name) {
    void* call = dlsym(RTLD_DEFAULT, name);
    CHECK(call != NULL, "--gpu needs `openib_run --soft-gpu`");
    return call;
}

#define SOFTGPU(name) ((__typeof__(softgpu_##name)*)find_call("softgpu_" #name))

bool buffers_are_on_gpu(void) {
    return job.gpu == kGpuAll || job.gpu == kGpuManaged ||
           job.gpu == (leads_pair() ? kGpuLeaders : kGpuFollowers);
}

void* allocate_buffer(size_t bytes) {
    if (!buffers_are_on_gpu()) return allocate(bytes);
    if (bytes == 0) bytes = 1;
    void* memory = job.gpu == kGpuManaged ? SOFTGPU(malloc_managed)(bytes) : SOFTGPU(malloc)(bytes);
    CHECK(memory != NULL, "cannot allocate %zu bytes on the GPU", bytes);
    return memory;
}

void free_buffer(void* buffer) {
    if (buffers_are_on_gpu()) {
        CHECK(SOFTGPU(free)(buffer) == 0, "%p is not the GPU's", buffer);
    } else {
        free(buffer);
    }
}

void copy_buffer(void* to, const void* from, size_t bytes) {
    if (buffers_are_on_gpu()) {
        CHECK(SOFTGPU(memcpy)(to, from, bytes) == 0, "%zu bytes overrun a GPU buffer", bytes);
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

unsigned long long bytes_copied_by_gpu(void) {
    return buffers_are_on_gpu() ? SOFTGPU(copied_bytes)() : 0;
}
