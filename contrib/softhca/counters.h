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
    kBytes,
    kRnrs,
    kRetries,
    kFaults,
    // Kept only for the process.
    kReceives,
    kCompletions,
    kPolls,
    kRegistrations,
    kRegisteredBytes,
    kPeakRegisteredBytes,
    kLiveQps,
    kLiveCqs,
    kLiveSrqs,
    kLiveMrs,
    kLiveContexts,
};

inline constexpr auto kCounterNames = std::to_array<std::string_view>({"doorbells",
                                                                       "requests",
                                                                       "sends",
                                                                       "writes",
                                                                       "reads",
                                                                       "atomics",
                                                                       "datagrams",
                                                                       "bytes",
                                                                       "rnrs",
                                                                       "retries",
                                                                       "faults",
                                                                       "receives",
                                                                       "completions",
                                                                       "polls",
                                                                       "registrations",
                                                                       "registered_bytes",
                                                                       "peak_registered_bytes",
                                                                       "live_qps",
                                                                       "live_cqs",
                                                                       "live_srqs",
                                                                       "live_mrs",
                                                                       "live_contexts"});
static_assert(kCounterNames.size() == static_cast<size_t>(Counter::kLiveContexts) + 1);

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

inline void count(Counters& port, Counter counter, int64_t amount = 1) {
    port[counter].fetch_add(amount, std::memory_order_relaxed);
    count(counter, amount);
}

}  // namespace softhca
