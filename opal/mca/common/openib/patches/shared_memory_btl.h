// Drives Open MPI's shared-memory BTL from the MTL, which no interface provides for.
#pragma once

#include <span>
#include <vector>

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {

class SharedMemoryBtl {
public:
    struct LocalRank {
        ProcessName name;
        mca_btl_base_endpoint_t* endpoint;  // null for this process, or if it cannot be reached
    };
    enum class Copy : uint8_t { kDone, kForbidden, kUnfinished };

    // Up to Open MPI 5.0.8, only pml/ob1 starts the BTLs.
    static void start_btls(bool mpi_threads) { mca_bml_base_init(false, mpi_threads); }
    // It is selected, and has started.
    static bool is_running();

    // Adds this job's ranks on this host to the BTL, has `receive` called for the tags from
    // `first_tag` to `last_tag`, and gives those ranks in order. It gives none if the BTL is not
    // selected. Throws Error if one is missing from `processes` or a tag is taken.
    std::vector<LocalRank> open(std::span<ompi_proc_t*> processes, uint8_t first_tag,
                                uint8_t last_tag, mca_btl_base_module_recv_cb_fn_t receive);
    void close(std::span<ompi_proc_t*> processes);

    mca_btl_base_module_t* module() const { return module_; }

    // Whether the BTL can copy between processes. Otherwise it has no get, or makes one of sends.
    int poll() const { return module_->btl_component->btl_progress(); }
    bool has_single_copy() const;
    // kUnfinished if the BTL has started the copy but not completed it, which ours never do. The
    // caller must then end the job.
    Copy copy(mca_btl_base_endpoint_t* endpoint, void* to, uint64_t from, void* key,
              size_t size) const;

private:
    mca_btl_base_module_t* module_ = nullptr;
    std::vector<ompi_proc_t*> added_;
};

}  // namespace openib::patches
