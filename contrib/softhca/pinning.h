// Memory that an adapter would pin, charged to the process's memlock limit.
#pragma once

#include <cstdint>

#include "contrib/softhca/profile.h"

namespace softhca {

enum class Pinned : uint8_t { kRegion, kQueue };

// One context's charges. Used under its mutex. As with the kernel, closing refunds what is left.
class PinAccount {
public:
    explicit PinAccount(const DeviceProfile& device);
    ~PinAccount();
    PinAccount(const PinAccount&) = delete;
    PinAccount& operator=(const PinAccount&) = delete;

    // Like the kernel, this charges everything in full, however it overlaps.
    void charge(Pinned kind, uint64_t bytes);
    void refund(Pinned kind, uint64_t bytes);

private:
    [[nodiscard]] uint64_t limit() const;

    const DeviceProfile& device_;
    const bool root_is_exempt_;
    uint64_t region_bytes_ = 0;
    uint64_t queue_bytes_ = 0;
};

// A charge that lasts as long as this object.
class Pin {
public:
    Pin() = default;
    Pin(PinAccount& account, Pinned kind, uint64_t bytes);
    ~Pin();
    Pin(const Pin&) = delete;
    Pin& operator=(const Pin&) = delete;
    // `other` takes the old charge with it.
    Pin& operator=(Pin&& other) noexcept;

private:
    PinAccount* account_ = nullptr;
    Pinned kind_ = Pinned::kQueue;
    uint64_t bytes_ = 0;
};

}  // namespace softhca
