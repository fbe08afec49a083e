// A route through the engine: to a process across an adapter, or to this one.
#pragma once

#include "btl_openib/engine/engine.h"
#include "btl_openib/match/protocol.h"

namespace openib::match {

class EngineRoute final : public Route {
public:
    // Without an `eager_limit`, all that fits one send is eager.
    EngineRoute(Protocol& protocol, Engine& engine, Peer& to, std::optional<size_t> eager_limit);

    Sent send(Kind kind, ByteView header, const Source* source, size_t size,
              Completion* departure) override;
    bool try_send(const Envelope& envelope, ByteView data) override;
    bool expose(const std::byte* bytes, size_t size, Key& key, void*& handle) override;
    void withdraw(void* handle) override;
    Reading read(Read& read) override;
    void end_read(Read& read) override;

private:
    Engine& engine_;
};

}  // namespace openib::match
