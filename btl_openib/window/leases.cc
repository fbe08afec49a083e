#include "btl_openib/window/leases.h"

namespace openib::window {
namespace {

// Registering in these steps lets nearby transfers hit the cache, and spares a huge region.
constexpr uint64_t kLeaseStep = uint64_t{8} << 20;

}  // namespace

Leases::~Leases() {
    for (const auto& [number, lease] : leases_) pinner_.deregister_memory(lease.region);
}

Descriptor Leases::grant(const Query& query) {
    const std::lock_guard hold(mutex_);
    const auto attached = memory_.region_of({query.address, query.size});
    const Rights rights = query.rights & allowed_;
    if (!attached || rights == 0) return {};
    const uint64_t begin = std::max(attached->address, query.address & ~(kLeaseStep - 1));
    const uint64_t end = std::min(attached->address + attached->size,
                                  ((query.address + query.size) | (kLeaseStep - 1)) + 1);
    Region* region = pinner_.register_memory(reinterpret_cast<void*>(begin), end - begin, rights);
    if (!region) return {};
    leases_[++last_] = {attached->address, region};
    return {.address = last_, .size = query.size, .rights = rights, .key = region->remote};
}

bool Leases::end(uint64_t lease) {
    const std::lock_guard hold(mutex_);
    const auto ended = leases_.extract(lease);
    if (ended) pinner_.deregister_memory(ended.mapped().region);
    return !ended.empty();
}

std::optional<bool> Leases::try_detach(uint64_t address) {
    const std::lock_guard hold(mutex_);
    for (const auto& [number, lease] : leases_) {
        if (lease.attached_at == address) return std::nullopt;
    }
    return memory_.detach(address);
}

}  // namespace openib::window
