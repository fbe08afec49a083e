#include "ompi/mca/mtl/openib/shortcuts.h"

#include "ompi/mca/mtl/openib/sends.h"
#include "opal/mca/common/openib/patches/pml_table.h"

namespace openib::mtl {
namespace {

using match::Envelope;

patches::PmlCalls cm;

[[gnu::always_inline]] inline bool is_plain(const ompi_datatype_t* type) {
    return (type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS) && !opal_using_threads();
}

[[gnu::always_inline]] inline match::Data plain_data(const void* buffer, size_t count,
                                                     const ompi_datatype_t* type) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(buffer) + type->super.true_lb;
    return {reinterpret_cast<std::byte*>(start), count * type->super.size, nullptr};
}

[[gnu::noinline]] int send_beyond_ring(ompi_communicator_t* communicator, int peer, int tag,
                                       std::byte* bytes, size_t size) {
    if (send_eagerly(communicator, peer, tag, {bytes, size})) return OMPI_SUCCESS;
    return send_and_wait(communicator, peer, tag, MCA_PML_BASE_SEND_STANDARD,
                         {bytes, size, nullptr});
}

int send_plain(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
               mca_pml_base_send_mode_t mode, ompi_communicator_t* communicator) noexcept {
    if (mode != MCA_PML_BASE_SEND_STANDARD || !is_plain(type)) [[unlikely]] {
        return cm.send(buffer, count, type, peer, tag, mode, communicator);
    }
    const match::Data data = plain_data(buffer, count, type);
    if (send_at_once(communicator, peer, tag, data.bytes, data.size)) [[likely]]
        return OMPI_SUCCESS;
    return send_beyond_ring(communicator, peer, tag, data.bytes, data.size);
}

[[gnu::noinline]] ompi_request_t* isend_beyond_ring(ompi_communicator_t* communicator, int peer,
                                                    int tag, std::byte* bytes, size_t size) {
    if (send_eagerly(communicator, peer, tag, {bytes, size})) return &ompi_request_empty;
    PooledRequest& pooled = the_mtl().requests.take(communicator);
    auto& send = request_in<match::Send>(&pooled.upper);
    send.data = {bytes, size, nullptr};
    if (start_send(communicator, peer, tag, MCA_PML_BASE_SEND_STANDARD, send)) complete(send);
    return &pooled.request;
}

// As in pml/ob1, a send that is over at once gets the request that is always complete.
int isend_plain(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
                mca_pml_base_send_mode_t mode, ompi_communicator_t* communicator,
                ompi_request_t** request) noexcept {
    if (mode != MCA_PML_BASE_SEND_STANDARD || !is_plain(type)) [[unlikely]] {
        return cm.isend(buffer, count, type, peer, tag, mode, communicator, request);
    }
    const match::Data data = plain_data(buffer, count, type);
    *request = send_at_once(communicator, peer, tag, data.bytes, data.size)
                   ? &ompi_request_empty
                   : isend_beyond_ring(communicator, peer, tag, data.bytes, data.size);
    return OMPI_SUCCESS;
}

[[gnu::noinline]] void match_or_post(match::Receive& receive) {
    the_mtl().protocol.receive(receive);
    the_mtl().complete_finished();
}

[[gnu::always_inline]] inline PooledRequest& start_pooled_receive(ompi_communicator_t* communicator,
                                                                  int source, int tag,
                                                                  const match::Data& data) {
    Mtl& mtl = the_mtl();
    PooledRequest& pooled = mtl.requests.take(communicator);
    auto& receive = request_in<match::Receive>(&pooled.upper);
    receive.envelope = {state_of(communicator).context, source, tag};
    receive.data = data;
    if (mtl.protocol.nothing_unexpected()) [[likely]] {
        mtl.protocol.post(receive);
    } else {
        match_or_post(receive);
    }
    return pooled;
}

int irecv_plain(void* buffer, size_t count, ompi_datatype_t* type, int source, int tag,
                ompi_communicator_t* communicator, ompi_request_t** request) noexcept {
    if (!is_plain(type)) [[unlikely]] {
        return cm.irecv(buffer, count, type, source, tag, communicator, request);
    }
    *request =
        &start_pooled_receive(communicator, source, tag, plain_data(buffer, count, type)).request;
    return OMPI_SUCCESS;
}

[[gnu::noinline]] int receive_and_wait(std::byte* bytes, size_t size, int source, int tag,
                                       ompi_communicator_t* communicator,
                                       ompi_status_public_t* status) {
    Mtl& mtl = the_mtl();
    // Lets the next receive look in the source's ring, which is of no use in a named context.
    if (source != MPI_ANY_SOURCE && state_of(communicator).context <= match::kMaxCommonContext) {
        mtl.endpoint_to(communicator, source);
    }
    PooledRequest& pooled = start_pooled_receive(communicator, source, tag, {bytes, size, nullptr});
    while (!pooled.over) opal_progress();
    const ompi_status_public_t& result = pooled.request.req_status;
    if (status != MPI_STATUS_IGNORE) OMPI_COPY_STATUS(status, result, false);
    const int error = result.MPI_ERROR;
    mtl.requests.give_back(pooled);
    return error;
}

// If nothing else waits, and the source's next message lies in its ring and is the one wanted, it
// goes to the buffer without passing through a queue.
int recv_plain(void* buffer, size_t count, ompi_datatype_t* type, int source, int tag,
               ompi_communicator_t* communicator, ompi_status_public_t* status) noexcept {
    if (!is_plain(type)) [[unlikely]] {
        return cm.recv(buffer, count, type, source, tag, communicator, status);
    }
    Mtl& mtl = the_mtl();
    Communicator& state = state_of(communicator);
    const match::Data data = plain_data(buffer, count, type);
    match::Endpoint* endpoint = source == MPI_ANY_SOURCE ? nullptr : state.endpoint(source);
    bool received = false;
    const auto take = [&](Peer & peer, uint8_t opcode, ByteView bytes)
        __attribute__((always_inline)) {
        const size_t size = bytes.size() - sizeof(Envelope);
        received = opcode == match::kFirstOpcode && bytes.size() >= sizeof(Envelope) &&
                   size <= data.size &&
                   *read_plain<Envelope>(bytes) == Envelope{state.context, source, tag};
        if (!received) [[unlikely]]
            return mtl.dispatch(peer, opcode, bytes);
        copy_short(data.bytes, bytes.data() + sizeof(Envelope), size);
        if (status != MPI_STATUS_IGNORE) {
            describe(*status, {state.context, source, tag}, size);
            status->_cancelled = 0;
        }
        mtl.protocol.consumed(*endpoint, size);
    };
    if (endpoint && endpoint->peer && mtl.protocol.nothing_posted() &&
        mtl.protocol.nothing_unexpected()) [[likely]] {
        mtl.engine.poll_ring(*endpoint->peer, take);
    }
    if (received) [[likely]]
        return OMPI_SUCCESS;
    return receive_and_wait(data.bytes, data.size, source, tag, communicator, status);
}

constexpr patches::PmlCalls kShortcuts{send_plain, isend_plain, recv_plain, irecv_plain};

}  // namespace

bool install_shortcuts() {
    if (opal_using_threads() || ulfm_enabled() || buffers_may_be_on_devices()) return false;
    const auto original = patches::replace_pml_calls(kShortcuts);
    if (original) cm = *original;
    return original.has_value();
}

void remove_shortcuts() { patches::restore_pml_calls(kShortcuts, cm); }

}  // namespace openib::mtl
