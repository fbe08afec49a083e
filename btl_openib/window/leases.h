// Lends the keys of a dynamic window, one transfer at a time. An origin that kept a key could use
// it after the region was detached, which would break the connection or write elsewhere.
#pragma once

#include <mutex>

#include "btl_openib/memory/loans.h"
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

    // A refusal unless the range is attached and can be registered. A lease's number is never 0.
    Grant grant(Peer& origin, const LoanRequest& request);
    // False unless that origin holds such a lease.
    bool end(Peer& origin, uint64_t number);

    // Nothing while the region is lent; then whether it was attached.
    std::optional<bool> try_detach(uint64_t address);

private:
    struct Lease {
        uint64_t attached_at;
        Region* region;
    };

    void release(Peer& origin, const Lease& lease) const;

    const Pinner pinner_;
    Exposure& memory_;
    Rights allowed_;
    std::mutex mutex_;
    LoanTable<Peer, Lease> leases_;  // each retains its origin
};

}  // namespace openib::window
