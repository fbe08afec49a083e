// Tells the engine which other jobs this process has a communicator with.
#pragma once

#include <map>
#include <mutex>
#include <span>

#include "btl_openib/api/engine.h"
#include "opal/mca/common/openib/compat.h"

namespace openib {

// For the PML's add_procs. Ends the job if one of them belongs to a job with another PML, with
// which no message could be exchanged. Open MPI compares only the ranks of one job.
void require_same_pml(std::span<ompi_proc_t*> processes);

// Thread safe. Both calls may be repeated, and take any communicator.
class ConnectedJobs {
public:
    explicit ConnectedJobs(Engine& engine) : engine_(engine) {}

    // For the PML's add_comm. No member can finish making the communicator, and go on to finalize,
    // before this has returned.
    void add(const ompi_communicator_t* communicator);
    void remove(const ompi_communicator_t* communicator);

private:
    Engine& engine_;
    std::mutex mutex_;
    std::map<const ompi_communicator_t*, std::vector<uint32_t>> jobs_;
};

}  // namespace openib
