#pragma once

#include "btl_openib/base/counters.h"
#include "btl_openib/base/host.h"
#include "btl_openib/health/journal.h"
#include "btl_openib/status/board.h"
#include "opal/mca/common/openib/transport.h"

namespace openib {

class Engine;

// Shows this process to openib_top. What it is given must outlive it.
class Monitor {
public:
    Monitor(std::string host, const Directory& directory, const Counters& counters,
            const Engine& engine, const health::Journal& journal, const Transport& transport);

private:
    status::Entries entries(const Counters& counters, const Engine& engine,
                            const health::Journal& journal, const Transport& transport) const;

    const std::string host_;
    const ProcessName self_;
    const uint32_t job_size_;
    status::Board board_;
};

}  // namespace openib
