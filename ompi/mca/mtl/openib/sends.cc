// mtl_send and mtl_isend.
#include "ompi/mca/mtl/openib/buffered.h"
#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

using match::Envelope;
using match::Protocol;

// The common case: a small contiguous message, through a ring that has room.
[[gnu::always_inline]] inline bool send_at_once(ompi_communicator_t* communicator, int peer,
                                                int tag, opal_convertor_t* convertor,
                                                mca_pml_base_send_mode_t mode) {
    if (mode != MCA_PML_BASE_SEND_STANDARD || opal_using_threads()) [[unlikely]]
        return false;
    Communicator& state = state_of(communicator);
    match::Route* route = state.route(peer);
    const match::Data data = data_to_send(convertor);
    if (!route || data.layout || data.size >= route->ring_limit) [[unlikely]]
        return false;
    if (!Protocol::spend_credit(*route, data.size)) [[unlikely]]
        return false;

    const auto fill = [&](std::byte* to) {
        const Envelope envelope{state.context_sent, state.rank, tag};
        std::memcpy(to, &envelope, sizeof envelope);
        copy_short(to + sizeof envelope, data.bytes, data.size);
    };
    if (the_mtl().engine.try_send(*route->peer, match::kFirstKind, sizeof(Envelope) + data.size,
                                  fill)) [[likely]] {
        return true;
    }
    Protocol::return_credit(*route, data.size);
    return false;
}

// `send` has its data. True if it is over already.
bool start(ompi_communicator_t* communicator, int peer, int tag, mca_pml_base_send_mode_t mode,
           match::Send& send) {
    Mtl& mtl = the_mtl();
    match::Route& route = mtl.route_to(communicator, peer);
    const Communicator& state = state_of(communicator);
    auto guard = mtl.protocol.guard();
    if (Protocol::lacks_credit(route, send.data.size)) [[unlikely]] {
        // A process that only sends has had no other cause to look for its refunds.
        guard = {};
        opal_progress();
        guard = mtl.protocol.guard();
    }
    return mtl.protocol.send(route, {state.context_sent, state.rank, tag}, send,
                             mode == MCA_PML_BASE_SEND_SYNCHRONOUS);
}

struct BlockingSend : OwnSend {
    std::atomic<bool> over{false};
};

[[gnu::noinline]] int send_and_wait(ompi_communicator_t* communicator, int peer, int tag,
                                    opal_convertor_t* convertor, mca_pml_base_send_mode_t mode) {
    BlockingSend blocking;
    blocking.upper.completion_callback = [](mca_mtl_request_t* upper) {
        auto& send = static_cast<BlockingSend&>(*reinterpret_cast<OwnSend*>(upper));
        send.over.store(true, std::memory_order_release);
    };
    blocking.send.data = data_to_send(convertor);
    if (!start(communicator, peer, tag, mode, blocking.send)) {
        while (!blocking.over.load(std::memory_order_acquire)) opal_progress();
    }
    return error_of(blocking.send.outcome);
}

struct DetachedSend : OwnSend {
    Bytes copy;
};

// pml/cm restarts a buffered request with the wrong count if its last message is still on the way.
// So the message leaves from a copy of ours, and the request ends now.
void send_detached(ompi_communicator_t* communicator, int peer, int tag, const match::Data& data) {
    auto* detached = new DetachedSend{{}, Bytes(data.bytes, data.bytes + data.size)};
    detached->upper.completion_callback = [](mca_mtl_request_t* upper) {
        delete static_cast<DetachedSend*>(reinterpret_cast<OwnSend*>(upper));
    };
    detached->send.data = {detached->copy.data(), data.size, nullptr};
    if (start(communicator, peer, tag, MCA_PML_BASE_SEND_BUFFERED, detached->send)) delete detached;
}

[[gnu::noinline]] void start_request(ompi_communicator_t* communicator, int peer, int tag,
                                     opal_convertor_t* convertor, mca_pml_base_send_mode_t mode,
                                     mca_mtl_request_t* upper) {
    auto& send = request_in<match::Send>(upper);
    send.data = data_to_send(convertor);
    if (mode == MCA_PML_BASE_SEND_BUFFERED && upper->ompi_req->req_persistent &&
        send.data.size != 0) {
        send_detached(communicator, peer, tag, send.data);
        rewind_buffered_send(upper, convertor, peer, tag);
        complete_send(upper, MPI_SUCCESS);
    } else if (start(communicator, peer, tag, mode, send)) {
        complete_send(upper, error_of(send.outcome));
    }
}

int send(mca_mtl_base_module_t* /*module*/, ompi_communicator_t* communicator, int peer, int tag,
         opal_convertor_t* convertor, mca_pml_base_send_mode_t mode) noexcept {
    if (send_at_once(communicator, peer, tag, convertor, mode)) [[likely]]
        return OMPI_SUCCESS;
    return send_and_wait(communicator, peer, tag, convertor, mode);
}

int isend(mca_mtl_base_module_t* /*module*/, ompi_communicator_t* communicator, int peer, int tag,
          opal_convertor_t* convertor, mca_pml_base_send_mode_t mode, bool /*blocking*/,
          mca_mtl_request_t* upper) noexcept {
    if (send_at_once(communicator, peer, tag, convertor, mode)) [[likely]] {
        upper->ompi_req->req_status.MPI_ERROR = MPI_SUCCESS;
        upper->completion_callback(upper);
    } else {
        start_request(communicator, peer, tag, convertor, mode, upper);
    }
    return OMPI_SUCCESS;
}

}  // namespace

void set_send_functions(mca_mtl_base_module_t& module) {
    module.mtl_send = send;
    module.mtl_isend = isend;
}

}  // namespace openib::mtl
