#include "ompi/mca/mtl/openib/buffered_sends.h"

#include "ompi/mca/mtl/openib/sends.h"
#include "opal/mca/common/openib/patches/pml_table.h"

namespace openib::mtl {
namespace {

patches::PmlEntry<mca_pml_base_module_send_fn_t> send_of_cm;
patches::PmlEntry<mca_pml_base_module_isend_fn_t> isend_of_cm;

// It deletes itself when it ends.
struct CopiedSend : OwnSend {
    Bytes copy;
};

int send_copy(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
              ompi_communicator_t* communicator) {
    const size_t size = count * type->super.size;
    if (size > the_mtl().endpoint_to(communicator, peer).eager_limit) return MPI_ERR_BUFFER;
    auto* copied = new CopiedSend{{}, Bytes(size)};
    ompi_datatype_sndrcv(buffer, static_cast<int>(count), type, copied->copy.data(),
                         static_cast<int>(size), MPI_PACKED);
    copied->upper.completion_callback = [](mca_mtl_request_t* upper) {
        delete static_cast<CopiedSend*>(reinterpret_cast<OwnSend*>(upper));
    };
    copied->send.data = {copied->copy.data(), size, nullptr};
    if (start_send(communicator, peer, tag, MCA_PML_BASE_SEND_STANDARD, copied->send))
        complete(copied->send);
    return OMPI_SUCCESS;
}

int send_or_copy(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
                 mca_pml_base_send_mode_t mode, ompi_communicator_t* communicator) noexcept {
    const int error = send_of_cm.original(buffer, count, type, peer, tag, mode, communicator);
    if (mode != MCA_PML_BASE_SEND_BUFFERED || error != MPI_ERR_BUFFER) return error;
    return send_copy(buffer, count, type, peer, tag, communicator);
}

// pml/cm's blocking call never waits either, and unlike its isend it cleans up when it fails.
int isend_or_copy(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
                  mca_pml_base_send_mode_t mode, ompi_communicator_t* communicator,
                  ompi_request_t** request) noexcept {
    if (mode != MCA_PML_BASE_SEND_BUFFERED)
        return isend_of_cm.original(buffer, count, type, peer, tag, mode, communicator, request);
    *request = &ompi_request_empty;
    return send_or_copy(buffer, count, type, peer, tag, mode, communicator);
}

}  // namespace

void back_up_attached_buffer(mca_pml_base_module_send_fn_t& send,
                             mca_pml_base_module_isend_fn_t& isend) {
    send_of_cm.install(send, send_or_copy);
    isend_of_cm.install(isend, isend_or_copy);
}

void leave_attached_buffer() {
    isend_of_cm.remove();
    send_of_cm.remove();
}

}  // namespace openib::mtl
