#include "ompi/mca/mtl/openib/shortcuts.h"

#include "ompi/mca/mtl/openib/direct_receive.h"
#include "ompi/mca/mtl/openib/persistent_requests.h"
#include "ompi/mca/mtl/openib/scalars.h"
#include "ompi/mca/mtl/openib/sends.h"
#include "ompi/mca/mtl/openib/status_tables.h"

namespace openib::mtl {
namespace {

using match::Envelope;

// A receive polls the engine this often before it is posted: about a round trip on an adapter.
constexpr int kPollsBeforePosting = 64;
// Every so many receives from any source poll all transports, so that none is starved.
constexpr unsigned kWildcardsPerFullPoll = 32;

patches::PmlCalls cm;
std::atomic<unsigned> wildcard_receives;

[[gnu::always_inline]] inline bool is_plain(const ompi_datatype_t* type) {
    return type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS;
}

[[gnu::always_inline]] inline match::Data plain_data(const void* buffer, size_t count,
                                                     const ompi_datatype_t* type) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(buffer) + type->super.true_lb;
    return {reinterpret_cast<std::byte*>(start), count * type->super.size, nullptr};
}

template <bool kThreads>
[[gnu::noinline]] int send_beyond_ring(ompi_communicator_t* communicator, int peer, int tag,
                                       std::byte* bytes, size_t size) {
    if (with_matching_lock<kThreads>([&] {
            return send_eagerly(communicator, peer, tag, {bytes, size});
        }))
        return OMPI_SUCCESS;
    return send_and_wait(communicator, peer, tag, MCA_PML_BASE_SEND_STANDARD,
                         {bytes, size, nullptr});
}

template <bool kThreads, bool kSpan = false>
[[gnu::always_inline]] inline bool send_in_ring(ompi_communicator_t* communicator, int peer,
                                                int tag, const match::Data& data) {
    if constexpr (kThreads) the_mtl().protocol.lock().lock();
    const bool sent = send_at_once<kSpan>(communicator, peer, tag, data.bytes, data.size);
    if constexpr (kThreads) the_mtl().protocol.lock().unlock();
    return sent;
}

template <bool kThreads>
[[gnu::noinline]] int send_bytes(std::byte* bytes, size_t size, ompi_communicator_t* communicator,
                                 int peer, int tag) noexcept {
    if (send_in_ring<kThreads>(communicator, peer, tag, {bytes, size, nullptr})) [[likely]]
        return OMPI_SUCCESS;
    return send_beyond_ring<kThreads>(communicator, peer, tag, bytes, size);
}

template <bool kThreads>
[[gnu::noinline]] int send_span(std::byte* bytes, size_t size, ompi_communicator_t* communicator,
                                int peer, int tag) noexcept {
    if (send_in_ring<kThreads, true>(communicator, peer, tag, {bytes, size, nullptr})) [[likely]]
        return OMPI_SUCCESS;
    return send_bytes<kThreads>(bytes, size, communicator, peer, tag);
}

// Each of the four calls is entered as if there were no threads, and jumps to its twin if there
// are.
template <bool kThreads = false>
[[gnu::noinline]] int send_plain(const void* buffer, size_t count, ompi_datatype_t* type, int peer,
                                 int tag, mca_pml_base_send_mode_t mode,
                                 ompi_communicator_t* communicator) noexcept {
    if (!kThreads && opal_using_threads()) [[unlikely]]
        return send_plain<true>(buffer, count, type, peer, tag, mode, communicator);
    if (mode != MCA_PML_BASE_SEND_STANDARD || !is_plain(type)) [[unlikely]] {
        return cm.send(buffer, count, type, peer, tag, mode, communicator);
    }
    const match::Data data = plain_data(buffer, count, type);
    if (send_scalar<kThreads>(state_of(communicator), peer, tag, data.bytes, data.size))
        return OMPI_SUCCESS;
    if (match::eager_size(data.size) > kSlotPayload)
        return send_span<kThreads>(data.bytes, data.size, communicator, peer, tag);
    return send_bytes<kThreads>(data.bytes, data.size, communicator, peer, tag);
}

template <bool kThreads>
[[gnu::noinline]] ompi_request_t* isend_beyond_ring(ompi_communicator_t* communicator, int peer,
                                                    int tag, std::byte* bytes, size_t size) {
    if (with_matching_lock<kThreads>([&] {
            return send_eagerly(communicator, peer, tag, {bytes, size});
        }))
        return &ompi_request_empty;
    PooledRequest& pooled = the_mtl().requests<kThreads>().take(communicator);
    auto& send = request_in<match::Send>(&pooled.upper);
    send.data = {bytes, size, nullptr};
    if (start_send(communicator, peer, tag, MCA_PML_BASE_SEND_STANDARD, send)) complete(send);
    return &pooled.request;
}

template <bool kThreads>
[[gnu::noinline]] int isend_bytes(std::byte* bytes, size_t size, ompi_communicator_t* communicator,
                                  int peer, int tag, ompi_request_t** request) noexcept {
    *request = send_in_ring<kThreads>(communicator, peer, tag, {bytes, size, nullptr})
                   ? &ompi_request_empty
                   : isend_beyond_ring<kThreads>(communicator, peer, tag, bytes, size);
    return OMPI_SUCCESS;
}

template <bool kThreads>
[[gnu::noinline]] int isend_otherwise(const void* buffer, size_t count, ompi_datatype_t* type,
                                      int peer, int tag, mca_pml_base_send_mode_t mode,
                                      ompi_communicator_t* communicator,
                                      ompi_request_t** request) noexcept {
    if (mode != MCA_PML_BASE_SEND_STANDARD)
        return cm.isend(buffer, count, type, peer, tag, mode, communicator, request);
    // One instance of a padded struct.
    if (count == 1 && (type->super.flags & OPAL_DATATYPE_FLAG_CONTIGUOUS)) {
        const match::Data data = plain_data(buffer, count, type);
        return isend_bytes<kThreads>(data.bytes, data.size, communicator, peer, tag, request);
    }
    DerivedRequest& pooled = the_mtl().requests<kThreads, DerivedRequest>().take(communicator);
    *request = &pooled.request;
    auto& send = request_in<match::Send>(&pooled.upper);
    send.data = pooled.describe<opal_convertor_copy_and_prepare_for_send>(buffer, count, type);
    if (start_send(communicator, peer, tag, mode, send)) complete(send);
    return OMPI_SUCCESS;
}

// As in pml/ob1, a send that is over at once gets the request that is always complete.
template <bool kThreads = false>
[[gnu::noinline]] int isend_plain(const void* buffer, size_t count, ompi_datatype_t* type, int peer,
                                  int tag, mca_pml_base_send_mode_t mode,
                                  ompi_communicator_t* communicator,
                                  ompi_request_t** request) noexcept {
    if (!kThreads && opal_using_threads()) [[unlikely]]
        return isend_plain<true>(buffer, count, type, peer, tag, mode, communicator, request);
    if (mode != MCA_PML_BASE_SEND_STANDARD || !is_plain(type)) [[unlikely]] {
        return isend_otherwise<kThreads>(buffer, count, type, peer, tag, mode, communicator,
                                         request);
    }
    const match::Data data = plain_data(buffer, count, type);
    *request = &ompi_request_empty;
    if (send_scalar<kThreads>(state_of(communicator), peer, tag, data.bytes, data.size))
        return OMPI_SUCCESS;
    return isend_bytes<kThreads>(data.bytes, data.size, communicator, peer, tag, request);
}

[[gnu::noinline]] void match_or_post(match::Receive& receive) {
    Mtl& mtl = the_mtl();
    {
        const auto guard = mtl.protocol.guard();
        mtl.protocol.receive(receive);
    }
    mtl.complete_finished();
}

[[gnu::always_inline]] inline match::Receive& describe_receive(PooledRequest& pooled,
                                                               ompi_communicator_t* communicator,
                                                               int source, int tag,
                                                               const match::Data& data) {
    auto& receive = request_in<match::Receive>(&pooled.upper);
    receive.envelope = {state_of(communicator).context, source, tag};
    receive.data = data;
    return receive;
}

template <bool kThreads>
[[gnu::always_inline]] inline PooledRequest& start_pooled_receive(ompi_communicator_t* communicator,
                                                                  int source, int tag,
                                                                  const match::Data& data) {
    Mtl& mtl = the_mtl();
    PooledRequest& pooled = mtl.requests<kThreads>().take(communicator);
    match::Receive& receive = describe_receive(pooled, communicator, source, tag, data);
    if constexpr (kThreads) mtl.protocol.lock().lock();
    const bool cannot_match = mtl.protocol.nothing_unexpected();
    if (cannot_match) [[likely]]
        mtl.protocol.post(receive);
    if constexpr (kThreads) mtl.protocol.lock().unlock();
    if (!cannot_match) [[unlikely]]
        match_or_post(receive);
    return pooled;
}

template <bool kThreads>
[[gnu::noinline]] int irecv_otherwise(void* buffer, size_t count, ompi_datatype_t* type, int source,
                                      int tag, ompi_communicator_t* communicator,
                                      ompi_request_t** request) noexcept {
    Mtl& mtl = the_mtl();
    const auto start = [&](PooledRequest& pooled, const match::Data& data) {
        *request = &pooled.request;
        mtl.start_receive(describe_receive(pooled, communicator, source, tag, data));
        return OMPI_SUCCESS;
    };
    if (is_plain(type))
        return start(mtl.requests<kThreads>().take(communicator), plain_data(buffer, count, type));
    DerivedRequest& pooled = mtl.requests<kThreads, DerivedRequest>().take(communicator);
    return start(pooled,
                 pooled.describe<opal_convertor_copy_and_prepare_for_recv>(buffer, count, type));
}

// A receive also takes its twin while the background thread shares the matching.
template <bool kThreads = false>
[[gnu::noinline]] int irecv_plain(void* buffer, size_t count, ompi_datatype_t* type, int source,
                                  int tag, ompi_communicator_t* communicator,
                                  ompi_request_t** request) noexcept {
    Mtl& mtl = the_mtl();
    if (!kThreads && mtl.protocol.is_locked()) [[unlikely]]
        return irecv_plain<true>(buffer, count, type, source, tag, communicator, request);
    const match::Data data = plain_data(buffer, count, type);
    // With these out of the way, what remains without threads calls nothing.
    if (!is_plain(type) || mtl.protocol.background.wants(data.size) ||
        (!kThreads && !(mtl.protocol.nothing_unexpected() && mtl.requests<false>().has_free())))
        [[unlikely]] {
        return irecv_otherwise<kThreads>(buffer, count, type, source, tag, communicator, request);
    }
    if constexpr (kThreads) {
        *request = &start_pooled_receive<true>(communicator, source, tag, data).request;
    } else {
        PooledRequest& pooled = mtl.requests<false>().take(communicator);
        *request = &pooled.request;
        mtl.protocol.post(describe_receive(pooled, communicator, source, tag, data));
    }
    return OMPI_SUCCESS;
}

template <bool kThreads>
[[gnu::noinline]] int receive_and_wait(std::byte* bytes, size_t size, int source, int tag,
                                       ompi_communicator_t* communicator,
                                       ompi_status_public_t* status) {
    Mtl& mtl = the_mtl();
    // Lets the next receive be a direct one, which none can be in a named context.
    if (source != MPI_ANY_SOURCE && state_of(communicator).context <= match::kMaxCommonContext) {
        mtl.endpoint_to(communicator, source);
    }
    PooledRequest& pooled =
        start_pooled_receive<kThreads>(communicator, source, tag, {bytes, size, nullptr});
    if (!is_complete(pooled.request)) {
        const match::BlockedOn shown(request_in<match::Receive>(&pooled.upper));
        wait_until_complete(pooled.request);
    }
    const ompi_status_public_t& result = pooled.request.req_status;
    if (status != MPI_STATUS_IGNORE) OMPI_COPY_STATUS(status, result, false);
    const int error = result.MPI_ERROR;
    mtl.requests<kThreads>().let_go(pooled);
    return error;
}

// Whether the message is likely to come through the engine.
[[gnu::always_inline]] inline bool worth_polling_for(Communicator& state, int source) {
    if (state.context > match::kMaxCommonContext) return false;
    if (source == MPI_ANY_SOURCE) {
        const unsigned count = wildcard_receives.load(std::memory_order_relaxed) + 1;
        wildcard_receives.store(count, std::memory_order_relaxed);
        return count % kWildcardsPerFullPoll != 0;
    }
    const match::Endpoint* endpoint = state.known_endpoint(source);
    return endpoint && endpoint->peer;
}

template <bool kThreads>
[[gnu::noinline]] int receive_beyond_ring(std::byte* bytes, size_t size, int source, int tag,
                                          ompi_communicator_t* communicator,
                                          ompi_status_public_t* status) {
    Mtl& mtl = the_mtl();
    Communicator& state = state_of(communicator);
    const bool nothing_waits = with_matching_lock<kThreads>(
        [&] { return mtl.protocol.nothing_posted() && mtl.protocol.nothing_unexpected(); });
    if (nothing_waits && worth_polling_for(state, source) &&
        (!kThreads || mtl.turn_to_poll.try_take())) {
        DirectReceive<kThreads> direct({state.context, source, tag}, bytes, size, status);
        int polls = source == MPI_ANY_SOURCE ? 1 : kPollsBeforePosting;
        int events = 0;
        const auto deliver = [&direct](Peer & peer, uint8_t opcode, ByteView message)
            __attribute__((always_inline)) {
            direct(peer, opcode, message);
        };
        while ((events = mtl.engine.progress(deliver)) == 0 && --polls != 0) continue;
        if constexpr (kThreads) mtl.turn_to_poll.give_up();
        if (events > direct.done()) mtl.complete_finished();
        if (direct.done()) return OMPI_SUCCESS;
        if (!kThreads && mtl.protocol.is_locked())
            return receive_and_wait<true>(bytes, size, source, tag, communicator, status);
    }
    return receive_and_wait<kThreads>(bytes, size, source, tag, communicator, status);
}

// From a peer with a ring.
template <bool kThreads>
[[gnu::noinline]] int receive_bytes(std::byte* bytes, size_t size,
                                    ompi_communicator_t* communicator, int source, int tag,
                                    ompi_status_public_t* status) noexcept {
    Mtl& mtl = the_mtl();
    Communicator& state = state_of(communicator);
    if (kThreads ? mtl.turn_to_poll.try_take() : mtl.protocol.nothing_unexpected()) [[likely]] {
        match::Endpoint* from = state.known_endpoint(source);
        DirectReceive<kThreads> direct({state.context, source, tag}, bytes, size, status, from);
        const bool delivered = mtl.engine.poll_peer(*from->peer, direct);
        if constexpr (kThreads) mtl.turn_to_poll.give_up();
        if (direct.done()) [[likely]]
            return OMPI_SUCCESS;
        if (delivered) {
            // A completion's callback may post a receive that starts the locking.
            mtl.complete_finished();
            if (!kThreads && mtl.protocol.is_locked()) [[unlikely]]
                return receive_and_wait<true>(bytes, size, source, tag, communicator, status);
        }
    }
    return receive_beyond_ring<kThreads>(bytes, size, source, tag, communicator, status);
}

// From a peer without a ring.
template <bool kThreads>
[[gnu::noinline]] int receive_from_adapter(std::byte* bytes, size_t size,
                                           ompi_communicator_t* communicator, int source, int tag,
                                           ompi_status_public_t* status) noexcept {
    Mtl& mtl = the_mtl();
    if (!kThreads || mtl.turn_to_poll.try_take()) [[likely]] {
        Communicator& state = state_of(communicator);
        DirectReceive<kThreads> direct({state.context, source, tag}, bytes, size, status,
                                       state.known_endpoint(source));
        const bool taken = mtl.engine.poll_adapters(direct);
        if constexpr (kThreads) mtl.turn_to_poll.give_up();
        if (taken) [[likely]]
            return OMPI_SUCCESS;
    }
    return receive_beyond_ring<kThreads>(bytes, size, source, tag, communicator, status);
}

template <bool kThreads = false>
[[gnu::noinline]] int recv_plain(void* buffer, size_t count, ompi_datatype_t* type, int source,
                                 int tag, ompi_communicator_t* communicator,
                                 ompi_status_public_t* status) noexcept {
    if (!kThreads && the_mtl().protocol.is_locked()) [[unlikely]]
        return recv_plain<true>(buffer, count, type, source, tag, communicator, status);
    if (!is_plain(type)) [[unlikely]] {
        return cm.recv(buffer, count, type, source, tag, communicator, status);
    }
    const auto [bytes, size, layout] = plain_data(buffer, count, type);
    Communicator& state = state_of(communicator);
    match::Endpoint* endpoint = source == MPI_ANY_SOURCE ? nullptr : state.known_endpoint(source);
    if (!endpoint || !endpoint->peer) [[unlikely]]
        return receive_beyond_ring<kThreads>(bytes, size, source, tag, communicator, status);
    if (!Engine::has_ring_here(*endpoint->peer))
        return receive_from_adapter<kThreads>(bytes, size, communicator, source, tag, status);
    if (receive_scalar<kThreads>(*endpoint, {state.context, source, tag}, bytes, size, status))
        return OMPI_SUCCESS;
    return receive_bytes<kThreads>(bytes, size, communicator, source, tag, status);
}

int send_init_plain(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
                    mca_pml_base_send_mode_t mode, ompi_communicator_t* communicator,
                    ompi_request_t** request) noexcept {
    if (mode != MCA_PML_BASE_SEND_STANDARD || !is_plain(type))
        return cm.send_init(buffer, count, type, peer, tag, mode, communicator, request);
    *request = new_persistent_send(communicator, peer, tag, plain_data(buffer, count, type));
    return OMPI_SUCCESS;
}

int recv_init_plain(void* buffer, size_t count, ompi_datatype_t* type, int source, int tag,
                    ompi_communicator_t* communicator, ompi_request_t** request) noexcept {
    if (!is_plain(type))
        return cm.recv_init(buffer, count, type, source, tag, communicator, request);
    *request = new_persistent_receive(communicator, source, tag, plain_data(buffer, count, type));
    return OMPI_SUCCESS;
}

// Collectives start pml/cm's requests and ours together, through the table.
int start_any(size_t count, ompi_request_t** requests) noexcept {
    for (ompi_request_t*& request : std::span(requests, count)) {
        const bool ours = request && request->req_start == start_persistent;
        if (const int code = ours ? start_persistent(1, &request) : cm.start(1, &request))
            return code;
    }
    return OMPI_SUCCESS;
}

template <auto kShortcut, auto kOriginal, class Address, class... Rest>
int unless_on_gpu(Address buffer, size_t count, ompi_datatype_t* type, Rest... rest) noexcept {
    const bool may_be_on_gpu =
        !is_plain(type) || (count != 0 && is_on_gpu(plain_data(buffer, count, type).bytes));
    return (may_be_on_gpu ? cm.*kOriginal : kShortcut)(buffer, count, type, rest...);
}

patches::PmlCalls shortcuts() {
    using patches::PmlCalls;
    if (!buffers_may_be_on_devices())
        return {send_plain,      isend_plain,     recv_plain, irecv_plain,
                send_init_plain, recv_init_plain, start_any};
    return {unless_on_gpu<send_plain<>, &PmlCalls::send>,
            unless_on_gpu<isend_plain<>, &PmlCalls::isend>,
            unless_on_gpu<recv_plain<>, &PmlCalls::recv>,
            unless_on_gpu<irecv_plain<>, &PmlCalls::irecv>,
            unless_on_gpu<send_init_plain, &PmlCalls::send_init>,
            unless_on_gpu<recv_init_plain, &PmlCalls::recv_init>,
            start_any};
}

}  // namespace

patches::PmlCalls* install_shortcuts() {
    if (ulfm_enabled()) return nullptr;
    const auto original = patches::replace_pml_calls(shortcuts());
    if (!original) return nullptr;
    cm = *original;
    return &cm;
}

void remove_shortcuts() { patches::restore_pml_calls(shortcuts(), cm); }

}  // namespace openib::mtl
