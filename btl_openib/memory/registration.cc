#include "btl_openib/memory/registration.h"

#include <unistd.h>

namespace openib {

Registration::~Registration() { registrar_.pinned_ -= pinned_; }

std::unique_ptr<Registration> Registrar::pin(void* address, size_t size, Rights rights) {
    std::unique_ptr<Registration> registration(new Registration(*this));
    for (const auto& device : devices_) {
        if (dead_devices_ & (1U << device->index)) continue;
        ibv_mr* region =
            ibv_reg_mr(device->domain.get(), address, size, access_flags(*device, rights));
        if (!region) {
            const int cause = errno;
            registration.reset();
            errno = cause;
            return nullptr;
        }
        registration->regions_[device->index].reset(region);
        registration->local_keys[device->index] = region->lkey;
        registration->remote_keys[device->index] = region->rkey;
        registration->pinned_ += size;
        pinned_ += size;
    }
    return registration;
}

unsigned Registrar::access_flags(const Device& device, Rights rights) const {
    unsigned flags = 0;
    if (rights & ~kRemoteRead) flags |= IBV_ACCESS_LOCAL_WRITE;
    if (rights & kRemoteRead) flags |= IBV_ACCESS_REMOTE_READ;
    if (rights & kRemoteWrite) flags |= IBV_ACCESS_REMOTE_WRITE;
    // iWARP delivers the answer to a read as a write.
    if ((rights & kGetDestination) && device.iwarp) flags |= IBV_ACCESS_REMOTE_WRITE;
    if ((rights & kRemoteAtomic) && device.index == atomic_device_)
        flags |= IBV_ACCESS_REMOTE_ATOMIC;
    return flags;
}

size_t page_size() {
    static const auto size = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    return size;
}

}  // namespace openib
