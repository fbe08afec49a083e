// Receives, probes and cancellation.
#include "ompi/mca/mtl/openib/cancel_watch.h"
#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

using match::Envelope;

[[gnu::always_inline]] inline match::Receive& prepare(mca_mtl_request_t* upper,
                                                      const Envelope& pattern,
                                                      opal_convertor_t* convertor) {
    auto& receive = request_in<match::Receive>(upper);
    receive.envelope = pattern;
    receive.data = data_of(convertor);
    return receive;
}

int irecv(mca_mtl_base_module_t* /*module*/, ompi_communicator_t* communicator, int source, int tag,
          opal_convertor_t* convertor, mca_mtl_request_t* upper) noexcept {
    the_mtl().start_receive(
        prepare(upper, {state_of(communicator).context, source, tag}, convertor));
    return OMPI_SUCCESS;
}

// `found(Message&)` runs under the protocol's lock.
template <class Found>
bool look_for(const ompi_communicator_t* communicator, int source, int tag,
              ompi_status_public_t* status, const Found& found) {
    match::Protocol& protocol = the_mtl().protocol;
    const auto look = [&] {
        const auto guard = protocol.guard();
        match::Message* message = protocol.probe({state_of(communicator).context, source, tag});
        if (!message) return false;
        if (status != MPI_STATUS_IGNORE) {
            describe(*status, message->envelope, message->size);
            status->_cancelled = 0;
        }
        found(*message);
        return true;
    };
    if (look()) return true;
    opal_progress();
    return look();
}

int iprobe(mca_mtl_base_module_t* /*module*/, ompi_communicator_t* communicator, int source,
           int tag, int* matched, ompi_status_public_t* status) noexcept {
    *matched = look_for(communicator, source, tag, status, [](match::Message&) {});
    return OMPI_SUCCESS;
}

// Not from Open MPI's free list, whose inline functions need the compiler flags of its own build.
ompi_message_t* new_handle(ompi_communicator_t* communicator, match::Message& message) {
    auto* handle = new ompi_message_t;
    OBJ_CONSTRUCT(handle, ompi_message_t);
    OBJ_RETAIN(communicator);  // the application may free it before MPI_Mrecv
    handle->comm = communicator;
    handle->req_ptr = &message;
    handle->peer = message.envelope.source;
    handle->count = message.size;
    return handle;
}

void delete_handle(ompi_message_t* handle) {
    if (handle->m_f_to_c_index != MPI_UNDEFINED) {
        opal_pointer_array_set_item(&ompi_message_f_to_c_table, handle->m_f_to_c_index, nullptr);
    }
    OBJ_RELEASE(handle->comm);
    OBJ_DESTRUCT(handle);
    delete handle;
}

int improbe(mca_mtl_base_module_t* /*module*/, ompi_communicator_t* communicator, int source,
            int tag, int* matched, ompi_message_t** handle, ompi_status_public_t* status) noexcept {
    *handle = MPI_MESSAGE_NULL;
    *matched = look_for(communicator, source, tag, status, [&](match::Message& message) {
        the_mtl().protocol.claim(message);
        *handle = new_handle(communicator, message);
    });
    return OMPI_SUCCESS;
}

int imrecv(mca_mtl_base_module_t* /*module*/, opal_convertor_t* convertor, ompi_message_t** handle,
           mca_mtl_request_t* upper) noexcept {
    auto& message = *static_cast<match::Message*>((*handle)->req_ptr);
    delete_handle(std::exchange(*handle, MPI_MESSAGE_NULL));
    the_mtl().start_receive(prepare(upper, message.envelope, convertor), &message);
    return OMPI_SUCCESS;
}

int cancel(mca_mtl_base_module_t* /*module*/, mca_mtl_request_t* upper, int /*flag*/) noexcept {
    // Our part of a request that is not under way may never have been set.
    ompi_request_t* request = upper->ompi_req;
    if (request->req_state != OMPI_REQUEST_ACTIVE || is_complete(*request)) return OMPI_SUCCESS;
    Mtl& mtl = the_mtl();
    {
        const auto guard = mtl.protocol.guard();
        auto& ours = request_in<match::Request>(upper);
        if (ours.is_receive) {
            mtl.protocol.cancel(static_cast<match::Receive&>(ours));
        } else {
            mtl.protocol.cancel(static_cast<match::Send&>(ours));
            start_cancel_watch();
        }
    }
    mtl.complete_finished();
    return OMPI_SUCCESS;
}

}  // namespace

void set_receive_functions(mca_mtl_base_module_t& module) {
    module.mtl_irecv = irecv;
    module.mtl_iprobe = iprobe;
    module.mtl_improbe = improbe;
    module.mtl_imrecv = imrecv;
    module.mtl_cancel = cancel;
}

}  // namespace openib::mtl
