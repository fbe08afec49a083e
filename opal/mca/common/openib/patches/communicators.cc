#include "opal/mca/common/openib/patches/communicators.h"

#include "opal/mca/common/openib/connected_jobs.h"
#include "opal/mca/common/openib/patches/pml_table.h"

namespace openib::patches {
namespace {

// Not destroyed by exit(), which may come before MPI_Finalize.
ConnectedJobs* connected_jobs = nullptr;
PmlEntry<mca_pml_base_module_add_procs_fn_t> checked_add;
PmlEntry<mca_pml_base_module_add_comm_fn_t> followed_add;
PmlEntry<mca_pml_base_module_del_comm_fn_t> followed_delete;

int add_checked(ompi_proc_t** processes, size_t count) noexcept {
    require_same_pml({processes, count});
    return checked_add.original(processes, count);
}

int add_followed(ompi_communicator_t* communicator) noexcept {
    const int status = followed_add.original(communicator);
    if (connected_jobs && status == OMPI_SUCCESS) connected_jobs->add(communicator);
    return status;
}

int delete_followed(ompi_communicator_t* communicator) noexcept {
    if (connected_jobs) connected_jobs->remove(communicator);
    return followed_delete.original(communicator);
}

}  // namespace

void follow_communicators(Engine& engine) {
    if (connected_jobs) return;
    connected_jobs = new ConnectedJobs(engine);
    checked_add.install(mca_pml.pml_add_procs, add_checked);
    followed_delete.install(mca_pml.pml_del_comm, delete_followed);
    followed_add.install(mca_pml.pml_add_comm, add_followed);
}

void stop_following_communicators() {
    followed_add.remove();
    followed_delete.remove();
    checked_add.remove();
    delete std::exchange(connected_jobs, nullptr);
}

}  // namespace openib::patches
