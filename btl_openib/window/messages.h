// Hands a window's messages to the engine.
#pragma once

#include "btl_openib/api/engine.h"
#include "btl_openib/window/wire.h"

namespace openib::window {

class Messenger {
public:
    Messenger(Engine& engine, uint64_t window, uint32_t rank)
        : engine(engine), window_(window), rank_(rank) {}

    Header header(uint32_t word) const { return {window_, rank_, word}; }

    // `fill(std::byte*)` writes the body once, perhaps under the engine's lock. False if the peer
    // is lost.
    template <class Fill>
    [[gnu::always_inline]] bool send(Peer& peer, uint8_t tag, uint32_t word, size_t body_size,
                                     Fill&& fill) const {
        const size_t size = sizeof(Header) + body_size;
        const auto write = [&](std::byte * message) __attribute__((always_inline)) {
            const Header start = header(word);
            std::memcpy(message, &start, sizeof start);
            fill(message + sizeof start);
        };
        if (size <= kRingPayload && engine.try_send(peer, tag, size, write)) [[likely]]
            return true;
        Buffer* buffer = engine.allocate(peer, size);
        write(payload_of(*buffer));
        return engine.send(peer, buffer, tag, size, nullptr) != Engine::Sent::kLost;
    }

    bool notify(Peer& peer, Notice notice, uint64_t value = 0) const {
        return send(peer, kNoticeTag, static_cast<uint32_t>(notice), sizeof value,
                    [value](std::byte* body) { std::memcpy(body, &value, sizeof value); });
    }

    Engine& engine;

private:
    uint64_t window_;
    uint32_t rank_;
};

}  // namespace openib::window
