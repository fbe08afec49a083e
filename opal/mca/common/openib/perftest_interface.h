// What libopenib.so exports for openib_perftest, which finds it with dlsym because it also runs
// without openib. For one thread, between MPI_Init and MPI_Finalize.
#pragma once

#include <cstddef>
#include <cstdint>

namespace openib {

enum class PathTest : uint8_t { kWorks, kNoPath, kNoAnswer };

}  // namespace openib

extern "C" {
// A JSON object with kTransportFields, which lasts until the next call. Null if this process has
// no engine, and then the others must not be called.
[[gnu::visibility("default")]] const char* openib_perftest_transport();

// Sends a message to each of these ranks of MPI_COMM_WORLD, outside MPI, and waits up to the
// reconnect timeout. One that does not answer is lost, but the job goes on.
[[gnu::visibility("default")]] void openib_perftest_try_paths(const int* ranks, size_t count,
                                                              openib::PathTest* results);

// Large transfers take only the rail at this port of ours; -1 is all rails again.
[[gnu::visibility("default")]] void openib_perftest_use_port(int port);
}
