#include "ompi/mca/mtl/openib/sends.h"

#include "ompi/mca/mtl/openib/status_tables.h"
#include "opal/mca/common/openib/patches/cm_sends.h"

namespace openib::mtl {
namespace {

struct BlockingSend : OwnSend {
    std::atomic<bool> over{false};
};

// A wake costs the receiver an interrupt, so one that is polling gets time to finish first.
void wake_if_late(const BlockingSend& blocking, match::Endpoint& endpoint) {
    using namespace std::chrono_literals;
    auto guard = the_mtl().protocol.guard();
    const Time late =
        Clock::now() + (endpoint.is_expected_to_poll(blocking.send.data.size) ? 4000us : 100us);
    guard = {};
    while (!blocking.over.load(std::memory_order_acquire)) {
        if (Clock::now() >= late) {
            guard = the_mtl().protocol.guard();
            return endpoint.wake();
        }
        opal_progress();
    }
}

int send(mca_mtl_base_module_t* /*module*/, ompi_communicator_t* communicator, int peer, int tag,
         opal_convertor_t* convertor, mca_pml_base_send_mode_t mode) noexcept {
    return send_and_wait(communicator, peer, tag, mode, data_to_send(convertor));
}

int isend(mca_mtl_base_module_t* /*module*/, ompi_communicator_t* communicator, int peer, int tag,
          opal_convertor_t* convertor, mca_pml_base_send_mode_t mode, bool /*blocking*/,
          mca_mtl_request_t* upper) noexcept {
    if (patches::may_leak_datatype(upper->ompi_req)) patches::guard_cm_send(*upper);
    auto& send = request_in<match::Send>(upper);
    match::Data& data = send.data = data_to_send(convertor);
    // pml/cm has packed it into the attached buffer, but the convertor still speaks of a GPU.
    if (data.layout && mode == MCA_PML_BASE_SEND_BUFFERED && data.bytes) data.layout = nullptr;
    const auto sent_at_once = [&] {
        const auto guard = the_mtl().protocol.guard();
        return send_at_once(communicator, peer, tag, data.bytes, data.size);
    };
    if (mode == MCA_PML_BASE_SEND_STANDARD && !data.layout && sent_at_once()) {
        complete_send(upper, match::Outcome::kDone);
        return OMPI_SUCCESS;
    }
    if (calls_can_overlap()) {
        patches::guard_cm_send(*upper);
        // pml/cm would do it on our return, when another thread may be doing the same.
        if (mode == MCA_PML_BASE_SEND_BUFFERED) mark_complete(*upper->ompi_req);
    }
    if (start_send(communicator, peer, tag, mode, send)) complete_send(upper, send.outcome);
    return OMPI_SUCCESS;
}

}  // namespace

bool start_send(ompi_communicator_t* communicator, int peer, int tag, mca_pml_base_send_mode_t mode,
                match::Send& send, bool wakes) {
    Mtl& mtl = the_mtl();
    match::Endpoint& endpoint = mtl.endpoint_to(communicator, peer);
    const Communicator& state = state_of(communicator);
    const match::BackgroundReceives::Visit visit(mtl.protocol.background);
    auto guard = mtl.protocol.guard();
    if (match::UnexpectedBudget::lacks_credit(endpoint, send.data.size)) [[unlikely]] {
        // A process that only sends has had no other cause to look for its refunds.
        guard = {};
        opal_progress();
        guard = mtl.protocol.guard();
    }
    const bool over = mtl.protocol.send(endpoint, {state.origin.context, state.origin.source, tag},
                                        send, mode == MCA_PML_BASE_SEND_SYNCHRONOUS, wakes);
    guard = {};
    if (&endpoint == &mtl.protocol.self()) mtl.complete_finished();
    return over;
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
        const match::BlockedOn shown(blocking.send);
        if (the_mtl().protocol.moves_in_background(data.size))
            wake_if_late(blocking, the_mtl().endpoint_to(communicator, peer));
        while (!blocking.over.load(std::memory_order_acquire)) opal_progress();
    }
    return error_of(blocking.send.outcome);
}

void set_send_functions(mca_mtl_base_module_t& module) {
    module.mtl_send = send;
    module.mtl_isend = isend;
}

}  // namespace openib::mtl
