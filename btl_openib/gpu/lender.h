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
    Lender(Engine& engine, Accelerator& accelerator, size_t chunk_size, Counters& counters);

    // Lets peers ask for these bytes. Null if no host buffer can be registered.
    Region* expose(const void* address, size_t size);
    void withdraw(const Region& region) { exposed_.erase(region.remote.staging_ticket); }

    void on_request(Peer& peer, const Message& request);
    void on_return(const Peer& peer, uint32_t loan);
    void on_peer_lost(const Peer& peer);

    // Gives how many loans it has announced.
    int advance();
    bool busy() const { return !waiting_.empty() || !copying_.empty(); }

private:
    struct Exposure : Region {
        uintptr_t begin = 0;
        size_t size = 0;
    };

    struct Loan {
        Peer* peer;  // retained, or one of another job could be freed
        Message request;
        StagingPool::Chunk* chunk = nullptr;
        Accelerator::Event* copy = nullptr;

        const void* source() const { return reinterpret_cast<const void*>(request.address); }
    };

    bool is_exposed(const Message& request) const;
    void fill(Loan loan, StagingPool::Chunk& chunk);
    void announce(const Loan& loan);
    void end(const Loan& loan);
    void relieve_stall();

    Engine& engine_;
    Accelerator& accelerator_;
    Counters& counters_;
    const size_t chunk_size_;
    StagingPool pool_;
    uint32_t last_ticket_ = 0;
    std::unordered_map<uint32_t, Exposure> exposed_;
    std::deque<Loan> waiting_;  // for a chunk
    std::deque<Loan> copying_;
    std::unordered_map<uint32_t, Loan> lent_;
    Time last_filled_;
};

}  // namespace openib::gpu
