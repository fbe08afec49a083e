#include "btl_openib/match/engine_endpoint.h"

#include <algorithm>

namespace openib::match {
namespace {

static_assert(sizeof(RemoteKey) <= kMaxKeySize);
static_assert(sizeof(EngineEndpoint) <= 72, "there is one for every peer");

// Up to this, a copy costs less than one of the engine's buffers.
constexpr size_t kLongestPackedAhead = 1024;
// A link that is faster than the packer never holds it back, and other threads need the lock.
constexpr size_t kPackedAtATime = size_t{1} << 20;

// Not rounded, which could leave it below what pml/ob1 sends eagerly.
size_t data_in_one_buffer(const Engine& engine) {
    return engine.largest_whole_message() - sizeof(SynchronousHeader);
}

}  // namespace

EngineEndpoint::EngineEndpoint(const Protocol& protocol, Engine& engine, Peer& to,
                               std::optional<size_t> eager_limit, gpu::GpuMemory* gpu)
    : Endpoint(protocol.initial_credit(),
               std::min(eager_limit.value_or(data_in_one_buffer(engine)),
                        kMaxMessageSize - sizeof(SynchronousHeader)),
               data_in_one_buffer(engine) & ~size_t{63}),
      engine_(engine),
      gpu_(gpu) {
    peer = &to;
    ring_limit = std::min(this->eager_limit, kRingPayload - sizeof(Envelope)) + 1;
}

Endpoint::Sent EngineEndpoint::send(Opcode opcode, ByteView header, const Payload* payload,
                                    size_t size, Completion* local_completion) {
    const auto tag = static_cast<uint8_t>(opcode);
    // A packer may stop short, and must not run under the engine's lock.
    if (payload && payload->data.layout && size <= kLongestPackedAhead) {
        std::array<std::byte, kLongestPackedAhead> packed;
        const Data data{packed.data(), payload->take(packed.data(), size), nullptr};
        size_t offset = 0;
        const Payload copy{data, offset, payload->packer};
        return send(opcode, header, &copy, data.size, local_completion);
    }
    const auto fill = [&](std::byte* to) {
        copy_short(to, header.data(), header.size());
        return header.size() + (payload ? payload->take(to + header.size(), size) : 0);
    };
    const size_t most = header.size() + size;
    const bool plain = !payload || !payload->data.layout;
    if (plain && most <= kRingPayload && engine_.try_send(*peer, tag, most, fill)) {
        return Sent::kDone;
    }
    Buffer* buffer = engine_.allocate(*peer, most);
    switch (engine_.send(*peer, buffer, tag, fill(payload_of(*buffer)), local_completion)) {
        case Engine::Sent::kDone:
            return Sent::kDone;
        case Engine::Sent::kHeldBack:
            return Sent::kHeldBack;
        default:
            return Sent::kLost;
    }
}

Endpoint::Sent EngineEndpoint::send_data(const Payload& payload, size_t size, Completion& resume) {
    const size_t start = payload.offset;
    const Sent sent = send(Opcode::kData, {}, &payload, size, &resume);
    if (sent != Sent::kDone || start / kPackedAtATime == payload.offset / kPackedAtATime)
        return sent;
    engine_.run_later(resume);
    return Sent::kHeldBack;
}

bool EngineEndpoint::try_send(const Origin& origin, int32_t tag, ByteView data) {
    const size_t size = eager_size(data.size());
    Buffer* buffer = engine_.allocate_if_clear(*peer, size);
    if (!buffer) return false;
    write_eager(payload_of(*buffer), origin, tag, data);
    return engine_.send(*peer, buffer, kFirstOpcode, size, nullptr) != Engine::Sent::kLost;
}

bool EngineEndpoint::expose(const std::byte* bytes, size_t size, Key& key, void*& handle) {
    key.size = sizeof(KeyPerDevice);
    if (!engine_.reads_large_messages(*peer)) return false;
    Region* region = engine_.register_memory(bytes, size, kRemoteRead, engine_.adapters_for(*peer));
    if (region) std::memcpy(key.bytes.data(), &region->remote.keys, key.size);
    handle = region;
    return region != nullptr;
}

bool EngineEndpoint::expose_gpu(const std::byte* bytes, size_t size, Key& key, void*& handle) {
    if (!engine_.reads_large_messages(*peer)) return false;
    Region* region = gpu_->register_memory(bytes, size, kRemoteRead, engine_.adapters_for(*peer));
    key.size = sizeof(RemoteKey);
    if (region) copy_bytes(bytes_of(region->remote), key.bytes.data());
    handle = region;
    return region != nullptr;
}

void EngineEndpoint::withdraw(void* handle) {
    auto* region = static_cast<Region*>(handle);
    region->remote.on_gpu ? gpu_->deregister_memory(region) : engine_.deregister_memory(region);
}

// Into memory that cannot be registered, the engine copies what it reads.
Endpoint::ReadStatus EngineEndpoint::read(Read& read) {
    const size_t key_size = read.remote_key.size;
    if (key_size != sizeof(KeyPerDevice) && key_size != sizeof(RemoteKey))
        return ReadStatus::kRefused;
    if (!engine_.reads_large_messages(*peer)) return ReadStatus::kRefused;
    std::memcpy(static_cast<void*>(&read.key), read.remote_key.bytes.data(), key_size);
    const DeviceSet devices = engine_.adapters_for(*peer);
    Region* region = read.into_gpu
                         ? gpu_->register_memory(read.local, read.size, kGetDestination, devices)
                         : engine_.register_memory(read.local, read.size, kGetDestination, devices,
                                                   Need::kOrCopy);
    read.op = Transfer::Op::kGet;
    read.region = region;
    read.handle = region;
    const bool background = read.background;  // the read may be gone once it has started
    read.into_gpu || read.key.on_gpu ? gpu_->start(*peer, read) : engine_.start(*peer, read);
    if (background) engine_.finish_in_background(*peer);
    return ReadStatus::kStarted;
}

void EngineEndpoint::end_read(Read& read) {
    if (read.handle) withdraw(read.handle);
}

}  // namespace openib::match
