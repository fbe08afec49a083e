// What this process has asked of its adapters.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

namespace softhca {

enum class Counter : uint8_t {
    // Kept for each port as well.
    kDoorbells,
    kRequests,
    kSends,
    kWrites,
    kReads,
    kAtomics,
    kDatagrams,
    kInlineRequests,
    kBytes,
    kRnrs,
    kRetries,
    kFaults,
    kLatePackets,
    // Kept for each device as well.
    kCommands,
    kCreatedQps,
    kAddressHandles,
    kPkeyQueries,
    kCompVectorMask,
    kEceOptions,
    kRegistrations,
    kRelaxedRegistrations,
    kDmabufRegistrations,
    // Kept only for the process.
    kReceives,
    kCompletions,
    kPolls,
    kRegisteredBytes,
    kPeakRegisteredBytes,
    kPinnedQueueBytes,
    kPeakPinnedBytes,
    kPeakQps,
    kLiveQps,
    kLiveCqs,
    kLiveSrqs,
    kLiveMrs,
    kLiveAhs,
    kLiveContexts,
};

inline constexpr auto kCounterNames = std::to_array<std::string_view>({
    "doorbells",
    "requests",
    "sends",
    "writes",
    "reads",
    "atomics",
    "datagrams",
    "inline_requests",
    "bytes",
    "rnrs",
    "retries",
    "faults",
    "late_packets",
    "commands",
    "created_qps",
    "address_handles",
    "pkey_queries",
    "comp_vector_mask",
    "ece_options",
    "registrations",
    "relaxed_registrations",
    "dmabuf_registrations",
    "receives",
    "completions",
    "polls",
    "registered_bytes",
    "peak_registered_bytes",
    "pinned_queue_bytes",
    "peak_pinned_bytes",
    "peak_qps",
    "live_qps",
    "live_cqs",
    "live_srqs",
    "live_mrs",
    "live_ahs",
    "live_contexts",
});
static_assert(kCounterNames.size() == static_cast<size_t>(Counter::kLiveContexts) + 1);

constexpr bool is_per_port(Counter counter) { return counter < Counter::kCommands; }
constexpr bool is_per_device(Counter counter) {
    return !is_per_port(counter) && counter < Counter::kReceives;
}

class Counters {
public:
    std::atomic<int64_t>& operator[](Counter counter) {
        return values_[static_cast<size_t>(counter)];
    }

private:
    std::array<std::atomic<int64_t>, kCounterNames.size()> values_{};
};

extern Counters process_counters;

inline int64_t count(Counter counter, int64_t amount = 1) {
    return process_counters[counter].fetch_add(amount, std::memory_order_relaxed) + amount;
}

// `part` is a port's counters, or a device's.
inline void count(Counters& part, Counter counter, int64_t amount = 1) {
    part[counter].fetch_add(amount, std::memory_order_relaxed);
    count(counter, amount);
}

// For a counter that holds the latest value.
inline void note(Counters& part, Counter counter, int64_t value) {
    part[counter] = value;
    process_counters[counter] = value;
}

inline void raise_peak(Counter counter, int64_t now) {
    std::atomic<int64_t>& peak = process_counters[counter];
    for (int64_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) continue;
}

}  // namespace softhca
