// Replaces seven functions of pml/cm in mca_pml, the table through which MPI calls reach the PML.
#pragma once

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {

struct PmlCalls {
    mca_pml_base_module_send_fn_t send;
    mca_pml_base_module_isend_fn_t isend;
    mca_pml_base_module_recv_fn_t recv;
    mca_pml_base_module_irecv_fn_t irecv;
    mca_pml_base_module_isend_init_fn_t send_init;
    mca_pml_base_module_irecv_init_fn_t recv_init;
    mca_pml_base_module_start_fn_t start;
};

// Gives pml/cm's functions. If the table holds any others, it changes nothing and gives nothing.
std::optional<PmlCalls> replace_pml_calls(const PmlCalls& ours);

// Leaves a function that something else has replaced since.
void restore_pml_calls(const PmlCalls& ours, const PmlCalls& original);

}  // namespace openib::patches
