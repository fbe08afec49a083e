// A process's messages to itself, which are matched as they are sent and travel nowhere.
#pragma once

#include "btl_openib/match/endpoint.h"

namespace openib::match {

// It only names their sender. Refunds and the like have nobody to tell.
class SelfEndpoint final : public NamedEndpoint {
public:
    SelfEndpoint(ProcessName name, size_t eager_limit)
        : NamedEndpoint(name, {INT64_MAX / 2, INT64_MAX / 2}, eager_limit, 0) {}

    Sent send(Opcode /*opcode*/, ByteView /*header*/, const Payload* /*payload*/, size_t /*size*/,
              Completion* /*local_completion*/) override {
        return Sent::kDone;
    }
    bool try_send(const Origin& /*origin*/, int32_t /*tag*/, ByteView /*data*/) override {
        return false;
    }
    bool expose(const std::byte* /*bytes*/, size_t /*size*/, Key& /*key*/,
                void*& /*handle*/) override {
        return false;
    }
    void withdraw(void* /*handle*/) override {}
    ReadStatus read(Read& /*read*/) override { return ReadStatus::kRefused; }
    void end_read(Read& /*read*/) override {}
};

// Moves all of a send's data to a receive, and sets the receive's size and outcome.
void copy_within_process(Send& send, Receive& receive, const Packer& packer);

}  // namespace openib::match
