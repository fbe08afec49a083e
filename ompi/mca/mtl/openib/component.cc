// Selection, start and end of the MTL.
#include <climits>

#include "ompi/mca/mtl/openib/mtl.h"
#include "opal/mca/btl/openib/module.h"
#include "opal/mca/common/openib/entry_points.h"
#include "opal/mca/common/openib/job_choice.h"

namespace openib::mtl {
namespace {

mca_mtl_base_component_t* component = nullptr;
mca_mtl_base_module_t module;
Runtime* runtime = nullptr;  // from a successful query
bool started = false;

int finalize(mca_mtl_base_module_t* /*module*/) noexcept {
    if (!std::exchange(runtime, nullptr)) return OMPI_SUCCESS;
    if (!std::exchange(started, false)) {
        Runtime::release();
        return OMPI_SUCCESS;
    }
    // The engine's threads write to unfinished requests and reads, so they stop first. Open MPI
    // would finalize the BTL, which shares the engine, only after it has freed pml/cm's requests.
    const bool was_chosen = the_mtl().close();
    if (was_chosen && btl::module.btl_finalize) btl::module.btl_finalize(&btl::module);
    Runtime::release();
    the_mtl().~Mtl();
    return OMPI_SUCCESS;
}

void fill_module() {
    module = {};
    module.mtl_max_contextid = match::kMaxCommonContext;
    module.mtl_max_tag = INT_MAX;
    module.mtl_request_size = kRequestSize;
    module.mtl_flags = kMtlExtendedContextFlag;
    module.mtl_finalize = finalize;
    module.mtl_add_procs = [](mca_mtl_base_module_t*, size_t count, ompi_proc_t** all) noexcept {
        require_same_pml({all, count});
        the_mtl().add_processes({all, count});
        return int{OMPI_SUCCESS};
    };
    module.mtl_del_procs = [](mca_mtl_base_module_t*, size_t count, ompi_proc_t** all) noexcept {
        the_mtl().remove_processes({all, count});
        return int{OMPI_SUCCESS};
    };
    module.mtl_add_comm = [](mca_mtl_base_module_t*, ompi_communicator_t* added) noexcept {
        return int{the_mtl().add_communicator(added) ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE};
    };
    module.mtl_del_comm = [](mca_mtl_base_module_t*, ompi_communicator_t* removed) noexcept {
        the_mtl().remove_communicator(removed);
        return int{OMPI_SUCCESS};
    };
    set_send_functions(module);
    set_receive_functions(module);
}

bool ob1_is_a_candidate() {
    mca_base_component_list_item_t* pml = nullptr;
    OPAL_LIST_FOREACH(pml, &ompi_pml_base_framework.framework_components,
                      mca_base_component_list_item_t) {
        if (std::string_view(pml->cli_component->mca_component_name) == "ob1") return true;
    }
    return false;
}

bool is_alone(mca_base_framework_t& framework) {
    return opal_list_get_size(&framework.framework_components) == 1;
}

// pml/cm starts only its best MTL, even one that then loses to another PML. So one that would lose
// declines here and leaves the adapters alone, and one without a port makes way for the next.
int query(mca_base_module_t** chosen, int* priority) noexcept {
    const bool is_chosen = job_choice().layer == Choice::kMtl;
    if (!is_chosen && ob1_is_a_candidate()) return OMPI_ERR_NOT_AVAILABLE;
    runtime = Runtime::acquire();
    if (!runtime && is_alone(ompi_pml_base_framework) && is_alone(ompi_mtl_base_framework)) {
        // Open MPI would go on to say that no PML is installed.
        HostLog().report("mtl-start", "the MTL cannot start, and pml/cm has no other transport");
        Runtime::abort_job();
    }
    if (!runtime) return OMPI_ERR_NOT_AVAILABLE;
    fill_module();
    *chosen = reinterpret_cast<mca_base_module_t*>(&module);
    *priority = is_chosen ? kChosenPriority : runtime->settings.mtl.priority;
    return OMPI_SUCCESS;
}

mca_mtl_base_module_t* init(bool mpi_threads) noexcept {
    patches::SharedMemoryBtl::start_btls(mpi_threads);
    new (&the_mtl()) Mtl(*runtime, runtime->settings.mtl);
    started = true;
    return &module;
}

}  // namespace
}  // namespace openib::mtl

void openib_fill_mtl_component(mca_mtl_base_component_t* component) {
    namespace mtl = openib::mtl;
    mtl::component = component;
    component->mtl_version.mca_register_component_params = []() noexcept {
        openib::register_shared_variables(&mtl::component->mtl_version);
        return int{OMPI_SUCCESS};
    };
    component->mtl_version.mca_open_component = openib::follow_choice;
    component->mtl_version.mca_query_component = mtl::query;
    component->mtl_version.mca_close_component = []() noexcept { return mtl::finalize(nullptr); };
    component->mtl_init = openib::mtl_init_entry<mtl::init>;
}
