// The messages by which a process reads GPU memory that its peer's adapter cannot reach.
// docs/gpu.md is the specification.
#pragma once

#include "btl_openib/api/engine.h"
#include "btl_openib/base/bytes.h"

namespace openib::gpu {

inline constexpr uint8_t kStagingTag = 0xef;

// The order in which these are delivered does not matter.
struct Message {
    enum class Kind : uint32_t {
        kRequest,  // copy `size` bytes at `address`, of the region `ticket`, to a host buffer
        kLoan,     // they can be read at `address` with `keys`; `ticket` names the loan
        kRefusal,  // the region does not hold them
        kReturn,   // the loan `ticket` has been read
    };

    Kind kind;
    uint32_t ticket = 0;
    uint64_t piece = 0;  // the reader's name for its request
    uint64_t address = 0;
    uint64_t size = 0;
    KeyPerDevice keys{};
};

// False if the peer is lost.
inline bool send(Engine& engine, Peer& peer, const Message& message) {
    Buffer* buffer = engine.allocate(peer, sizeof message);
    copy_bytes(bytes_of(message), payload_of(*buffer));
    return engine.send(peer, buffer, kStagingTag, sizeof message, nullptr) != Engine::Sent::kLost;
}

}  // namespace openib::gpu
