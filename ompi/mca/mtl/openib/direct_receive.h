// A blocking receive that takes its message straight from the engine, without being posted.
#pragma once

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {

// It is the `deliver` of Engine::progress and Engine::poll_peer. It takes the first eager message
// that matches and fits, provided that no receive and no message is waiting, since then matching
// would have given it the same one. It passes all else on. With `kThreads`, the caller must have
// the turn to poll.
template <bool kThreads>
class DirectReceive {
public:
    DirectReceive(const match::Envelope& pattern, std::byte* bytes, size_t room,
                  ompi_status_public_t* status, match::Endpoint* source = nullptr)
        : pattern_(pattern), bytes_(bytes), room_(room), status_(status), source_(source) {}

    bool done() const { return done_; }

    [[gnu::always_inline]] void operator()(Peer& peer, uint8_t opcode, ByteView message) {
        Mtl& mtl = the_mtl();
        if (opcode == match::kFirstOpcode && message.size() >= sizeof(match::Envelope) && !done_)
            [[likely]] {
            if constexpr (kThreads) mtl.protocol.lock().lock();
            done_ = take(mtl.protocol, mtl.known_endpoint(peer), message);
            if constexpr (kThreads) mtl.protocol.lock().unlock();
            if (done_) [[likely]]
                return;
        }
        mtl.dispatch(peer, opcode, message);
    }

    // Under the data lock, where it may neither wait for the matching lock nor send a refund.
    [[gnu::always_inline]] bool take_in_place(Peer& peer, uint16_t opcode, ByteView message) {
        if (opcode != match::kFirstOpcode || message.size() < sizeof(match::Envelope)) [[unlikely]]
            return false;
        return done_ = if_matching_is_free<kThreads>([&]() __attribute__((always_inline)) {
                   return source_->peer == &peer &&
                          source_->until_refund >=
                              match::UnexpectedBudget::cost_of(message.size()) &&
                          take(the_mtl().protocol, source_, message);
               });
    }

private:
    [[gnu::always_inline]] bool take(match::Protocol& protocol, match::Endpoint* from,
                                     ByteView message) const {
        const auto& envelope = *reinterpret_cast<const match::Envelope*>(message.data());
        const size_t size = message.size() - sizeof envelope;
        if (!from || size > room_ || !matches(envelope) || !protocol.nothing_posted() ||
            !protocol.nothing_unexpected()) [[unlikely]]
            return false;
        copy_short(bytes_, message.data() + sizeof envelope, size);
        if (status_ != MPI_STATUS_IGNORE) {
            describe(*status_, envelope, size);
            status_->_cancelled = 0;
        }
        protocol.consumed(*from, size);
        return true;
    }

    [[gnu::always_inline]] bool matches(const match::Envelope& message) const {
        const auto same = [](int32_t wanted, int32_t wildcard, int32_t given) {
            return __builtin_expect(given == wanted, 1) || (wanted == wildcard && given >= 0);
        };
        return message.context == pattern_.context &&
               same(pattern_.source, match::kAnySource, message.source) &&
               same(pattern_.tag, match::kAnyTag, message.tag);
    }

    const match::Envelope pattern_;
    std::byte* const bytes_;
    const size_t room_;
    ompi_status_public_t* const status_;
    match::Endpoint* const source_;  // only take_in_place() needs it
    bool done_ = false;
};

}  // namespace openib::mtl
