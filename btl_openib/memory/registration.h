// Memory registered with every adapter in use.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "btl_openib/base/counters.h"
#include "btl_openib/base/limits.h"
#include "btl_openib/verbs/device.h"

namespace openib {

// A set of these bits. Reading locally needs none.
using Rights = uint8_t;
inline constexpr Rights kLocalWrite = 1;
inline constexpr Rights kGetDestination = 2;
inline constexpr Rights kRemoteRead = 4;
inline constexpr Rights kRemoteWrite = 8;
inline constexpr Rights kRemoteAtomic = 16;

using KeyPerDevice = std::array<uint32_t, kMaxDevices>;

class Registrar;

class Registration {
public:
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    ~Registration();

    KeyPerDevice local_keys{};
    KeyPerDevice remote_keys{};

private:
    friend class Registrar;
    explicit Registration(Registrar& registrar) : registrar_(registrar) {}

    Registrar& registrar_;
    std::array<RegionHandle, kMaxDevices> regions_;
    size_t pinned_ = 0;
};

// Thread safe.
class Registrar {
public:
    Registrar(const std::vector<std::unique_ptr<Device>>& devices,
              std::optional<uint8_t> atomic_device, Counters& counters)
        : devices_(devices), atomic_device_(atomic_device), pinned_(counters.pinned_bytes) {}

    // Null, with errno set, if any working adapter refuses.
    std::unique_ptr<Registration> pin(void* address, size_t size, Rights rights);

    // After a fatal event: the adapter no longer has a say.
    void leave_out(const Device& device) { dead_devices_ |= 1U << device.index; }

private:
    friend class Registration;
    unsigned access_flags(const Device& device, Rights rights) const;

    const std::vector<std::unique_ptr<Device>>& devices_;
    std::optional<uint8_t> atomic_device_;
    std::atomic_ref<uint64_t> pinned_;
    std::atomic<unsigned> dead_devices_{0};
};

size_t page_size();

}  // namespace openib
