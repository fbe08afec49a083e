#pragma once

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {

// The common case: a small contiguous message, through a ring that has room. Otherwise it does
// nothing. Only for a process without MPI_THREAD_MULTIPLE.
[[gnu::always_inline]] inline bool send_at_once(ompi_communicator_t* communicator, int peer,
                                                int tag, const std::byte* bytes, size_t size) {
    using match::Envelope;
    Communicator& state = state_of(communicator);
    match::Route* route = state.route(peer);
    if (!route || size >= route->ring_limit) [[unlikely]]
        return false;
    if (!match::Protocol::spend_credit(*route, size)) [[unlikely]]
        return false;

    const auto fill = [&](std::byte* to) {
        static_assert(offsetof(Communicator, rank) == offsetof(Envelope, source));
        std::memcpy(to, &state, offsetof(Envelope, tag));
        std::memcpy(to + offsetof(Envelope, tag), &tag, sizeof tag);
        copy_short(to + sizeof(Envelope), bytes, size);
    };
    const bool sent =
        the_mtl().engine.try_send(*route->peer, match::kFirstKind, sizeof(Envelope) + size, fill);
    if (!sent) [[unlikely]]
        match::Protocol::return_credit(*route, size);
    return sent;
}

// The same for any eager size and any route, unless the message would be held back.
inline bool send_eagerly(ompi_communicator_t* communicator, int peer, int tag, ByteView data) {
    Communicator& state = state_of(communicator);
    match::Route* route = state.route(peer);
    if (!route || data.size() > route->eager_limit) return false;
    if (!match::Protocol::spend_credit(*route, data.size())) return false;
    const bool sent = route->try_send({state.context_sent, state.rank, tag}, data);
    if (!sent) match::Protocol::return_credit(*route, data.size());
    return sent;
}

// Any send. True if it is over already; otherwise it will be among the protocol's finished.
bool start_send(ompi_communicator_t* communicator, int peer, int tag, mca_pml_base_send_mode_t mode,
                match::Send& send);

// Gives an MPI error code.
int send_and_wait(ompi_communicator_t* communicator, int peer, int tag,
                  mca_pml_base_send_mode_t mode, const match::Data& data);

}  // namespace openib::mtl
