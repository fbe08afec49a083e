#include "btl_openib/window/leases.h"

namespace openib::window {
namespace {

// Registering in these steps lets nearby transfers hit the cache, and spares a huge region.
constexpr uint64_t kLeaseStep = uint64_t{8} << 20;

}  // namespace

Leases::~Leases() {
    for (const auto& lease : leases_.entries()) {
        if (lease.borrower) release(*lease.borrower, lease);
    }
}

Grant Leases::grant(Peer& origin, const LoanRequest& request) {
    const std::lock_guard hold(mutex_);
    const auto attached = memory_.region_of({request.address, request.size});
    const Rights rights = request.rights & allowed_;
    if (!attached || rights == 0 || request.size == 0) return {};
    const AddressRange range = AddressRange{request.address, request.address + request.size}
                                   .widened(kLeaseStep)
                                   .within({attached->address, attached->address + attached->size});
    Region* region =
        pinner_.register_memory(reinterpret_cast<void*>(range.begin), range.size(), rights);
    if (!region) return {};
    pinner_.engine.retain(origin);
    const uint32_t number = leases_.open(origin, {attached->address, region});
    return {{number + 1U, request.address, request.size}, region->remote};
}

bool Leases::end(Peer& origin, uint64_t number) {
    const std::lock_guard hold(mutex_);
    const auto lease = leases_.take_back(origin, number - 1);
    if (lease) release(origin, *lease);
    return lease.has_value();
}

std::optional<bool> Leases::try_detach(uint64_t address) {
    const std::lock_guard hold(mutex_);
    for (const auto& lease : leases_.entries()) {
        if (lease.borrower && lease.attached_at == address) return std::nullopt;
    }
    return memory_.detach(address);
}

void Leases::release(Peer& origin, const Lease& lease) const {
    pinner_.deregister_memory(lease.region);
    pinner_.engine.release(origin);
}

}  // namespace openib::window
