// Memory registered with some or all of the adapters in use.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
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
// Never with PCIe's relaxed ordering. Memory that peers may write has this anyway.
inline constexpr Rights kOrdered = 32;

// A bit for each Device::index.
using DeviceSet = uint8_t;
static_assert(kMaxDevices <= 8);
inline constexpr DeviceSet kAllDevices = UINT8_MAX;
constexpr DeviceSet device_bit(unsigned index) { return 1U << index; }

// Pages that a GPU's driver has exported.
struct Dmabuf {
    int fd;
    uint64_t offset;  // of the range in it
};

// A block of a GPU's memory, as its driver gave it out.
struct Allocation {
    size_t size() const { return end - begin; }

    uintptr_t begin = 0;
    uintptr_t end = 0;
    uint64_t id = 0;  // differs from that of any earlier allocation at this address
    int gpu = 0;
};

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
    Registrar(std::optional<uint8_t> atomic_device, bool relaxed_ordering, Counters& counters)
        : atomic_device_(atomic_device), relaxed_ordering_(relaxed_ordering), counters_(counters) {}

    // From now on memory is registered with this adapter too, and so are the buffers that the
    // engine has already. False if it refuses those.
    bool include(Device& device);
    // After a fatal event: the adapter no longer has a say.
    void leave_out(const Device& device) { in_use_ &= ~device_bit(device.index); }
    DeviceSet in_use() const { return in_use_; }
    // The adapter must be in use, or have been.
    const Device& device(uint8_t index) const { return *devices_[index]; }

    // Null, with errno set, if any of those adapters refuses.
    std::unique_ptr<Registration> pin(void* address, size_t size, Rights rights,
                                      DeviceSet devices = kAllDevices,
                                      const Dmabuf* dmabuf = nullptr);
    // The same for the engine's own memory, which include() will extend.
    std::unique_ptr<Registration> pin_own(void* address, size_t size, Rights rights);

    // Whether a registration with these remote keys lets a peer do that to those bytes.
    bool grants(const KeyPerDevice& keys, uint64_t address, uint64_t size, Rights right);

private:
    friend class Registration;
    bool pin_with(const Device& device, Registration& registration, const Dmabuf* dmabuf = nullptr);
    unsigned access_flags(const Device& device, Rights rights) const;

    std::array<std::atomic<Device*>, kMaxDevices> devices_{};
    std::atomic<DeviceSet> in_use_{0};
    std::optional<uint8_t> atomic_device_;
    bool relaxed_ordering_;
    Counters& counters_;
    std::mutex own_mutex_;
    std::unordered_set<Registration*> own_;
    std::mutex exposed_mutex_;                             // never held across a verb
    std::map<KeyPerDevice, const Registration*> exposed_;  // by their remote keys
};

size_t page_size();

}  // namespace openib
