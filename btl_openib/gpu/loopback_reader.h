// Has an adapter read this process's own memory, on a queue pair whose failure harms nothing.
#pragma once

#include <string>

#include "btl_openib/base/host.h"
#include "btl_openib/memory/pages.h"
#include "btl_openib/verbs/loopback.h"

namespace openib::gpu {

class LoopbackReader {
public:
    static constexpr size_t kMostBytes = 1024;

    // Throws std::runtime_error unless the adapter can read host memory in this way.
    LoopbackReader(Device& device, const LoopbackRoute& route);

    // What went wrong, if a read from there does not give these bytes.
    std::optional<std::string> check(RemoteAddress source, ByteView expected);

private:
    // In a page of its own, which registering may withhold from a child process.
    const Pages page_{1};
    const RegionHandle region_;
    DataLock lock_;
    Driver driver_;
    CompletionQueue completions_;
    Loopback loopback_;
};

}  // namespace openib::gpu
