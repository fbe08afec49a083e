#pragma once

#include <memory>

#include "btl_openib/memory/registration_cache.h"

namespace openib {

// Zeroed, registered pages of the engine's own.
class Slab {
public:
    // Can block. Throws std::runtime_error when the memory cannot be had or registered.
    Slab(RegistrationCache& cache, size_t size, Rights rights);

    std::byte* data() const { return pages_.get(); }
    size_t size() const { return pages_.get_deleter().size; }
    const KeyPerDevice& local_keys() const { return registration_->local_keys; }
    const KeyPerDevice& remote_keys() const { return registration_->remote_keys; }
    uint32_t remote_key(uint8_t device) const { return registration_->remote_key(device); }

private:
    struct Unmap {
        size_t size;
        void operator()(std::byte* pages) const;
    };

    std::unique_ptr<std::byte, Unmap> pages_;
    std::unique_ptr<Registration> registration_;
};

}  // namespace openib
