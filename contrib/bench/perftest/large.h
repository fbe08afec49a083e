#pragma once

#include <cstddef>

#include "contrib/bench/perftest/job.h"

// Single large messages from the leader. Both ends call each of these, and both get the result.
namespace openib::perftest {

// The share of a message's time that neither rank spends inside MPI, if the receive was posted
// first and both have other work for long enough.
double measure_overlap(const Partner& partner, size_t size, double seconds);

struct GpuTransfer {
    double bandwidth;  // MB/s
    double copies;     // of each byte, by the two GPUs together
};

// Between buffers on the pretend GPU.
GpuTransfer measure_gpu_transfer(const Partner& partner, size_t size, double seconds);

}  // namespace openib::perftest
