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

namespace openib::gpu {

class Pipeline {
public:
    struct Job;

    struct Piece : Transfer {
        Pipeline* pipeline = nullptr;
        Job* job = nullptr;
        uint64_t name = 0;
        std::byte* own_bytes = nullptr;  // in the application's buffer
        bool awaits_loan = false;
        uint32_t loan = 0;
        StagingPool::Chunk* chunk = nullptr;
        Accelerator::Event* copy = nullptr;
    };

    struct Job {
        Peer* peer;
        Transfer* transfer;
        bool stages_here;
        size_t piece_size;
        size_t issued = 0;  // bytes
        size_t pieces = 0;  // under way
    };

    // Without an accelerator it serves only host memory here. `on_piece` is the completion of each
    // piece's transfer, and must call on_transferred.
    Pipeline(Engine& engine, Accelerator* accelerator, size_t chunk_size, Counters& counters,
             void (*on_piece)(Completion&), void* owner);

    void start(Peer& peer, Transfer& transfer, bool stages_here);
    // For kLoan and kRefusal.
    void on_answer(const Peer& peer, const Message& answer);
    void on_peer_lost(const Peer& peer);
    void on_transferred(Piece& piece);

    // Gives how many copies have ended.
    int advance();
    bool busy() const { return !copying_.empty(); }

    Queue<Completion> finished;  // the caller runs them
    void* const owner;

private:
    void issue(Job& job);
    void give_up(Piece& piece);
    void make_ready(Piece& piece);
    void begin(Piece& piece, StagingPool::Chunk& chunk);
    void copy(Piece& piece, void* to, const void* from, Accelerator::Direction direction);
    void retire(Piece& piece);

    Engine& engine_;
    Accelerator* accelerator_;
    Counters& counters_;
    const size_t chunk_size_;
    void (*const on_piece_)(Completion&);
    std::optional<StagingPool> pool_;
    uint64_t last_name_ = 0;
    std::unordered_map<Transfer*, Job> jobs_;
    std::unordered_map<uint64_t, Piece> pieces_;
    std::deque<Piece*> waiting_;  // for a chunk
    std::vector<Piece*> copying_;
};

}  // namespace openib::gpu
