// The messages by which a process borrows a copy of GPU memory that its peer's adapter cannot
// reach. docs/wire.md is the specification.
#pragma once

#include "btl_openib/api/engine.h"
#include "btl_openib/base/bytes.h"
#include "btl_openib/memory/loans.h"

namespace openib::gpu {

inline constexpr uint8_t kStagingTag = 0xef;

// The order in which these are delivered does not matter.
struct Message {
    enum class Kind : uint64_t { kRequest, kGrant, kReturn };

    Kind kind;
    uint64_t number;  // the borrower's for its request, or in kReturn the loan's
    LoanRequest request{};
    Grant grant{};
};

// False if the peer is lost.
inline bool send(Engine& engine, Peer& peer, const Message& message) {
    Buffer* buffer = engine.allocate(peer, sizeof message);
    copy_bytes(bytes_of(message), payload_of(*buffer));
    return engine.send(peer, buffer, kStagingTag, sizeof message, nullptr) != Engine::Sent::kLost;
}

}  // namespace openib::gpu
