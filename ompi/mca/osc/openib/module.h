// One MPI window.
#pragma once

#include <optional>

#include "btl_openib/window/dispatcher.h"
#include "ompi/mca/osc/openib/allocation.h"
#include "ompi/mca/osc/openib/datatypes.h"
#include "opal/mca/common/openib/runtime.h"

namespace openib::osc {

// The window's ranks of the group that was last posted to, or started with. A search takes as long
// as the window is large, and programs use the same groups again and again.
struct KnownGroup {
    ompi_group_t* group = nullptr;  // retained
    std::vector<uint32_t> ranks;
};

class Module final : public ompi_osc_base_module_t, window::Runner {
public:
    struct Arguments {
        void** base;
        size_t size;
        OscUnit unit;
        ompi_communicator_t* communicator;
        opal_info_t* info;
        int flavor;
    };

    // Collective. Sets the handle's module, or returns an MPI error.
    static int create(ompi_win_t* handle, const Arguments& arguments,
                      const WindowSettings& options);
    ~Module() override;

    ompi_win_t* const handle;
    ompi_communicator_t* communicator = MPI_COMM_NULL;  // a duplicate
    std::optional<window::ServedWindow> window;
    gpu::Accelerator* accelerator = nullptr;
    LayoutCache layouts;
    KnownGroup posted_to;
    KnownGroup started_with;
    int64_t open_requests = 0;  // Progress's

private:
    explicit Module(ompi_win_t* handle);

    int open(const Arguments& arguments, const WindowSettings& options);
    static int free_window(ompi_win_t* handle) noexcept;

    Peer* reach(uint32_t rank) override;
    void poll() override;

    Runtime& runtime_;
    Allocation allocation_;
    const void* own_part_ = nullptr;  // of that, which the registration cache may keep
    std::atomic<unsigned> polls_{0};
};

inline Module& module_of(ompi_win_t* handle) { return *static_cast<Module*>(handle->w_osc_module); }

// Each sets its part of the module's functions.
void set_operations(ompi_osc_base_module_t& module);
void set_synchronisation(ompi_osc_base_module_t& module);

int error_code_of(window::Status status);

inline int to_mpi(window::Status status) {
    return status == window::Status::kOk ? MPI_SUCCESS : error_code_of(status);
}

// Collective.
inline bool all_agree(bool mine, MPI_Comm communicator) {
    int all = mine;
    return PMPI_Allreduce(MPI_IN_PLACE, &all, 1, MPI_INT, MPI_MIN, communicator) == MPI_SUCCESS &&
           all != 0;
}

}  // namespace openib::osc
