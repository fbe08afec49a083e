#include "ompi/mca/mtl/openib/sends.h"

#include "opal/mca/common/openib/patches/persistent_send.h"

namespace openib::mtl {
namespace {

struct BlockingSend : OwnSend {
    std::atomic<bool> over{false};
};

// A wake costs the receiver an interrupt, so one that is polling gets time to finish first.
void wake_if_late(const BlockingSend& blocking, ompi_communicator_t* communicator, int peer) {
    const Time late = Clock::now() + std::chrono::microseconds(100);
    while (!blocking.over.load(std::memory_order_acquire)) {
        if (Clock::now() >= late) {
            match::Endpoint& endpoint = the_mtl().endpoint_to(communicator, peer);
            const auto guard = the_mtl().protocol.guard();
            return endpoint.wake();
        }
        opal_progress();
    }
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
    if (start_send(communicator, peer, tag, MCA_PML_BASE_SEND_BUFFERED, detached->send)) {
        delete detached;
    }
}

[[noreturn]] void refuse_buffered_send() {
    HostLog().report(
        "mtl-buffered",
        "this Open MPI's request for MPI_Bsend_init is not laid out as the MTL expects, "
        "and starting it again could send stale data. Use --mca pml ob1, or set "
        "mtl_openib_rewind_buffered to false if this pml/cm restarts it correctly.");
    Runtime::abort_job();
}

int send(mca_mtl_base_module_t* /*module*/, ompi_communicator_t* communicator, int peer, int tag,
         opal_convertor_t* convertor, mca_pml_base_send_mode_t mode) noexcept {
    return send_and_wait(communicator, peer, tag, mode, data_to_send(convertor));
}

int isend(mca_mtl_base_module_t* /*module*/, ompi_communicator_t* communicator, int peer, int tag,
          opal_convertor_t* convertor, mca_pml_base_send_mode_t mode, bool /*blocking*/,
          mca_mtl_request_t* upper) noexcept {
    auto& send = request_in<match::Send>(upper);
    match::Data& data = send.data = data_to_send(convertor);
    // pml/cm has packed it into the attached buffer, but the convertor still speaks of a GPU.
    if (data.layout && mode == MCA_PML_BASE_SEND_BUFFERED && data.bytes) data.layout = nullptr;
    const auto sent_at_once = [&] {
        const auto guard = the_mtl().protocol.guard();
        return send_at_once(communicator, peer, tag, data.bytes, data.size);
    };
    if (mode == MCA_PML_BASE_SEND_STANDARD && !data.layout && sent_at_once()) {
        complete_send(upper, MPI_SUCCESS);
    } else if (mode == MCA_PML_BASE_SEND_BUFFERED && upper->ompi_req->req_persistent &&
               data.size != 0 && the_mtl().options.rewind_buffered) {
        send_detached(communicator, peer, tag, data);
        if (!patches::rewind_buffered_send(upper, convertor, peer, tag)) refuse_buffered_send();
        complete_send(upper, MPI_SUCCESS);
    } else if (start_send(communicator, peer, tag, mode, send)) {
        complete_send(upper, error_of(send.outcome));
    }
    return OMPI_SUCCESS;
}

}  // namespace

bool start_send(ompi_communicator_t* communicator, int peer, int tag, mca_pml_base_send_mode_t mode,
                match::Send& send, bool wakes) {
    Mtl& mtl = the_mtl();
    match::Endpoint& endpoint = mtl.endpoint_to(communicator, peer);
    const Communicator& state = state_of(communicator);
    auto guard = mtl.protocol.guard();
    if (match::UnexpectedBudget::lacks_credit(endpoint, send.data.size)) [[unlikely]] {
        // A process that only sends has had no other cause to look for its refunds.
        guard = {};
        opal_progress();
        guard = mtl.protocol.guard();
    }
    return mtl.protocol.send(endpoint, {state.origin.context, state.origin.source, tag}, send,
                             mode == MCA_PML_BASE_SEND_SYNCHRONOUS, wakes);
}

int send_and_wait(ompi_communicator_t* communicator, int peer, int tag,
                  mca_pml_base_send_mode_t mode, const match::Data& data) {
    BlockingSend blocking;
    blocking.upper.completion_callback = [](mca_mtl_request_t* upper) {
        auto& send = static_cast<BlockingSend&>(*reinterpret_cast<OwnSend*>(upper));
        send.over.store(true, std::memory_order_release);
    };
    blocking.send.data = data;
    if (!start_send(communicator, peer, tag, mode, blocking.send, false)) {
        if (the_mtl().protocol.moves_in_background(data.size))
            wake_if_late(blocking, communicator, peer);
        while (!blocking.over.load(std::memory_order_acquire)) opal_progress();
    }
    return error_of(blocking.send.outcome);
}

void set_send_functions(mca_mtl_base_module_t& module) {
    module.mtl_send = send;
    module.mtl_isend = isend;
}

}  // namespace openib::mtl
