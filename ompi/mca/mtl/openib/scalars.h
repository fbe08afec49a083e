// Messages of one number. Whatever is unusual is left to the general paths, so
// these call nothing and keep their state in registers.
#pragma once

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {

inline constexpr size_t kSmallestScalar = 4;
inline constexpr size_t kLargestScalar = 12;
static_assert(is_short(sizeof(SlotHeader) + match::eager_size(kLargestScalar)));

constexpr bool is_scalar(size_t size) {
    return size - kSmallestScalar <= kLargestScalar - kSmallestScalar;
}

[[gnu::always_inline]] inline void copy_scalar(std::byte* to, const std::byte* from, size_t size) {
    const auto both_ends = [&](size_t each) __attribute__((always_inline)) {
        std::memcpy(to, from, each);
        std::memcpy(to + size - each, from + size - each, each);
    };
    size >= 8 ? both_ends(8) : both_ends(4);
}

// Each does nothing if it gives false.

template <bool kLocks>
[[gnu::always_inline]] inline bool send_scalar(Communicator& state, int peer, int tag,
                                               const std::byte* bytes, size_t size) {
    if (!is_scalar(size)) return false;
    match::Endpoint* endpoint = state.known_endpoint(peer);
    if (!endpoint || size >= endpoint->ring_limit) [[unlikely]]
        return false;
    return if_matching_is_free<kLocks>([&]() __attribute__((always_inline)) {
        if (endpoint->credit < match::UnexpectedBudget::cost_of(size)) [[unlikely]]
            return false;
        const auto fill = [&](std::byte * to) __attribute__((always_inline)) {
            endpoint->credit -= match::UnexpectedBudget::cost_of(size);
            match::write_eager(to, state.origin, tag, {});
            copy_scalar(to + sizeof(match::Envelope), bytes, size);
        };
        return the_mtl().engine.try_open_way(*endpoint->peer, match::kFirstOpcode,
                                             match::eager_size(size), fill);
    });
}

// For the reason that DirectReceive gives, it needs no matching. A thread that has the turn to poll
// may hold an earlier message that it has yet to deliver.
template <bool kLocks>
[[gnu::always_inline]] inline bool receive_scalar(match::Endpoint& from, match::Envelope pattern,
                                                  std::byte* bytes, size_t size,
                                                  ompi_status_public_t* status) {
    if (!is_scalar(size)) return false;
    Mtl& mtl = the_mtl();
    return if_matching_is_free<kLocks>([&]() __attribute__((always_inline)) {
        ShortMessage copy;
        const auto wanted = [&](size_t given) __attribute__((always_inline)) {
            const auto holds = [&](size_t offset, uint32_t value) __attribute__((always_inline)) {
                return std::memcmp(copy.payload + offset, &value, sizeof value) == 0;
            };
            return given == match::eager_size(size) && copy.header.tag == match::kFirstOpcode &&
                   holds(offsetof(match::Envelope, context), pattern.context) &&
                   holds(offsetof(match::Envelope, source), pattern.source) &&
                   holds(offsetof(match::Envelope, tag), pattern.tag) &&
                   !(kLocks && mtl.turn_to_poll.is_taken());
        };
        if (!mtl.protocol.nothing_posted() || !mtl.protocol.nothing_unexpected() ||
            from.until_refund < match::UnexpectedBudget::cost_of(size) ||
            !mtl.engine.take_short(*from.peer, copy, wanted)) [[unlikely]]
            return false;
        from.until_refund -= match::UnexpectedBudget::cost_of(size);
        copy_scalar(bytes, copy.payload + sizeof(match::Envelope), size);
        if (status != MPI_STATUS_IGNORE) {
            describe(*status, pattern, size);
            status->_cancelled = 0;
        }
        return true;
    });
}

}  // namespace openib::mtl
