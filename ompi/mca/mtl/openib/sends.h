#pragma once

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {

// The common case: a small contiguous message, which can be posted now. Otherwise it does
// nothing. It needs the matching lock. `kSpan` suits one that takes several of the ring's slots.
template <bool kSpan = false>
[[gnu::always_inline]] inline bool send_at_once(ompi_communicator_t* communicator, int peer,
                                                int tag, const std::byte* bytes, size_t size) {
    Communicator& state = state_of(communicator);
    match::Endpoint* endpoint = state.endpoint(peer);
    if (!endpoint || size >= endpoint->ring_limit) [[unlikely]]
        return false;
    if (!match::UnexpectedBudget::spend(*endpoint, size)) [[unlikely]]
        return false;

    const auto fill = [&](std::byte * to) __attribute__((always_inline)) {
        match::write_eager(to, state.origin, tag, {bytes, size});
    };
    Engine& engine = the_mtl().engine;
    const size_t whole = match::eager_size(size);
    const bool sent = kSpan ? engine.try_span(*endpoint->peer, match::kFirstOpcode, whole, fill)
                            : engine.try_send(*endpoint->peer, match::kFirstOpcode, whole, fill);
    if (!sent) [[unlikely]]
        match::UnexpectedBudget::unspend(*endpoint, size);
    return sent;
}

// The same for any eager size and any endpoint, unless the message would be held back.
inline bool send_eagerly(ompi_communicator_t* communicator, int peer, int tag, ByteView data) {
    Communicator& state = state_of(communicator);
    match::Endpoint* endpoint = state.endpoint(peer);
    if (!endpoint || data.size() > endpoint->eager_limit) return false;
    if (!match::UnexpectedBudget::spend(*endpoint, data.size())) return false;
    const bool sent = endpoint->try_send(state.origin, tag, data);
    if (!sent) match::UnexpectedBudget::unspend(*endpoint, data.size());
    return sent;
}

// Calls it with the matching lock, if `kThreads` says that there is any need.
template <bool kThreads, class Call>
[[gnu::always_inline]] inline auto with_matching_lock(const Call& call) {
    if constexpr (!kThreads) return call();
    const std::lock_guard hold(the_mtl().protocol.lock());
    return call();
}

// Any send. True if it is over already; otherwise it will be among the protocol's finished.
bool start_send(ompi_communicator_t* communicator, int peer, int tag, mca_pml_base_send_mode_t mode,
                match::Send& send, bool wakes = true);

// Gives an MPI error code.
int send_and_wait(ompi_communicator_t* communicator, int peer, int tag,
                  mca_pml_base_send_mode_t mode, const match::Data& data);

}  // namespace openib::mtl
