// Puts and gets that pass through host buffers at either end, cut into pieces so that the copies
// overlap the wire. A piece of a get goes through these steps, of which it skips those of an end
// that needs no staging:
//
//     requested -> lent -> has a chunk -> read -> copied to the GPU
//
// A piece of a put has a chunk, is copied from the GPU, and is written.
#pragma once

#include <deque>
#include <unordered_map>

#include "btl_openib/gpu/staging_pool.h"
#include "btl_openib/gpu/wire.h"
#include "btl_openib/path/transfer.h"

namespace openib::gpu {

class Pipeline {
public:
    // What the pieces of one transfer share.
    struct Job {
        Peer& peer;
        Piece rest;  // not yet cut
        size_t piece_size;
        bool stages_here;
    };

    struct StagedPart : Part {
        using Part::Part;

        Pipeline* pipeline = nullptr;
        std::shared_ptr<Job> job;
        uint64_t number = 0;
        bool awaits_loan = false;
        std::optional<uint64_t> loan;
        StagingPool::Chunk* chunk = nullptr;
    };

    // Without an accelerator it serves only host memory here. `on_part` runs when the engine has
    // ended a part, and must call on_transferred.
    Pipeline(Engine& engine, Accelerator* accelerator, size_t chunk_size, Counters& counters,
             std::function<void(StagedPart&)> on_part);

    // The transfer must not be empty.
    void start(Peer& peer, Transfer& transfer, bool stages_here);
    void on_grant(const Peer& peer, uint64_t number, const Grant& grant);
    void on_peer_lost(const Peer& peer);
    void on_transferred(StagedPart& part);

    // Gives how many copies have ended.
    int advance() { return pool_ ? pool_->advance() : 0; }
    bool busy() const { return pool_ && pool_->is_copying(); }

    Queue<Completion> finished;  // the caller runs them

private:
    void issue_next(const std::shared_ptr<Job>& job);
    void make_ready(StagedPart& part);
    void begin(StagedPart& part, StagingPool::Chunk& chunk);
    void retire(StagedPart& part, bool failed);

    Engine& engine_;
    const size_t chunk_size_;
    const std::function<void(StagedPart&)> on_part_;
    std::optional<StagingPool> pool_;
    uint64_t last_number_ = 0;
    std::unordered_map<uint64_t, StagedPart> parts_;
    std::deque<StagedPart*> waiting_;  // for a chunk
};

}  // namespace openib::gpu
