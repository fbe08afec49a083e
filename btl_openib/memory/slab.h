#pragma once

#include <memory>

#include "btl_openib/memory/pages.h"
#include "btl_openib/memory/registration_cache.h"

namespace openib {

// Zeroed, registered pages of the engine's own.
class Slab {
public:
    // Can block. Throws std::runtime_error when the memory cannot be had or registered.
    Slab(RegistrationCache& cache, size_t size, Rights rights);

    std::byte* data() const { return pages_.data(); }
    size_t size() const { return pages_.size(); }
    const KeyPerDevice& local_keys() const { return registration_->local_keys; }
    const KeyPerDevice& remote_keys() const { return registration_->remote_keys; }
    uint32_t remote_key(uint8_t device) const { return registration_->remote_key(device); }

private:
    Pages pages_;
    std::unique_ptr<Registration> registration_;
};

}  // namespace openib
