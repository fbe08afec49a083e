#include "opal/mca/common/openib/patches/persistent_send.h"

#include <algorithm>
#include <mutex>
#include <span>
#include <vector>

#include "opal/mca/common/openib/completion.h"
#include "opal/mca/common/openib/patches/pml_table.h"

namespace openib::patches {
namespace {

// Under fault tolerance, Open MPI reads the peer and the tag of any request of a PML.
struct BufferedSend {
    mca_pml_base_request_t base;
    ompi_request_t* message;  // the PML's, until it has copied the data
    int holders;              // the application, and `uncopied`
};

PmlEntry<mca_pml_base_module_isend_init_fn_t> init_of_pml;

// Sends for which the PML had no room at once.
std::mutex uncopied_mutex;
std::vector<BufferedSend*> uncopied;
std::atomic<bool> any_uncopied{false};
bool polls_uncopied = false;

void release_buffered(BufferedSend& send) {
    if (--std::atomic_ref(send.holders) != 0) return;
    OMPI_REQUEST_FINI(&send.base.req_ompi);
    OBJ_DESTRUCT(&send.base.req_ompi);
    OMPI_DATATYPE_RELEASE(send.base.req_datatype);
    OBJ_RELEASE(send.base.req_comm);
    delete &send;
}

void end_buffered(BufferedSend& send) {
    send.base.req_ompi.req_status.MPI_ERROR = send.message->req_status.MPI_ERROR;
    ompi_request_free(&send.message);
    mark_complete(send.base.req_ompi);
}

BufferedSend* take_copied() {
    const std::lock_guard hold(uncopied_mutex);
    const auto copied = std::ranges::find_if(
        uncopied, [](const BufferedSend* send) { return is_complete(*send->message); });
    if (copied == uncopied.end()) return nullptr;
    BufferedSend* send = *copied;
    uncopied.erase(copied);
    any_uncopied = !uncopied.empty();
    return send;
}

int poll_uncopied() noexcept {
    int events = 0;
    for (BufferedSend* send = nullptr; any_uncopied && (send = take_copied()); ++events) {
        end_buffered(*send);
        release_buffered(*send);
    }
    return events;
}

// A completion callback could not be set on the PML's request without racing another thread.
void end_once_copied(BufferedSend& send) {
    ++std::atomic_ref(send.holders);
    const std::lock_guard hold(uncopied_mutex);
    uncopied.push_back(&send);
    any_uncopied = true;
    if (!std::exchange(polls_uncopied, true)) opal_progress_register(poll_uncopied);
}

int start_buffered(size_t count, ompi_request_t** requests) noexcept {
    for (ompi_request_t* request : std::span(requests, count)) {
        auto& send = *reinterpret_cast<BufferedSend*>(request);
        const mca_pml_base_request_t& base = send.base;
        if (const int error = mca_pml.pml_isend(
                base.req_addr, base.req_count, base.req_datatype, base.req_peer, base.req_tag,
                MCA_PML_BASE_SEND_BUFFERED, base.req_comm, &send.message))
            return error;
        request->req_complete = REQUEST_PENDING;
        request->req_state = OMPI_REQUEST_ACTIVE;
        is_complete(*send.message) ? end_buffered(send) : end_once_copied(send);
    }
    return OMPI_SUCCESS;
}

int free_buffered(ompi_request_t** handle) noexcept {
    release_buffered(*reinterpret_cast<BufferedSend*>(std::exchange(*handle, MPI_REQUEST_NULL)));
    return OMPI_SUCCESS;
}

int init_unless_buffered(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
                         mca_pml_base_send_mode_t mode, ompi_communicator_t* communicator,
                         ompi_request_t** handle) noexcept {
    if (mode != MCA_PML_BASE_SEND_BUFFERED)
        return init_of_pml.original(buffer, count, type, peer, tag, mode, communicator, handle);
    auto* send = new BufferedSend{};
    send->holders = 1;
    mca_pml_base_request_t& base = send->base;
    base.req_type = MCA_PML_REQUEST_SEND;
    base.req_addr = const_cast<void*>(buffer);
    base.req_count = count;
    base.req_datatype = type;
    base.req_peer = peer;
    base.req_tag = tag;
    base.req_comm = communicator;
    OMPI_DATATYPE_RETAIN(type);
    OBJ_RETAIN(communicator);

    ompi_request_t* request = *handle = &base.req_ompi;
    OBJ_CONSTRUCT(request, ompi_request_t);
    OMPI_REQUEST_INIT(request, true);
    request->req_type = OMPI_REQUEST_PML;
    request->req_status = ompi_request_empty.req_status;
    request->req_mpi_object.comm = communicator;
    request->req_start = start_buffered;
    request->req_free = free_buffered;
    return OMPI_SUCCESS;
}

}  // namespace

void take_buffered_sends() { init_of_pml.install(mca_pml.pml_isend_init, init_unless_buffered); }

void give_back_buffered_sends() {
    init_of_pml.remove();
    if (std::exchange(polls_uncopied, false)) opal_progress_unregister(poll_uncopied);
    uncopied.clear();
    any_uncopied = false;
}

}  // namespace openib::patches
