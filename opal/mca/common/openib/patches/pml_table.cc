#include "opal/mca/common/openib/patches/pml_table.h"

#include <dlfcn.h>

namespace openib::patches {
namespace {

template <class Function>
const void* library_of(Function* function) {
    Dl_info info{};
    return dladdr(reinterpret_cast<void*>(function), &info) != 0 ? info.dli_fbase : nullptr;
}

}  // namespace

// A tool that wraps pml/cm unannounced has its functions in another library.
std::optional<PmlCalls> replace_pml_calls(const PmlCalls& ours) {
    if (selected_pml_name() != "cm") return std::nullopt;
    const PmlCalls original{mca_pml.pml_send,  mca_pml.pml_isend,      mca_pml.pml_recv,
                            mca_pml.pml_irecv, mca_pml.pml_isend_init, mca_pml.pml_irecv_init,
                            mca_pml.pml_start};
    for (const void* library :
         {library_of(original.send), library_of(original.isend), library_of(original.recv),
          library_of(original.irecv), library_of(original.send_init),
          library_of(original.recv_init), library_of(original.start)}) {
        if (library != library_of(mca_pml_base_selected_component.pmlm_init)) return std::nullopt;
    }
    mca_pml.pml_send = ours.send;
    mca_pml.pml_isend = ours.isend;
    mca_pml.pml_recv = ours.recv;
    mca_pml.pml_irecv = ours.irecv;
    mca_pml.pml_isend_init = ours.send_init;
    mca_pml.pml_irecv_init = ours.recv_init;
    mca_pml.pml_start = ours.start;
    return original;
}

void restore_pml_calls(const PmlCalls& ours, const PmlCalls& original) {
    restore_call(mca_pml.pml_send, ours.send, original.send);
    restore_call(mca_pml.pml_isend, ours.isend, original.isend);
    restore_call(mca_pml.pml_recv, ours.recv, original.recv);
    restore_call(mca_pml.pml_irecv, ours.irecv, original.irecv);
    restore_call(mca_pml.pml_isend_init, ours.send_init, original.send_init);
    restore_call(mca_pml.pml_irecv_init, ours.recv_init, original.recv_init);
    restore_call(mca_pml.pml_start, ours.start, original.start);
}

}  // namespace openib::patches
