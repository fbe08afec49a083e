// Which windows are ours.
#include "ompi/mca/osc/openib/module.h"
#include "opal/mca/common/openib/entry_points.h"
#include "opal/mca/common/openib/job_choice.h"
#include "opal/mca/common/openib/parameters.h"
#include "opal/mca/common/openib/patches/osc_rdma.h"
#include "opal/mca/common/openib/transport_watch.h"

namespace openib::osc {
namespace {

// Where another PML carries the job: below osc/ucx and osc/sm, above osc/pt2pt and 5.0's osc/rdma.
constexpr int kBystanderPriority = 21;

// Every rank must give the same answer, so it does not ask which BTLs have peers.
bool we_carry_the_job() { return selected_pml() == "ob1" || selected_mtl() == "openib"; }

// In a large window the cards are not all fetched; reaching one rank shows a common fabric.
bool reaches_all(Runtime& runtime, ompi_communicator_t* communicator) {
    const int ranks = ompi_comm_size(communicator);
    for (int rank = 0; rank < (ranks <= runtime.settings.windows.gather_limit ? ranks : 1);
         ++rank) {
        Peer* peer = runtime.reach(&ompi_comm_peer_lookup(communicator, rank)->super);
        if (!peer) return false;
        runtime.engine().release(*peer);
    }
    return true;
}

// Collective among processes that have the BTL or the MTL selected, because one with no usable
// port makes all of them choose another component.
int query(ompi_win_t* /*handle*/, void** /*base*/, size_t /*size*/, OscUnit /*unit*/,
          ompi_communicator_t* communicator, opal_info_t* /*info*/, int flavor) noexcept {
    if (flavor == MPI_WIN_FLAVOR_SHARED || !Runtime::was_wanted()) return -1;
    Runtime* runtime = Runtime::running();
    if (!all_agree(runtime && reaches_all(*runtime, communicator), communicator)) return -1;
    const int priority = runtime->settings.windows.priority;
    return we_carry_the_job() ? priority : std::min(priority, kBystanderPriority);
}

int select_window(ompi_win_t* handle, void** base, size_t size, OscUnit unit,
                  ompi_communicator_t* communicator, opal_info_t* info, int flavor,
                  int* model) noexcept {
    Runtime& runtime = *Runtime::running();
    runtime.log.trace("osc/openib serves a window");
    *model = MPI_WIN_UNIFIED;
    return Module::create(handle, {base, size, unit, communicator, info, flavor},
                          runtime.settings.windows);
}

}  // namespace
}  // namespace openib::osc

void openib::take_windows_from_osc_rdma() {
    if (!patches::osc_rdma_is_unpatched()) return;
    patches::redirect_osc_rdma(osc::query, osc::select_window);
}

void openib_fill_osc_component(ompi_osc_base_component_t* component) {
    namespace osc = openib::osc;
    component->osc_version.mca_register_component_params = []() noexcept {
        openib::register_parameters();
        return int{OMPI_SUCCESS};
    };
    component->osc_version.mca_open_component = openib::follow_choice;
    component->osc_init = [](bool /*progress_threads*/, bool /*mpi_threads*/) noexcept {
        openib::check_choice();
        openib::take_windows_from_osc_rdma();
        return int{OMPI_SUCCESS};
    };
    component->osc_query = osc::query;
    component->osc_select = osc::select_window;
    component->osc_finalize = [] { return int{OMPI_SUCCESS}; };
}
