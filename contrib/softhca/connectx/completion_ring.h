// A completion queue in the provider's memory, as a ConnectX fills it.
#pragma once

#include <infiniband/mlx5dv.h>

#include <optional>
#include <span>

#include "contrib/softhca/layout.h"

namespace softhca::connectx {

// The provider's memory, which it names by number.
template <class T>
T* at_address(uint64_t address) {
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline uint32_t read_record(const __be32* record) {
    return be32toh(__atomic_load_n(record, __ATOMIC_ACQUIRE));
}

// Lacks only the ownership bit, and the data that is scattered into it.
struct Entry {
    mlx5_cqe64 cqe{};
    std::span<const char> data;
};

// Starts the entry for a completion of softhca's. `opcode` is for success.
Entry make_entry(const ibv_wc& wc, uint8_t opcode, uint16_t counter);

class CompletionRing {
public:
    struct Buffer {
        uint64_t address;
        uint32_t entries;
        uint32_t entry_bytes;
    };

    CompletionRing(Buffer buffer, uint64_t doorbell_record, bool ignores_overrun);

    [[nodiscard]] uint32_t entries() const { return buffer_.entries; }
    [[nodiscard]] uint32_t scatter_bytes() const { return buffer_.entry_bytes / 2; }
    // False if the queue is full.
    bool push(const Entry& entry);
    // The provider copies what is left in the old buffer.
    void move_to(Buffer buffer);
    // Whether an event is due, which disarms the queue.
    bool take_event();

private:
    [[nodiscard]] uint32_t entries_after(uint32_t index) const;

    Buffer buffer_;
    __be32* record_;
    bool ignores_overrun_;
    uint32_t produced_ = 0;
    std::optional<uint32_t> last_solicited_;
    uint32_t request_;  // the last one to arm it
    Armed armed_ = Armed::kNo;
    std::optional<uint32_t> answered_;  // the sequence number of the last request that was
};

}  // namespace softhca::connectx
