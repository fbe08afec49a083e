#pragma once

#include "btl_openib/base/counters.h"
#include "btl_openib/base/host.h"
#include "btl_openib/status/board.h"

namespace openib {

// Shows this process to openib_top. The counters must outlive it.
class Monitor {
public:
    Monitor(std::string host, const Directory& directory, const Counters& counters);

private:
    status::Entries entries(const Counters& counters) const;

    const std::string host_;
    const ProcessName self_;
    const uint32_t job_size_;
    status::Board board_;
};

}  // namespace openib
