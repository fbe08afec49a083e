// Replaces functions in mca_pml, the table through which MPI calls reach the PML.
#pragma once

#include <atomic>

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {

// Leaves an entry that something else has replaced since.
template <class Function>
void restore_call(Function& entry, Function ours, Function original) {
    if (entry == ours) entry = original;
}

// One function, whoever's it was. Each call does nothing the second time.
template <class Function>
class PmlEntry {
public:
    void install(Function& entry, Function ours) {
        if (entry_) return;
        entry_ = &entry;
        original = entry;
        std::atomic_ref(entry).store(ours_ = ours, std::memory_order_release);
    }

    void remove() {
        if (entry_) restore_call(*std::exchange(entry_, nullptr), ours_, original);
    }

    Function original = nullptr;

private:
    Function* entry_ = nullptr;
    Function ours_ = nullptr;
};

// pml/monitoring and pml/v change it when they wrap the selected PML.
inline std::string_view selected_pml_name() {
    return mca_pml_base_selected_component.pmlm_version.mca_component_name;
}

// What the MTL's shortcuts replace.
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

void restore_pml_calls(const PmlCalls& ours, const PmlCalls& original);

}  // namespace openib::patches
