// The owner's side of a staged read: it copies what peers ask for from the GPU to host buffers, and
// lends them those.
#pragma once

#include <deque>
#include <unordered_map>

#include "btl_openib/base/clock.h"
#include "btl_openib/gpu/staging_pool.h"
#include "btl_openib/gpu/wire.h"

namespace openib::gpu {

class Lender {
public:
    Lender(Engine& engine, Accelerator& accelerator, size_t chunk_size, Counters& counters)
        : engine_(engine),
          chunk_size_(chunk_size),
          pool_(engine, accelerator, chunk_size, kRemoteRead, counters) {}

    // Lets peers ask for these bytes. Null if no host buffer can be registered.
    Region* expose(const void* address, size_t size);
    void withdraw(const Region& region) { exposed_.erase(region.remote.staging_ticket); }

    void on_request(Peer& peer, uint64_t number, const LoanRequest& request);
    void on_return(Peer& peer, uint64_t loan);
    void on_peer_lost(const Peer& peer);

    // Gives how many loans it has granted.
    int advance();
    bool busy() const { return !waiting_.empty() || pool_.is_copying(); }

private:
    struct Exposure : Region {
        AddressRange bytes;
    };

    struct Asked : LoanRequest {
        void* source() const { return reinterpret_cast<void*>(address); }

        Peer* peer;  // retained until the loan ends, or one of another job could be freed
        uint64_t number;
    };

    struct Lent {
        StagingPool::Chunk* chunk = nullptr;
    };

    bool is_exposed(const LoanRequest& request) const;
    void fill(const Asked& asked, StagingPool::Chunk& chunk);
    void relieve_stall();

    Engine& engine_;
    const size_t chunk_size_;
    StagingPool pool_;
    uint32_t last_ticket_ = 0;
    std::unordered_map<uint32_t, Exposure> exposed_;
    std::deque<Asked> waiting_;  // for a chunk
    LoanTable<Peer, Lent> loans_;
    Time last_filled_;
};

}  // namespace openib::gpu
