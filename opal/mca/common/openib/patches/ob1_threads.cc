#include "opal/mca/common/openib/patches/ob1_threads.h"

#include <span>

#include "opal/mca/common/openib/completion.h"
#include "opal/mca/common/openib/patches/pml_table.h"
#include "opal/mca/common/openib/turn.h"

namespace openib::patches {
namespace {

struct {
    PmlEntry<mca_pml_base_module_add_comm_fn_t> add_communicator;
    PmlEntry<mca_pml_base_module_send_fn_t> send;
    PmlEntry<mca_pml_base_module_isend_fn_t> isend;
    PmlEntry<mca_pml_base_module_isend_init_fn_t> send_init;
    PmlEntry<mca_pml_base_module_start_fn_t> start;
    PmlEntry<mca_pml_base_module_recv_fn_t> recv;
} ob1;

ThreadedBtl threaded_btl;
std::atomic<bool> takes_turns{false};
constinit Turns turns_to_send;

[[gnu::always_inline]] inline int wait_and_free(ompi_request_t* request,
                                                ompi_status_public_t* status) {
    wait_until_complete(*request);
    if (status != MPI_STATUS_IGNORE) OMPI_COPY_STATUS(status, request->req_status, false);
    const int error = request->req_status.MPI_ERROR;
    ompi_request_free(&request);
    return error;
}

[[gnu::always_inline]] inline int isend_in_turn(const void* buffer, size_t count,
                                                ompi_datatype_t* type, int peer, int tag,
                                                mca_pml_base_send_mode_t mode,
                                                ompi_communicator_t* communicator,
                                                ompi_request_t** request) noexcept {
    return turns_to_send.run(
        communicator, peer, [&]() __attribute__((always_inline)) {
            return ob1.isend.original(buffer, count, type, peer, tag, mode, communicator, request);
        });
}

// It waits for the receiver without the turn.
int send_in_turn(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
                 mca_pml_base_send_mode_t mode, ompi_communicator_t* communicator) noexcept {
    ompi_request_t* request = nullptr;
    const int error = isend_in_turn(buffer, count, type, peer, tag, mode, communicator, &request);
    if (error != OMPI_SUCCESS || request == &ompi_request_empty) [[likely]]
        return error;
    return wait_and_free(request, MPI_STATUS_IGNORE);
}

// ob1 may put a new request in the place of the one that it starts.
int start_in_turn(size_t count, ompi_request_t** requests) noexcept {
    for (ompi_request_t*& request : std::span(requests, count)) {
        if (!request || request->req_type != OMPI_REQUEST_PML) continue;
        const auto& base = *reinterpret_cast<mca_pml_base_request_t*>(request);
        const auto start = [&] { return ob1.start.original(1, &request); };
        const bool sends = base.req_type == MCA_PML_REQUEST_SEND;
        const int error = sends ? turns_to_send.run(base.req_comm, base.req_peer, start) : start();
        if (sends) request->req_start = start_in_turn;
        if (error != OMPI_SUCCESS) return error;
    }
    return OMPI_SUCCESS;
}

// MPI_Start does not go through the table. A buffered request is ours, and starts by isend.
int send_init_for_turns(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
                        mca_pml_base_send_mode_t mode, ompi_communicator_t* communicator,
                        ompi_request_t** request) noexcept {
    const int error =
        ob1.send_init.original(buffer, count, type, peer, tag, mode, communicator, request);
    if (error == OMPI_SUCCESS && mode != MCA_PML_BASE_SEND_BUFFERED)
        (*request)->req_start = start_in_turn;
    return error;
}

// A message that has arrived already then spares the thread Open MPI's queue of waiters, which
// costs much more than the turns do.
int poll_before_waiting(void* buffer, size_t count, ompi_datatype_t* type, int source, int tag,
                        ompi_communicator_t* communicator, ompi_status_public_t* status) noexcept {
    ompi_request_t* request = nullptr;
    if (const int error =
            mca_pml.pml_irecv(buffer, count, type, source, tag, communicator, &request))
        return error;
    if (!is_complete(*request)) threaded_btl.poll();
    return wait_and_free(request, status);
}

void take_turns_if_threaded() {
    if (!calls_can_overlap() || takes_turns.exchange(true)) return;
    threaded_btl.begin();
    ob1.isend.install(mca_pml.pml_isend, isend_in_turn);
    ob1.send.install(mca_pml.pml_send, send_in_turn);
    ob1.start.install(mca_pml.pml_start, start_in_turn);
    ob1.send_init.install(mca_pml.pml_isend_init, send_init_for_turns);
    // When a process fails, a blocking receive ends differently from a nonblocking one.
    if (!ulfm_enabled()) ob1.recv.install(mca_pml.pml_recv, poll_before_waiting);
}

// A session that brings threads makes a communicator before they can send.
int add_communicator(ompi_communicator_t* communicator) noexcept {
    take_turns_if_threaded();
    return ob1.add_communicator.original(communicator);
}

}  // namespace

void order_ob1_threads(ThreadedBtl btl) {
    threaded_btl = btl;
    ob1.add_communicator.install(mca_pml.pml_add_comm, add_communicator);
    take_turns_if_threaded();
}

void leave_ob1_threads() {
    ob1.recv.remove();
    ob1.send_init.remove();
    ob1.start.remove();
    ob1.send.remove();
    ob1.isend.remove();
    ob1.add_communicator.remove();
    takes_turns = false;
}

}  // namespace openib::patches
