// Seeded schedules of faults.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "contrib/softhca/support.h"

struct ibv_context;

namespace softhca {

enum class FaultKind : uint8_t {
    // These strike an RC request as it first leaves.
    kDrop,
    kLostAck,
    kHalfWrite,
    kDelayedWrite,
    kQpError,
    kPortDown,
    kPortSilent,
    kDeviceFatal,
    kRandom,
    kDatagramLoss,
    kDatagramRepeat,
    kDatagramReorder,
    // These make a verb return an error.
    kFailPost,
    kFailRegister,
    kFailCreateQp,
    kFailCreateCq,
    kFailCreateSrq,
    kFailCreateAh,
    kFailModifyQp,
    // These make a verb take its time.
    kSlowCreateAh,
    kSlowRegister,
    kSlowDestroyQp,
};

enum class Operation : uint8_t { kAny, kSend, kWrite, kRead, kAtomic, kDatagram };

struct Fault {
    FaultKind kind = FaultKind::kDrop;
    int error = ENOMEM;
    Duration duration = 100ms;  // zero: for good
    // Of the occasions that pass the filters below, the first `after` are spared. Each of the
    // others is struck with probability `rate`, until `count` have been.
    uint64_t after = 0;
    double rate = 1;
    uint64_t count = 1;
    Operation operation = Operation::kAny;
    std::string device;
    unsigned port = 0;
    const ibv_context* context = nullptr;
};

struct Occasion {
    const ibv_context* context;
    std::string_view device;
    unsigned port;
    Operation operation;
};

class Faults {
public:
    // Faults that name another rank are left out; the rank also varies the seed.
    void arm(std::string_view schedule, const ibv_context* context, uint64_t rank);
    void clear();
    void forget(const ibv_context* context);

    // The fault, of a kind from `first` to `last`, that strikes now.
    std::optional<Fault> strike(FaultKind first, FaultKind last, const Occasion& occasion);
    [[nodiscard]] bool any() const { return any_.load(std::memory_order_relaxed); }

    // For fork().
    std::mutex& mutex() { return mutex_; }

private:
    std::mutex mutex_;
    std::atomic<bool> any_ = false;
    std::vector<Fault> armed_;
    Random random_{1};
};

}  // namespace softhca
