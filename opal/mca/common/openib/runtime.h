// The process's one engine, which the BTL, the MTL and windows share.
#pragma once

#include "btl_openib/api/engine.h"
#include "btl_openib/gpu/gpu_memory.h"
#include "btl_openib/health/journal.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/host_log.h"
#include "opal/mca/common/openib/job_total.h"
#include "opal/mca/common/openib/monitor.h"
#include "opal/mca/common/openib/pmix_directory.h"
#include "opal/mca/common/openib/settings.h"
#include "opal/mca/common/openib/transport_watch.h"

namespace openib {

// The engine's tags: below these Open MPI's own BTL tags, and above them the windows' and
// JobTotal's.
inline constexpr uint8_t kFirstMtlTag = 0xf0;
inline constexpr uint8_t kLastMtlTag = kFirstBackgroundTag - 1;

// For each component's register function.
void register_shared_variables(const mca_base_component_t* component);

// osc/openib's, for whenever osc/rdma may just have been loaded. Open MPI does not load osc/openib
// itself under `--mca osc rdma,sm`.
void take_windows_from_osc_rdma();

class Runtime {
public:
    // For btl_init and mtl_init. Null if this process has no usable port, which is reported if the
    // user asked for openib. Bad settings end the job. Each success needs a release().
    static Runtime* acquire();
    static void release();
    // Null unless someone holds it.
    static Runtime* running();
    // The BTL or the MTL has tried to start.
    static bool was_wanted();

    // For each layer's add_procs, when the ranks have exchanged their cards.
    void on_processes_added();
    // Null if there is no path. That is reported if the user asked for openib.
    Peer* reach(const opal_proc_t* process);

    // Ends the job. The reason must have been reported.
    [[noreturn]] static void abort_job();

    Engine& engine() { return *engine_; }
    gpu::GpuMemory& gpu() { return *gpu_; }
    TransportWatch& transport() { return *transport_; }

    Settings settings;
    HostLog log;

    // Called after transfers have ended outside the engine's progress, on a GPU's copy.
    void (*after_gpu_progress)() = nullptr;
    // Lets Open MPI deal with a lost peer. If it is unset or gives false, the job ends.
    bool (*survive_loss)(Peer&) = nullptr;

private:
    bool start();
    void print_summary();

    PmixDirectory directory_;
    std::unique_ptr<MemoryEvents> memory_events_;
    std::optional<health::Journal> journal_;
    std::unique_ptr<gpu::Accelerator> accelerator_;
    std::optional<Engine> engine_;
    std::optional<gpu::GpuMemory> gpu_;  // its end closes the engine, so the others go before
    std::optional<JobTotal> job_total_;
    std::optional<TransportWatch> transport_;
    std::optional<Monitor> monitor_;
};

}  // namespace openib
