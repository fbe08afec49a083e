#include "btl_openib/match/engine_route.h"

#include <algorithm>

namespace openib::match {
namespace {

static_assert(sizeof(KeyPerDevice) <= kMaxKeySize);

size_t data_per_send(const Engine& engine) {
    return (engine.largest_whole_message() - sizeof(SynchronousHeader)) & ~size_t{63};
}

}  // namespace

EngineRoute::EngineRoute(Protocol& protocol, Engine& engine, Peer& to,
                         std::optional<size_t> eager_limit)
    : Route(protocol, eager_limit.value_or(data_per_send(engine)), data_per_send(engine)),
      engine_(engine) {
    peer = &to;
    ring_limit = std::min(this->eager_limit, kRingPayload - sizeof(Envelope)) + 1;
}

Route::Sent EngineRoute::send(Kind kind, ByteView header, const Source* source, size_t size,
                              Completion* departure) {
    const auto fill = [&](std::byte* to) {
        copy_short(to, header.data(), header.size());
        return header.size() + (source ? source->take(to + header.size(), size) : 0);
    };
    const auto tag = static_cast<uint8_t>(kind);
    const size_t most = header.size() + size;
    // A packer may stop short, and must not run under the engine's lock.
    const bool plain = !source || !source->data.layout;
    if (plain && most <= kRingPayload && engine_.try_send(*peer, tag, most, fill)) {
        return Sent::kDone;
    }
    Buffer* buffer = engine_.allocate(*peer, most);
    switch (engine_.send(*peer, buffer, tag, fill(payload_of(*buffer)), departure)) {
        case Engine::Sent::kDone:
            return Sent::kDone;
        case Engine::Sent::kHeldBack:
            return Sent::kHeldBack;
        default:
            return Sent::kLost;
    }
}

bool EngineRoute::try_send(const Envelope& envelope, ByteView data) {
    const size_t size = sizeof envelope + data.size();
    Buffer* buffer = engine_.allocate_if_clear(*peer, size);
    if (!buffer) return false;
    std::memcpy(payload_of(*buffer), &envelope, sizeof envelope);
    copy_short(payload_of(*buffer) + sizeof envelope, data.data(), data.size());
    return engine_.send(*peer, buffer, kFirstKind, size, nullptr) != Engine::Sent::kLost;
}

// The engine copies within the process, which needs no registration.
bool EngineRoute::expose(const std::byte* bytes, size_t size, Key& key, void*& handle) {
    key.size = sizeof(KeyPerDevice);
    if (peer->is_self) return true;
    Region* region = engine_.register_memory(bytes, size, kRemoteRead);
    if (region) std::memcpy(key.bytes.data(), &region->remote.keys, key.size);
    handle = region;
    return region != nullptr;
}

void EngineRoute::withdraw(void* handle) {
    engine_.deregister_memory(static_cast<Region*>(handle));
}

// Into memory that cannot be registered, the engine copies what it reads.
Route::Reading EngineRoute::read(Read& read) {
    if (read.remote_key.size != sizeof read.key.keys) return Reading::kRefused;
    std::memcpy(&read.key.keys, read.remote_key.bytes.data(), sizeof read.key.keys);
    Region* region =
        peer->is_self ? nullptr : engine_.register_memory(read.local, read.size, kGetDestination);
    read.op = Transfer::Op::kGet;
    read.region = region;
    read.handle = region;
    engine_.start(*peer, read);
    return Reading::kStarted;
}

void EngineRoute::end_read(Read& read) {
    if (read.handle) withdraw(read.handle);
}

}  // namespace openib::match
