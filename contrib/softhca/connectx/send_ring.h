// A send queue in the provider's memory, whose entries become requests of softhca's.
#pragma once

#include "contrib/softhca/connectx/receive_ring.h"
#include "contrib/softhca/queue_pair.h"

namespace softhca::connectx {

inline constexpr uint32_t kLargestWqe = 1024;

// What the pretend kernel's neighbour table gives for an address.
std::array<uint8_t, 6> mac_of(const ibv_gid& gid);

class SendRing {
public:
    struct Layout {
        uint64_t address;
        uint64_t doorbell_record;
        uint32_t blocks;
        uint32_t scatter_bytes;  // reads and atomics up to this size end in their completion entry
    };

    SendRing(const Layout& layout, QueuePair& qp)
        : layout_(layout), qp_(qp), small_(layout.blocks) {}

    // Whether there was anything new.
    bool fetch();
    void reset() { next_ = 0; }
    // Failed completions do not say which queue they are from, but their ids do.
    static bool is_send(const ibv_wc& wc);
    [[nodiscard]] Entry complete(const ibv_wc& wc) const;

private:
    void fetch_one(uint16_t blocks_posted);

    Layout layout_;
    QueuePair& qp_;
    SmallSlots small_;
    uint16_t next_ = 0;
};

}  // namespace softhca::connectx
