#include "opal/mca/common/openib/patches/persistent_send.h"

namespace openib::patches {
namespace {

// pml/cm's headers are not installed. In 4.1 and 5.0, this is how its persistent send continues
// from the datatype on.
struct PersistentSend {
    opal_datatype_t* datatype;
    opal_convertor_t convertor;
    mca_pml_base_send_mode_t mode;
    const void* address;
    size_t bytes;
    int32_t peer;
    int32_t tag;
    void* copy;
    bool blocking;
    mca_mtl_request_t request;
};

}  // namespace

bool rewind_buffered_send(mca_mtl_request_t* request, opal_convertor_t* convertor, int peer,
                          int tag) {
    const auto& send = *reinterpret_cast<PersistentSend*>(reinterpret_cast<uintptr_t>(convertor) -
                                                          offsetof(PersistentSend, convertor));
    const bool as_known = &send.request == request && send.peer == peer && send.tag == tag &&
                          send.bytes == convertor->local_size && send.copy == convertor->pBaseBuf;
    if (!as_known) return false;
    opal_convertor_prepare_for_send(convertor, send.datatype, send.bytes / send.datatype->size,
                                    send.address);
    return true;
}

}  // namespace openib::patches
