// Lends the keys of a dynamic window, one transfer at a time. An origin that kept a key could use
// it after the region was detached, which would break the connection or write elsewhere.
#pragma once

#include <map>
#include <mutex>

#include "btl_openib/window/exposure.h"
#include "btl_openib/window/types.h"

namespace openib::window {

// Thread safe.
class Leases {
public:
    Leases(const Pinner& pinner, Exposure& memory, Rights allowed)
        : pinner_(pinner), memory_(memory), allowed_(allowed) {}
    Leases(const Leases&) = delete;
    Leases& operator=(const Leases&) = delete;
    ~Leases();

    // Without rights, and with no lease, unless the range is attached and can be registered.
    Descriptor grant(const Query& query);
    // False if there is no such lease.
    bool end(uint64_t lease);

    // Nothing while the region is lent; then whether it was attached.
    std::optional<bool> try_detach(uint64_t address);

private:
    struct Lease {
        uint64_t attached_at;
        Region* region;
    };

    const Pinner pinner_;
    Exposure& memory_;
    Rights allowed_;
    std::mutex mutex_;
    uint64_t last_ = 0;
    std::map<uint64_t, Lease> leases_;
};

}  // namespace openib::window
