#pragma once

#include "btl_openib/base/counters.h"
#include "opal/mca/common/openib/compat.h"

namespace openib {

// Makes each counter the MPI_T variable btl_openib_NAME; for each component's register function.
// They outlive either component's close, so `counters` must last as long as the process.
void register_performance_variables(const mca_base_component_t* component, Counters& counters);

}  // namespace openib
