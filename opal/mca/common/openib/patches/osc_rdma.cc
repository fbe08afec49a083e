#include "opal/mca/common/openib/patches/osc_rdma.h"

#include <string_view>
#include <utility>

#include "opal/mca/common/openib/runtime.h"

namespace openib::patches {
namespace {

struct OscFunctions {
    ompi_osc_base_component_query_fn_t query;
    ompi_osc_base_component_select_fn_t select;
};

OscFunctions rdma_functions;
OscFunctions openib_functions;
// Open MPI selects on the thread that has just queried.
thread_local bool window_is_ours = false;

ompi_osc_base_component_t* find_osc(std::string_view name) {
    if (!(ompi_osc_base_framework.framework_flags & MCA_BASE_FRAMEWORK_FLAG_OPEN)) return nullptr;
    mca_base_component_list_item_t* item = nullptr;
    OPAL_LIST_FOREACH(item, &ompi_osc_base_framework.framework_components,
                      mca_base_component_list_item_t) {
        auto* found = const_cast<mca_base_component_t*>(item->cli_component);
        if (found->mca_component_name == name && found->mca_type_major_version == kOscInterface)
            return reinterpret_cast<ompi_osc_base_component_t*>(found);
    }
    return nullptr;
}

// osc/openib's query is collective, so it is made here only if Open MPI does not make it.
int query_for_rdma(ompi_win_t* window, void** base, size_t size, OscUnit unit,
                   ompi_communicator_t* communicator, opal_info_t* info, int flavor) {
    const int ours = find_osc("openib") ? -1
                                        : openib_functions.query(window, base, size, unit,
                                                                 communicator, info, flavor);
    window_is_ours = ours >= 0;
    if (window_is_ours) return ours;
    // 4.1's would have the BTL reach every rank, and nothing would ever release them.
    if (OMPI_MAJOR_VERSION == 4 && Runtime::running()) return -1;
    return rdma_functions.query(window, base, size, unit, communicator, info, flavor);
}

int select_for_rdma(ompi_win_t* window, void** base, size_t size, OscUnit unit,
                    ompi_communicator_t* communicator, opal_info_t* info, int flavor, int* model) {
    return (window_is_ours ? openib_functions : rdma_functions)
        .select(window, base, size, unit, communicator, info, flavor, model);
}

}  // namespace

// Asked each time: a later session may load osc/rdma afresh.
bool osc_rdma_is_unpatched() {
    const ompi_osc_base_component_t* rdma = find_osc("rdma");
    return rdma && rdma->osc_query != query_for_rdma;
}

void redirect_osc_rdma(ompi_osc_base_component_query_fn_t query,
                       ompi_osc_base_component_select_fn_t select) {
    ompi_osc_base_component_t& rdma = *find_osc("rdma");
    openib_functions = {query, select};
    rdma_functions = {std::exchange(rdma.osc_query, query_for_rdma),
                      std::exchange(rdma.osc_select, select_for_rdma)};
}

}  // namespace openib::patches
