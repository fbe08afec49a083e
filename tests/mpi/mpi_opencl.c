// Messages from and into OpenCL's shared virtual memory and mapped buffers.
#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/mpi/harness.h"

// Each round releases its memory, so the next may get new pages at the same address.
enum { kRounds = 3, kBytes = kLargestProtocolSize };

#define MUST(call) CHECK((call) == CL_SUCCESS, "%s failed", #call)

static cl_context context;
static cl_command_queue queue;

static void open_device(void) {
    cl_platform_id platform = NULL;
    cl_device_id device = NULL;
    MUST(clGetPlatformIDs(1, &platform, NULL));
    MUST(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    CHECK(queue != NULL, "cannot open the OpenCL device");
}

// The buffer holds this rank's payload for the round, and ends with the partner's.
static void swap_with_partner(char* buffer, int round) {
    for (int i = 0; i < kProtocolSizeCount; ++i) {
        MPI_Request request;
        MPI_Isend(buffer, kProtocolSizes[i], MPI_BYTE, partner(), 0, MPI_COMM_WORLD, &request);
        receive_payload(kProtocolSizes[i], key_of(partner(), round, 0), partner(), 0,
                        MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Request request;
    MPI_Irecv(buffer, kBytes, MPI_BYTE, partner(), 1, MPI_COMM_WORLD, &request);
    send_payload(kBytes, key_of(job.rank, round, 0), partner(), 1, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void through_shared_virtual_memory(char* host, int round) {
    char* shared = clSVMAlloc(context, CL_MEM_READ_WRITE, kBytes, 0);
    CHECK(shared != NULL, "the device has no shared virtual memory");
    MUST(clEnqueueSVMMemcpy(queue, CL_TRUE, shared, host, kBytes, 0, NULL, NULL));
    MUST(
        clEnqueueSVMMap(queue, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, shared, kBytes, 0, NULL, NULL));
    swap_with_partner(shared, round);
    MUST(clEnqueueSVMUnmap(queue, shared, 0, NULL, NULL));
    MUST(clEnqueueSVMMemcpy(queue, CL_TRUE, host, shared, kBytes, 0, NULL, NULL));
    clSVMFree(context, shared);
}

static void through_mapped_buffer(char* host, int round) {
    cl_mem buffer = clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, kBytes, NULL, NULL);
    MUST(clEnqueueWriteBuffer(queue, buffer, CL_TRUE, 0, kBytes, host, 0, NULL, NULL));
    char* mapped = clEnqueueMapBuffer(queue, buffer, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, kBytes,
                                      0, NULL, NULL, NULL);
    CHECK(mapped != NULL, "cannot map a buffer");
    swap_with_partner(mapped, round);
    MUST(clEnqueueUnmapMemObject(queue, buffer, mapped, 0, NULL, NULL));
    MUST(clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, kBytes, host, 0, NULL, NULL));
    MUST(clReleaseMemObject(buffer));
}

int main(void) {
    job.test = "opencl";
    start_job(MPI_THREAD_FUNNELED);
    CHECK(job.size % 2 == 0, "needs an even number of ranks");
    open_device();
    char* host = allocate(kBytes);
    for (int round = 0; round < 2 * kRounds; ++round) {
        fill_payload(host, kBytes, key_of(job.rank, round, 0));
        (round < kRounds ? through_shared_virtual_memory : through_mapped_buffer)(host, round);
        check_payload(host, kBytes, key_of(partner(), round, 0));
    }
    free(host);
    MUST(clReleaseCommandQueue(queue));
    MUST(clReleaseContext(context));
    if (job.rank == 0) puts("ok opencl");
    finish_job();
    return 0;
}
