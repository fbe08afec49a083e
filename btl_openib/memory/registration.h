// Memory registered with every adapter in use.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_set>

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
// In place of the key of an adapter that the memory is not registered with.
inline constexpr uint32_t kNoKey = UINT32_MAX;

class Registrar;

class Registration {
public:
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    ~Registration();

    KeyPerDevice local_keys{};
    KeyPerDevice remote_keys{};  // as they were when it was made

    // Also for an adapter that came into use later. The memory must be registered with it.
    uint32_t remote_key(uint8_t device) const { return regions_[device]->rkey; }

private:
    friend class Registrar;
    Registration(Registrar& registrar, void* address, size_t size, Rights rights);

    Registrar& registrar_;
    void* address_;
    size_t size_;
    Rights rights_;
    bool own_ = false;
    std::array<RegionHandle, kMaxDevices> regions_;
};

// Thread safe. All but leave_out() can block.
class Registrar {
public:
    Registrar(std::optional<uint8_t> atomic_device, Counters& counters)
        : atomic_device_(atomic_device), counters_(counters) {}

    // From now on memory is registered with this adapter too, and so are the buffers that the
    // engine has already. False if it refuses those.
    bool include(Device& device);
    // After a fatal event: the adapter no longer has a say.
    void leave_out(const Device& device) { devices_[device.index] = nullptr; }

    // Null, with errno set, if any adapter refuses.
    std::unique_ptr<Registration> pin(void* address, size_t size, Rights rights);
    // The same for the engine's own memory, which include() will extend.
    std::unique_ptr<Registration> pin_own(void* address, size_t size, Rights rights);

private:
    friend class Registration;
    bool pin_with(Device& device, Registration& registration);
    unsigned access_flags(const Device& device, Rights rights) const;

    std::array<std::atomic<Device*>, kMaxDevices> devices_{};
    std::optional<uint8_t> atomic_device_;
    Counters& counters_;
    std::mutex own_mutex_;
    std::unordered_set<Registration*> own_;
};

size_t page_size();

}  // namespace openib
