#include "btl_openib/memory/registration.h"

#include <unistd.h>

namespace openib {

Registration::Registration(Registrar& registrar, void* address, size_t size, Rights rights)
    : registrar_(registrar), address_(address), size_(size), rights_(rights) {
    local_keys.fill(kNoKey);
    remote_keys.fill(kNoKey);
}

Registration::~Registration() {
    DataLock::forbid("ibv_dereg_mr");
    if (rights_ & (kRemoteRead | kRemoteWrite)) {
        const std::lock_guard hold(registrar_.exposed_mutex_);
        registrar_.exposed_.erase(remote_keys);
    }
    if (own_) {
        const std::lock_guard hold(registrar_.own_mutex_);
        registrar_.own_.erase(this);
    }
    for (const RegionHandle& region : regions_) {
        if (region) add_atomically(registrar_.counters_.pinned_bytes, -static_cast<int64_t>(size_));
    }
}

bool Registrar::include(Device& device) {
    const std::lock_guard hold(own_mutex_);
    for (Registration* own : own_) {
        if (!own->regions_[device.index] && !pin_with(device, *own)) return false;
    }
    devices_[device.index] = &device;
    in_use_ |= device_bit(device.index);
    return true;
}

std::unique_ptr<Registration> Registrar::pin(void* address, size_t size, Rights rights,
                                             DeviceSet devices, const Dmabuf* dmabuf) {
    DataLock::forbid("ibv_reg_mr");
    std::unique_ptr<Registration> registration(new Registration(*this, address, size, rights));
    devices &= in_use();
    for (const Device* device : devices_) {
        if (!device || !(devices & device_bit(device->index))) continue;
        if (!pin_with(*device, *registration, dmabuf)) {
            const int cause = errno;
            registration.reset();
            errno = cause;
            return nullptr;
        }
        registration->remote_keys[device->index] = registration->regions_[device->index]->rkey;
    }
    if (rights & (kRemoteRead | kRemoteWrite)) {
        const std::lock_guard hold(exposed_mutex_);
        exposed_[registration->remote_keys] = registration.get();
    }
    return registration;
}

bool Registrar::grants(const KeyPerDevice& keys, uint64_t address, uint64_t size, Rights right) {
    const std::lock_guard hold(exposed_mutex_);
    const auto found = exposed_.find(keys);
    if (found == exposed_.end()) return false;
    const Registration& registration = *found->second;
    const uint64_t offset = address - reinterpret_cast<uintptr_t>(registration.address_);
    return (registration.rights_ & right) != 0 && offset <= registration.size_ &&
           size <= registration.size_ - offset;
}

std::unique_ptr<Registration> Registrar::pin_own(void* address, size_t size, Rights rights) {
    const std::lock_guard hold(own_mutex_);
    auto registration = pin(address, size, rights);
    if (registration) registration->own_ = own_.insert(registration.get()).second;
    return registration;
}

bool Registrar::pin_with(const Device& device, Registration& registration, const Dmabuf* dmabuf) {
    ibv_pd* domain = device.domain.get();
    const unsigned flags = access_flags(device, registration.rights_);
    ibv_mr* region = dmabuf ? ibv_reg_dmabuf_mr(domain, dmabuf->offset, registration.size_,
                                                reinterpret_cast<uintptr_t>(registration.address_),
                                                dmabuf->fd, static_cast<int>(flags))
                            : ibv_reg_mr(domain, registration.address_, registration.size_, flags);
    if (!region) return false;
    registration.regions_[device.index].reset(region);
    registration.local_keys[device.index] = region->lkey;
    add_atomically(counters_.pinned_bytes, static_cast<int64_t>(registration.size_));
    return true;
}

unsigned Registrar::access_flags(const Device& device, Rights rights) const {
    unsigned flags = 0;
    if (rights & ~(kRemoteRead | kOrdered)) flags |= IBV_ACCESS_LOCAL_WRITE;
    if (rights & kRemoteRead) flags |= IBV_ACCESS_REMOTE_READ;
    if (rights & kRemoteWrite) flags |= IBV_ACCESS_REMOTE_WRITE;
    // iWARP delivers the answer to a read as a write.
    if ((rights & kGetDestination) && device.iwarp) flags |= IBV_ACCESS_REMOTE_WRITE;
    if ((rights & kRemoteAtomic) && device.index == atomic_device_)
        flags |= IBV_ACCESS_REMOTE_ATOMIC;
    // A completion proves that the bytes of a receive or a get have landed, in whatever order. What
    // peers write has no completion here. A kernel or an adapter that lacks the flag drops it.
    if (relaxed_ordering_ && !(rights & (kRemoteWrite | kRemoteAtomic | kOrdered)))
        flags |= IBV_ACCESS_RELAXED_ORDERING;
    return flags;
}

size_t page_size() {
    static const auto size = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    return size;
}

}  // namespace openib
