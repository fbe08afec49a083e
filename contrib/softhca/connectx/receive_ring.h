// A receive queue or SRQ in the provider's memory, whose entries are copied to softhca's.
#pragma once

#include <functional>
#include <memory>

#include "contrib/softhca/connectx/completion_ring.h"

namespace softhca::connectx {

// Room for the data of one completion entry, for each entry of a work queue.
class SmallSlots {
public:
    explicit SmallSlots(uint32_t entries)
        : entries_(entries),
          // NOLINTNEXTLINE(*-avoid-c-arrays): its pages stay untouched until they are needed.
          bytes_(std::make_unique_for_overwrite<char[]>(size_t{entries} * kSmallMessageSlot)) {}
    [[nodiscard]] char* at(uint16_t counter) const {
        return bytes_.get() + size_t{counter % entries_} * kSmallMessageSlot;
    }

private:
    uint32_t entries_;
    std::unique_ptr<char[]> bytes_;  // NOLINT(*-avoid-c-arrays)
};

class ReceiveRing {
public:
    struct Layout {
        uint64_t address;
        uint64_t doorbell_record;
        uint32_t entries;  // as many as `queue` has, and a power of two
        uint32_t stride;
        bool linked;  // an SRQ, each of whose entries names the next
    };
    // Returns 0 or an errno value.
    using Post = std::function<int(ibv_recv_wr*, ibv_recv_wr**)>;

    ReceiveRing(const Layout& layout, ReceiveQueue& queue, Post post);

    // Whether there was anything new.
    bool fetch();
    void reset();
    Entry complete(const ibv_wc& wc, bool ethernet);
    [[nodiscard]] uint16_t available() const { return queue_.fetched - completed_; }

private:
    Layout layout_;
    ReceiveQueue& queue_;
    Post post_;
    SmallSlots small_;
    uint16_t next_ = 0;
    uint16_t completed_ = 0;
};

}  // namespace softhca::connectx
