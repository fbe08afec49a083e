#pragma once

#include "btl_openib/base/counters.h"
#include "btl_openib/base/host.h"
#include "btl_openib/status/board.h"

namespace openib {

// Shows this process to openib_top. What it is given must outlive it.
class Monitor {
public:
    Monitor(std::string_view host, const Directory& directory, const Counters& counters,
            const status::Entries& parts);

private:
    status::Entries entries(const Counters& counters) const;

    const status::Name host_;
    const ProcessName self_;
    const uint32_t job_size_;
    status::Board board_;
};

}  // namespace openib
