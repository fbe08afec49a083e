// An endpoint through the engine, to a process across an adapter.
#pragma once

#include "btl_openib/gpu/gpu_memory.h"
#include "btl_openib/match/protocol.h"

namespace openib::match {

class EngineEndpoint final : public Endpoint {
public:
    // Without an `eager_limit`, all that fits one send is eager. Without `gpu`, all data must be in
    // host memory.
    EngineEndpoint(const Protocol& protocol, Engine& engine, Peer& to,
                   std::optional<size_t> eager_limit, gpu::GpuMemory* gpu = nullptr);

    ProcessName process() const override { return peer->name; }
    Sent send(Opcode opcode, ByteView header, const Payload* payload, size_t size,
              Completion* local_completion) override;
    Sent send_data(const Payload& payload, size_t size, Completion& resume) override;
    bool hold_back_if_waiting(Completion& resume) override {
        return engine_.hold_back_if_waiting(*peer, resume);
    }
    bool try_send(const Origin& origin, int32_t tag, ByteView data) override;
    Presence presence() override { return engine_.presence_of(*peer); }
    void wake() override { engine_.wake_behind_messages(*peer); }
    void wake_soon() override { engine_.wake_behind_messages_soon(*peer); }
    bool expose(const std::byte* bytes, size_t size, Key& key, void*& handle) override;
    bool expose_gpu(const std::byte* bytes, size_t size, Key& key, void*& handle) override;
    void withdraw(void* handle) override;
    ReadStatus read(Read& read) override;
    void end_read(Read& read) override;

private:
    Engine& engine_;
    gpu::GpuMemory* gpu_;
};

}  // namespace openib::match
