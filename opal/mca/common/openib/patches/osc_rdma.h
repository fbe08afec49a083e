// Takes the windows of jobs that name osc/rdma, as users of the stock openib do, by replacing that
// component's query and select functions. osc/rdma itself needs atomics, which our BTL lacks.
#pragma once

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {

// osc/rdma is loaded, is of the interface that we were built for, and has its own functions.
bool osc_rdma_is_unpatched();

// `query` and `select` are osc/openib's, which Open MPI may or may not have loaded itself.
void redirect_osc_rdma(ompi_osc_base_component_query_fn_t query,
                       ompi_osc_base_component_select_fn_t select);

}  // namespace openib::patches
