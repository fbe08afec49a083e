#include "ompi/mca/mtl/openib/persistent_requests.h"

#include "ompi/mca/mtl/openib/sends.h"

namespace openib::mtl {
namespace {

// From the pool for threads, since a later session can bring them while the request lasts.
ompi_request_t* new_persistent(ompi_communicator_t* communicator,
                               const PooledRequest::Recurring& recurring) {
    PooledRequest& pooled = the_mtl().requests<true>().take(communicator);
    OMPI_REQUEST_INIT(&pooled.request, true);
    pooled.request.req_start = start_persistent;
    pooled.holders = 1;
    pooled.recurring = recurring;
    return &pooled.request;
}

void restart_send(PooledRequest& pooled) {
    const auto& [data, peer, tag, receives] = pooled.recurring;
    ompi_communicator_t* communicator = pooled.request.req_mpi_object.comm;
    auto guard = the_mtl().protocol.guard();
    const bool sent = send_at_once(communicator, peer, tag, data.bytes, data.size);
    guard = {};
    if (sent) return mark_complete(pooled.request);
    ++std::atomic_ref(pooled.holders);
    auto& send = request_in<match::Send>(&pooled.upper);
    send.data = data;
    if (start_send(communicator, peer, tag, MCA_PML_BASE_SEND_STANDARD, send)) complete(send);
}

void restart_receive(PooledRequest& pooled) {
    const auto& [data, source, tag, receives] = pooled.recurring;
    ++std::atomic_ref(pooled.holders);
    auto& receive = request_in<match::Receive>(&pooled.upper);
    receive.envelope = {state_of(pooled.request.req_mpi_object.comm).context, source, tag};
    receive.data = data;
    the_mtl().start_receive(receive);
}

}  // namespace

ompi_request_t* new_persistent_send(ompi_communicator_t* communicator, int peer, int tag,
                                    const match::Data& data) {
    return new_persistent(communicator, {data, peer, tag, false});
}

ompi_request_t* new_persistent_receive(ompi_communicator_t* communicator, int source, int tag,
                                       const match::Data& data) {
    return new_persistent(communicator, {data, source, tag, true});
}

int start_persistent(size_t count, ompi_request_t** requests) noexcept {
    for (ompi_request_t* request : std::span(requests, count)) {
        request->req_complete = REQUEST_PENDING;
        request->req_state = OMPI_REQUEST_ACTIVE;
        request->req_status.MPI_ERROR = MPI_SUCCESS;
        request->req_status._cancelled = 0;
        PooledRequest& pooled = pooled_of(request);
        pooled.recurring.receives ? restart_receive(pooled) : restart_send(pooled);
    }
    return OMPI_SUCCESS;
}

}  // namespace openib::mtl
